// The epilogue of a library's GEMM, as one pass over memory. Each thread takes one vector.
//
// GATED   There are two GEMMs: the gate's, and the up projection's.
// SCALED  They are fp8 GEMMs, whose sums still lack their scales and their bias. The sums are then
//         in bf16, for its range, and their rows are padded to whole vectors.
#include "activations.cuh"
#include "dependent_launch.cuh"
#include "vectors.cuh"

struct Gemm {
  const Half *sums;  // [row][pitch]
  const float *column_scales;
  const Half *bias;  // or null
};

struct Arguments {
  Gemm gemms[2];
  Half *y;  // [row][column], which may be the first GEMM's sums
  // Only if SCALED. The last two may be null.
  const float *row_scales;
  const Half *residual;  // [row][column]
  Half *preact;          // [row][GEMM][column]
  Index rows, columns, pitch;
};

__device__ inline Vector load_preact(const Arguments &in, int index, Index row, Index column) {
  const Gemm &gemm = in.gemms[index];
  const Index remaining = in.columns - column;
  Vector vector =
      load_vector<VECTORIZED || SCALED>(gemm.sums + row * in.pitch + column, remaining);
  if (!SCALED) return vector;

  const Vector bias = load_vector<VECTORIZED>(gemm.bias + column, gemm.bias ? remaining : 0);
  const float2 *column_scales = reinterpret_cast<const float2 *>(gemm.column_scales + column);
  const float row_scale = in.row_scales[row];
#pragma unroll
  for (int p = 0; p < VECTOR_SIZE / 2; p++) {
    const float2 sums = unpack_bfloat16(vector.pairs[p]), addends = unpack(bias.pairs[p]);
    vector.pairs[p] = pack(fmaf(sums.x * row_scale, column_scales[p].x, addends.x),
                           fmaf(sums.y * row_scale, column_scales[p].y, addends.y));
  }
  return vector;
}

extern "C" __global__ void __launch_bounds__(THREADS) epilogue(const Arguments in) {
  const Index vector = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index row_vectors = (in.columns + VECTOR_SIZE - 1) / VECTOR_SIZE;
  const Index row = vector / row_vectors, column = (vector - row * row_vectors) * VECTOR_SIZE;
  const Index remaining = in.columns - column, at = row * in.columns + column;
  grid_dependency_sync();
  if (row >= in.rows) return;

  const Vector gate = load_preact(in, 0, row, column);
  const Vector up = GATED ? load_preact(in, 1, row, column) : Vector{};
  Vector y;
#pragma unroll
  for (int p = 0; p < VECTOR_SIZE / 2; p++)
    y.pairs[p] = GATED ? gated_pair(gate.pairs[p], up.pairs[p]) : activate_pair(gate.pairs[p]);

  if (SCALED && in.residual) {
    const Vector residual = load_vector<VECTORIZED>(in.residual + at, remaining);
#pragma unroll
    for (int p = 0; p < VECTOR_SIZE / 2; p++) {
      const float2 left = unpack(y.pairs[p]), right = unpack(residual.pairs[p]);
      y.pairs[p] = pack(left.x + right.x, left.y + right.y);
    }
  }
  store_vector<VECTORIZED>(in.y + at, remaining, y);
  if (SCALED && in.preact) {
    Half *preact = in.preact + at + GATED * row * in.columns;
    store_vector<VECTORIZED>(preact, remaining, gate);
    if (GATED) store_vector<VECTORIZED>(preact + in.columns, remaining, up);
  }
}

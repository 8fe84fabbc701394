// The column sums of up to three matrices with the same rows, as for the gradients of biases.
//
// A block adds up all rows of a narrow strip, so the order of the sum is fixed, and no block waits
// for another. Each thread takes one vector of the strip's width, in every so many rows.
#include "dependent_launch.cuh"
#include "vectors.cuh"

constexpr int WARPS = THREADS / WARP, ROWS_IN_FLIGHT = 4;

struct Matrix {
  const void *values;  // [row][column], dense and in whole vectors
  Half *sums;          // [column]
  int columns, first_block;
};

struct Arguments {
  Matrix matrices[3];
  Index rows;
  int vectors;  // in a strip's width; a power of two, up to MAX_VECTORS
  int is_float;
};

__device__ inline void add_halves(const Half *values, Index first, Index end, Index step,
                                  float (&sums)[VECTOR_SIZE]) {
  for (; first < end; first += ROWS_IN_FLIGHT * step) {
    Vector loaded[ROWS_IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++)
      loaded[k] = load_vector<true>(values + first + k * step, end - first - k * step);
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++)
#pragma unroll
      for (int p = 0; p < VECTOR_SIZE / 2; p++) {
        const float2 pair = unpack(loaded[k].pairs[p]);
        sums[2 * p] += pair.x, sums[2 * p + 1] += pair.y;
      }
  }
}

__device__ inline void add_floats(const float *values, Index first, Index end, Index step,
                                  float (&sums)[VECTOR_SIZE]) {
  for (; first < end; first += step)
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i += 4) {
      const float4 four = *reinterpret_cast<const float4 *>(values + first + i);
      sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) column_sums(const Arguments in) {
  __shared__ float totals[WARPS][MAX_VECTORS * VECTOR_SIZE];
  Matrix own = in.matrices[0];
  if (blockIdx.x >= in.matrices[1].first_block) own = in.matrices[1];
  if (blockIdx.x >= in.matrices[2].first_block) own = in.matrices[2];
  const int width = in.vectors * VECTOR_SIZE, strip = (blockIdx.x - own.first_block) * width;
  const int column = strip + threadIdx.x % in.vectors * VECTOR_SIZE;
  const Index first = Index(threadIdx.x / in.vectors) * own.columns + column;
  const Index end = column < own.columns ? in.rows * own.columns : 0;
  const Index step = Index(THREADS / in.vectors) * own.columns;

  grid_dependency_sync();
  float sums[VECTOR_SIZE] = {};
  if (in.is_float)
    add_floats(static_cast<const float *>(own.values), first, end, step, sums);
  else
    add_halves(static_cast<const Half *>(own.values), first, end, step, sums);

#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; i++) {
    for (int distance = in.vectors; distance < WARP; distance *= 2)
      sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    if (lane() < in.vectors) totals[threadIdx.x / WARP][lane() * VECTOR_SIZE + i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x < width && strip + threadIdx.x < own.columns) {
    float total = 0;
    for (int warp = 0; warp < WARPS; warp++) total += totals[warp][threadIdx.x];
    own.sums[strip + threadIdx.x] = Half(pack(total, 0));
  }
}

// Row-wise fp8 quantisation. Each row has one scale, which maps its largest magnitude (amax) to
// FP8_MAX.
#include "dependent_launch.cuh"
#include "e4m3.cuh"
#include "vectors.cuh"

constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
// This limits the registers, so that enough loads are in flight. Any card from Ampere on has room.
constexpr int RESIDENT_BLOCKS = 1536 / MAX_THREADS;

struct QuantizeArguments {
  const Half *source;  // [row][pitch]
  uint2 *values;       // [padded row][padded column], eight to an element
  float *scales;       // [padded row], then SCALE_PADDING zeros
  Index rows, columns, pitch, padded_rows, padded_columns;
  int log2_row_threads;  // this sets how many threads share a row
};

// One thread's part of a chunk: as much of a row as its threads hold in registers at once.
struct RowChunk {
  Vector vectors[THREAD_VECTORS];

  __device__ RowChunk(const Half *source, Index remaining, int stride) {
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; i++)
      vectors[i] = load_vector<VECTORIZED>(source + i * stride, remaining - i * stride);
  }

  // Magnitudes compare as their bits do. A NaN is then the largest, so it propagates to the scale.
  __device__ unsigned amax_bits() const {
    Half2 amax = 0;
#pragma unroll
    for (const Vector &vector : vectors)
#pragma unroll
      for (const Half2 pair : vector.pairs) amax = __vmaxu2(amax, pair & 0x7fff7fff);
    return max(amax & 0xffff, amax >> 16);
  }

  __device__ void store(uint2 *target, Index remaining, int stride, float factor) const {
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; i++) {
      unsigned twos[VECTOR_SIZE / 2];
#pragma unroll
      for (int p = 0; p < VECTOR_SIZE / 2; p++) {
        const float2 values = unpack(vectors[i].pairs[p]);
        twos[p] = pack_fp8(values.x * factor, values.y * factor);
      }
      if (i * stride < remaining)
        target[i * stride / VECTOR_SIZE] = {twos[0] | twos[1] << 16, twos[2] | twos[3] << 16};
    }
  }
};

__device__ inline unsigned row_amax(unsigned amax, int row_threads) {
  __shared__ unsigned warp_amax[MAX_THREADS / WARP];
  for (int distance = 1; distance < min(row_threads, WARP); distance *= 2)
    amax = max(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
  if (row_threads <= WARP) return amax;
  const int warp = threadIdx.x / WARP;
  if (lane() == 0) warp_amax[warp] = amax;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, warp_amax[warp ^ (lane() & (row_threads / WARP - 1))]);
}

// A row's first chunk stays in registers. The others are read a second time, from the cache.
//
// The last rows come first, since the previous kernel has left those in L2. That in turn leaves the
// first rows there for the GEMM.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, RESIDENT_BLOCKS)
    quantize(const QuantizeArguments in) {
  const int row_threads = 1 << in.log2_row_threads, stride = row_threads * VECTOR_SIZE;
  const int chunk = THREAD_VECTORS * stride;
  const Index block = gridDim.x - 1 - blockIdx.x;
  const Index row = (block * blockDim.x + threadIdx.x) >> in.log2_row_threads;
  const int first = (threadIdx.x & (row_threads - 1)) * VECTOR_SIZE;
  const Index to_read = row < in.rows ? in.columns - first : 0;
  const Index to_write = row < in.padded_rows ? in.padded_columns - first : 0;
  const Half *source = in.source + row * in.pitch + first;
  uint2 *target = in.values + (row * in.padded_columns + first) / VECTOR_SIZE;
  grid_dependency_sync();

  unsigned amax = 0;
#pragma unroll 1
  for (Index done = chunk; done < to_read; done += chunk)
    amax = max(amax, RowChunk(source + done, to_read - done, stride).amax_bits());
  const RowChunk held(source, to_read, stride);
  amax = max(amax, held.amax_bits());
  float scale = unpack(row_amax(amax, row_threads)).x * (1 / FP8_MAX);
  if (scale < SMALLEST_NORMAL) scale = SMALLEST_NORMAL;
  if (first == 0 && row < in.padded_rows) in.scales[row] = scale;
  if (blockIdx.x == 0)
    for (int i = threadIdx.x; i < SCALE_PADDING; i += blockDim.x)
      in.scales[in.padded_rows + i] = 0;

  const float factor = 1 / scale;
  held.store(target, to_write, stride, factor);
#pragma unroll 1
  for (Index done = chunk; done < to_write; done += chunk)
    RowChunk(source + done, to_read - done, stride)
        .store(target + done / VECTOR_SIZE, to_write - done, stride, factor);
}

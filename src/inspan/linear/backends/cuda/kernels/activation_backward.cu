// The activation backward and the bias gradient, in one pass over memory.
//
// grad_y, preact, grad_preact  [row][column]
// bias_partials                [row / tile_m][column]: column sums, which the host code adds up
//
// A block takes a tile of tile_m × TILE_N, whose rows are interleaved among its warps. The sums are
// of the rounded grad_preact, as torch's would be.
#include "activations.cuh"
#include "dependent_launch.cuh"
#include "vectors.cuh"

constexpr int TILE_N = WARP * VECTOR_SIZE, WARPS = THREADS / WARP;
constexpr int ROWS_IN_FLIGHT = 4;
static_assert(THREADS == TILE_N);

struct Arguments {
  const Half *grad_y, *preact;
  Half *grad_preact;
  float *bias_partials;
  Index rows, columns, tile_m;
};

extern "C" __global__ void __launch_bounds__(THREADS) activation_backward(const Arguments in) {
  __shared__ float totals[WARPS][TILE_N];
  const int tiles_n = (in.columns + TILE_N - 1) / TILE_N, warp = threadIdx.x / WARP;
  const Index tile_row = blockIdx.x / tiles_n, first_column = Index(blockIdx.x % tiles_n) * TILE_N;
  const Index column = first_column + lane() * VECTOR_SIZE;
  const Index end = min(in.rows, (tile_row + 1) * in.tile_m);

  grid_dependency_sync();
  float sums[VECTOR_SIZE] = {};
  for (Index first = tile_row * in.tile_m + warp; first < end; first += WARPS * ROWS_IN_FLIGHT) {
    const auto at = [&](int k) { return (first + k * WARPS) * in.columns + column; };
    const auto remaining = [&](int k) { return first + k * WARPS < end ? in.columns - column : 0; };
    Vector grad_y[ROWS_IN_FLIGHT], preact[ROWS_IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
      grad_y[k] = load_vector<VECTORIZED>(in.grad_y + at(k), remaining(k));
      preact[k] = load_vector<VECTORIZED>(in.preact + at(k), remaining(k));
    }
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
      Vector result;
#pragma unroll
      for (int p = 0; p < VECTOR_SIZE / 2; p++) {
        result.pairs[p] = activate_backward_pair(grad_y[k].pairs[p], preact[k].pairs[p]);
        const float2 rounded = unpack(result.pairs[p]);
        sums[2 * p] += rounded.x, sums[2 * p + 1] += rounded.y;
      }
      store_vector<VECTORIZED>(in.grad_preact + at(k), remaining(k), result);
    }
  }

#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; i++) totals[warp][lane() * VECTOR_SIZE + i] = sums[i];
  __syncthreads();
  float total = 0;
  for (int other = 0; other < WARPS; other++) total += totals[other][threadIdx.x];
  const Index own_column = first_column + threadIdx.x;
  if (own_column < in.columns) in.bias_partials[tile_row * in.columns + own_column] = total;
}

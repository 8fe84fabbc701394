// The activation's derivative and the bias gradient, in one pass.
//
// gradient, z, result  [row][column]
// sums                 [band][column]: of the rounded result, as torch would add them
// A block takes a strip of 32 octets in a band of rows, and its warps take those rows in turn.
#include "activations.cuh"
#include "vectors.cuh"
#include "dependent_launch.cuh"

constexpr int STRIP = WARP * OCTET, WARPS = THREADS / WARP;
constexpr int ROWS_IN_FLIGHT = 4;
static_assert(THREADS == STRIP);

struct Arguments {
  const Half *gradient, *z;
  Half *result;
  float *sums;
  Index rows, columns, band_rows;
};

extern "C" __global__ void __launch_bounds__(THREADS) derive_and_sum(const Arguments in) {
  __shared__ float totals[WARPS][STRIP];
  const int strips = (in.columns + STRIP - 1) / STRIP, warp = threadIdx.x / WARP;
  const Index band = blockIdx.x / strips, strip_start = Index(blockIdx.x % strips) * STRIP;
  const Index column = strip_start + lane() * OCTET, end = min(in.rows, (band + 1) * in.band_rows);

  await_previous_kernel();
  float sums[OCTET] = {};
  for (Index first = band * in.band_rows + warp; first < end; first += WARPS * ROWS_IN_FLIGHT) {
    const auto at = [&](int k) { return (first + k * WARPS) * in.columns + column; };
    const auto left = [&](int k) { return first + k * WARPS < end ? in.columns - column : 0; };
    Octet gradients[ROWS_IN_FLIGHT], z[ROWS_IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
      gradients[k] = load_octet<WHOLE_OCTETS>(in.gradient + at(k), left(k));
      z[k] = load_octet<WHOLE_OCTETS>(in.z + at(k), left(k));
    }
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
      Octet result;
#pragma unroll
      for (int p = 0; p < OCTET / 2; p++) {
        result.pairs[p] = derive_pair(gradients[k].pairs[p], z[k].pairs[p]);
        const float2 rounded = unpack(result.pairs[p]);
        sums[2 * p] += rounded.x, sums[2 * p + 1] += rounded.y;
      }
      store_octet<WHOLE_OCTETS>(in.result + at(k), left(k), result);
    }
  }

#pragma unroll
  for (int i = 0; i < OCTET; i++) totals[warp][lane() * OCTET + i] = sums[i];
  __syncthreads();
  float total = 0;
  for (int other = 0; other < WARPS; other++) total += totals[other][threadIdx.x];
  const Index own_column = strip_start + threadIdx.x;
  if (own_column < in.columns) in.sums[band * in.columns + own_column] = total;
}

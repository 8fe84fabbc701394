// Into fp8 and out of it. Each row has a scale, which takes its largest magnitude to FP8_MAX.
#include "activations.cuh"
#include "vectors.cuh"
#include "dependent_launch.cuh"

constexpr float SMALLEST_NORMAL = 1.17549435e-38f;

struct QuantizeArguments {
  const Half *source;  // [row][pitch]
  uint2 *values;       // [padded row][padded column], in eights
  float *scales;       // [padded row], then the spare ones
  Index rows, columns, pitch, padded_rows, padded_columns;
  int team_bits;  // a team of 2^team_bits threads takes a row
};

// A thread's share of as much of a row as its team holds at once.
struct Stretch {
  Octet octets[HELD_OCTETS];

  __device__ Stretch(const Half *source, Index left, int spacing) {
#pragma unroll
    for (int i = 0; i < HELD_OCTETS; i++)
      octets[i] = load_octet<WHOLE_OCTETS>(source + i * spacing, left - i * spacing);
  }

  // Magnitudes sort as their bits do, and a NaN then comes last, so it spoils its row visibly.
  __device__ unsigned largest_magnitude() const {
    Pair largest = 0;
#pragma unroll
    for (const Octet &octet : octets)
#pragma unroll
      for (const Pair pair : octet.pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
    return max(largest & 0xffff, largest >> 16);
  }

  __device__ void store(uint2 *target, Index left, int spacing, float factor) const {
#pragma unroll
    for (int i = 0; i < HELD_OCTETS; i++) {
      unsigned twos[OCTET / 2];
#pragma unroll
      for (int p = 0; p < OCTET / 2; p++) {
        const float2 values = unpack(octets[i].pairs[p]);
        twos[p] = pack_fp8(values.x * factor, values.y * factor);
      }
      if (i * spacing < left)
        target[i * spacing / OCTET] = {twos[0] | twos[1] << 16, twos[2] | twos[3] << 16};
    }
  }
};

__device__ inline unsigned largest_in_team(unsigned largest, int team) {
  __shared__ unsigned of_warps[THREADS / WARP];
  for (int distance = 1; distance < min(team, WARP); distance *= 2)
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  if (team <= WARP) return largest;
  const int warp = threadIdx.x / WARP;
  if (lane() == 0) of_warps[warp] = largest;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, of_warps[warp ^ (lane() & (team / WARP - 1))]);
}

// A row's first stretch stays in registers. Any others are read again, from the cache.
extern "C" __global__ void __launch_bounds__(THREADS) quantize(const QuantizeArguments in) {
  const int team = 1 << in.team_bits, spacing = team * OCTET, stretch = HELD_OCTETS * spacing;
  const Index row = (Index(blockIdx.x) * THREADS + threadIdx.x) >> in.team_bits;
  const int first = (threadIdx.x & (team - 1)) * OCTET;
  const Index to_read = row < in.rows ? in.columns - first : 0;
  const Index to_write = row < in.padded_rows ? in.padded_columns - first : 0;
  const Half *source = in.source + row * in.pitch + first;
  uint2 *target = in.values + (row * in.padded_columns + first) / OCTET;
  await_previous_kernel();

  const Stretch held(source, to_read, spacing);
  unsigned largest = held.largest_magnitude();
#pragma unroll 1
  for (Index done = stretch; done < to_read; done += stretch)
    largest = max(largest, Stretch(source + done, to_read - done, spacing).largest_magnitude());
  float scale = unpack(largest_in_team(largest, team)).x * (1 / FP8_MAX);
  if (scale < SMALLEST_NORMAL) scale = SMALLEST_NORMAL;
  if (first == 0 && row < in.padded_rows) in.scales[row] = scale;
  if (blockIdx.x == 0)
    for (int spare = threadIdx.x; spare < SPARE_SCALES; spare += THREADS)
      in.scales[in.padded_rows + spare] = 0;

  const float factor = 1 / scale;
  held.store(target, to_write, spacing, factor);
#pragma unroll 1
  for (Index done = stretch; done < to_write; done += stretch)
    Stretch(source + done, to_read - done, spacing)
        .store(target + done / OCTET, to_write - done, spacing, factor);
}

struct RescaleArguments {
  const Octet *product;  // [row][padded column], always in bf16, for its range
  const float *row_scales, *column_scales;
  const Half *bias;  // or null
  Half *y, *z;       // [row][column]; z may be null
  Index rows, columns, padded_columns;
};

// The epilogue of a product of fp8 values. Each thread takes one octet.
extern "C" __global__ void rescale(const RescaleArguments in) {
  const Index octet = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index row = octet * OCTET / in.padded_columns, column = octet * OCTET - row * in.padded_columns;
  await_previous_kernel();
  if (row >= in.rows) return;
  const Index left = in.columns - column, at = row * in.columns + column;
  const Octet product = in.product[octet];
  const Octet bias = load_octet<WHOLE_OCTETS>(in.bias + column, in.bias ? left : 0);
  const float2 *column_scales = reinterpret_cast<const float2 *>(in.column_scales + column);
  const float row_scale = in.row_scales[row];

  Octet y, z;
#pragma unroll
  for (int p = 0; p < OCTET / 2; p++) {
    const float2 sums = unpack_bfloat16(product.pairs[p]), addends = unpack(bias.pairs[p]);
    z.pairs[p] = pack(fmaf(sums.x * row_scale, column_scales[p].x, addends.x),
                      fmaf(sums.y * row_scale, column_scales[p].y, addends.y));
    y.pairs[p] = activate_pair(z.pairs[p]);
  }
  store_octet<WHOLE_OCTETS>(in.y + at, left, y);
  if (in.z) store_octet<WHOLE_OCTETS>(in.z + at, left, z);
}

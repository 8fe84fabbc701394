// The stash: one warp's 16 rows of a tile, in half-precision registers.
//
// Packing the sums, with their scales and bias, frees the accumulators for the next tile at once.
#pragma once
#include "hopper_layout.cuh"
#include "hopper_wgmma.cuh"

class Stash {
 public:
  __device__ explicit Stash(const Arguments &in) : in_(in) {}

  // Starts the loads that `fill` needs, so that they overlap the previous tile's epilogue.
  __device__ void prefetch_bias_and_scales(Tile tile) {
    if (!Operation::ADDS_BIAS) return;
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; subtile++)
      bias_[subtile] = bias_at(tile.weight + subtile / OUTPUT_SUBTILES,
                               tile.column + subtile % OUTPUT_SUBTILES * SUBTILE_N + 2 * lane());
    if (!FP8) return;
    const int row = tile.row + lane() / 4;
    row_scales_[0] = row_scale(row), row_scales_[1] = row_scale(row + 8);
#pragma unroll
    for (int w = 0; w < Operation::WEIGHTS; w++)
      prefetch_line(in_.column_scales[tile.weight + w] + tile.column + lane() * OUTPUT_N / WARP);
  }

  // Must follow the last read of the previous tile. The bias waits in the free registers, unless
  // the promoted fp8 chunks need them.
  __device__ void spread_bias() {
    if (!Operation::ADDS_BIAS || SEVERAL_CHUNKS) return;
#pragma unroll
    for (int j = 0; j < TILE_N / 8; j++) pairs_[2 * j] = own_bias(j);
  }

  // Adds an fp8 chunk, other than the tile's last, to the sum of those before it. No registers are
  // free for a second fp32 accumulator, so that sum is kept in fp16. It is unscaled and has no
  // bias, and in multiples of PROMOTION_UNIT it cannot overflow.
  template <bool IS_FIRST_CHUNK>
  __device__ void promote(const Accumulators &acc) {
#pragma unroll
    for (int p = 0; p < TILE_N / 4; p++) {
      const float2 before = IS_FIRST_CHUNK ? float2{0, 0} : unpack_float16(pairs_[p]);
      pairs_[p] = pack_float16(fmaf(acc.of[2 * p], 1 / PROMOTION_UNIT, before.x),
                               fmaf(acc.of[2 * p + 1], 1 / PROMOTION_UNIT, before.y));
    }
  }

  // Takes the tile's final accumulators, which in fp8 hold only its last chunk.
  __device__ void fill(const Accumulators &acc, Tile tile) {
#pragma unroll
    for (int j = 0; j < TILE_N / 8; j++) {
      const float2 scale = FP8 ? column_scales(tile, j) : float2{1, 1};
      const float2 bias = unpack(SEVERAL_CHUNKS ? own_bias(j) : pairs_[2 * j]);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int p = 2 * j + half;
        float2 sum{acc.of[2 * p], acc.of[2 * p + 1]};
        if (SEVERAL_CHUNKS) {
          const float2 promoted = unpack_float16(pairs_[p]);
          sum = {fmaf(promoted.x, PROMOTION_UNIT, sum.x), fmaf(promoted.y, PROMOTION_UNIT, sum.y)};
        }
        if (Operation::ADDS_BIAS)
          sum = {fmaf(sum.x * row_scales_[half], scale.x, bias.x),
                 fmaf(sum.y * row_scales_[half], scale.y, bias.y)};
        pairs_[p] = pack(sum.x, sum.y);
      }
    }
  }

  // Fragment `f` of a subtile, among the columns of one of the tile's weights.
  __device__ Fragment fragment(int weight, int subtile, int f) const {
    const Half2 *pairs = pairs_ + 4 * ((weight * OUTPUT_SUBTILES + subtile) * FRAGMENTS + f);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  static constexpr int SUBTILES = TILE_N / SUBTILE_N;
  static constexpr float PROMOTION_UNIT = 1 << 17;
  static_assert(FP8_MAX * FP8_MAX * MAX_FP8_K / PROMOTION_UNIT < FLOAT16_MAX);

  // The bias of this thread's two columns among 8j to 8j + 7.
  __device__ Half2 own_bias(int j) const {
    return __shfl_sync(ALL_LANES, bias_[j / 8], j % 8 * 4 + lane() % 4);
  }

  // Their scales. Those are padded past the last column, so the load needs no bounds check.
  __device__ float2 column_scales(Tile tile, int j) const {
    static_assert(2 * OUTPUT_N <= SCALE_PADDING);
    const float *first = in_.column_scales[tile.weight + 8 * j / OUTPUT_N] + tile.column;
    return (reinterpret_cast<const float2 *>(first) + lane() % 4)[8 * j % OUTPUT_N / 2];
  }

  __device__ Half2 bias_at(int weight, int column) const {
    const Half *bias = in_.biases[weight];
    const int remaining = bias ? in_.columns[weight] - column : 0;
    if (!ALIGNED_OUTPUT && remaining == 1) return bias[column];
    return remaining > 0 ? *reinterpret_cast<const Half2 *>(bias + column) : 0;
  }

  __device__ float row_scale(int row) const { return row < in_.rows ? in_.row_scales[row] : 1; }

  const Arguments &in_;
  float row_scales_[2] = {1, 1};
  Half2 bias_[SUBTILES];  // each lane holds two columns of each subtile
  Half2 pairs_[TILE_N / 4];
};

// The Hopper GEMM's epilogue, for one warp's 16 rows of a tile.
//
// `stash` applies the scales and the bias, and packs the result into half-precision registers,
// which frees the accumulators at once. The activation and the stores then run in slices of a few
// fragments, each overlapped with one k-tile of the next tile's mainloop. Results leave through
// shared memory, in subtiles of 16 × 64: by TMA, or by plain stores if the rows are not aligned.
#pragma once
#include "activations.cuh"
#include "hopper_layout.cuh"
#include "hopper_wgmma.cuh"

class Epilogue {
 public:
  __device__ Epilogue(const Arguments &in, int warp) : in_(in), warp_(warp) {}

  // Starts the loads that `stash` needs, so that they overlap the previous tile's slices.
  __device__ void prefetch_bias_and_scales(TileOrigin tile) {
    if (MODE == BACKWARD) return;
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; subtile++)
      bias_[subtile] = bias_at(tile.column + subtile * SUBTILE_N + 2 * lane());
    if (!FP8) return;
    const int row = tile.row + warp_ * SUBTILE_M + lane() / 4;
    row_scales_[0] = row_scale(row), row_scales_[1] = row_scale(row + 8);
    prefetch_line(in_.column_scales + tile.column + lane() * TILE_N / WARP);
  }

  // Must follow the previous tile's last slice. The bias waits in the stash, unless the promoted
  // fp8 chunks need those registers.
  __device__ void begin(TileOrigin tile) {
    row_ = tile.row + warp_ * SUBTILE_M, column_ = tile.column;
    if (MODE == BACKWARD || SEVERAL_CHUNKS) return;
#pragma unroll
    for (int j = 0; j < TILE_N / 8; j++) stash_[2 * j] = own_bias(j);
  }

  // In the backward mode, the buffers receive the pre-activation, which the results overwrite.
  __device__ void load_preact() const {
    fence_proxy_async();
    __syncwarp();
    if (lane() != 0) return;
    tma_store_wait<0>();
    preact_barrier(warp_).arrive_expect_tx(SUBTILE_BUFFERS * SUBTILE_BYTES);
#pragma unroll
    for (int subtile = 0; subtile < SUBTILE_BUFFERS; subtile++)
      tma_load(buffer(subtile), in_.preact, column_ + subtile * SUBTILE_N, row_,
               preact_barrier(warp_));
  }

  // Adds an fp8 chunk, other than the tile's last, to the sum of those before it. No registers are
  // free for a second fp32 accumulator, so that sum is kept in fp16. It is unscaled and has no
  // bias, and in multiples of PROMOTION_UNIT it cannot overflow.
  template <bool IS_FIRST_CHUNK>
  __device__ void promote(const Accumulators &acc) {
#pragma unroll
    for (int p = 0; p < TILE_N / 4; p++) {
      const float2 before = IS_FIRST_CHUNK ? float2{0, 0} : unpack_float16(stash_[p]);
      stash_[p] = pack_float16(fmaf(acc.of[2 * p], 1 / PROMOTION_UNIT, before.x),
                               fmaf(acc.of[2 * p + 1], 1 / PROMOTION_UNIT, before.y));
    }
  }

  // Takes the tile's final accumulators, which in fp8 hold only its last chunk.
  __device__ void stash(const Accumulators &acc) {
    // The scales are padded past the last column, so these loads need no bounds checks.
    static_assert(2 * TILE_N <= SCALE_PADDING);
    const float2 *column_scales =
        reinterpret_cast<const float2 *>(in_.column_scales + column_) + lane() % 4;
#pragma unroll
    for (int j = 0; j < TILE_N / 8; j++) {
      const float2 scale = FP8 ? column_scales[4 * j] : float2{1, 1};
      const float2 bias = unpack(SEVERAL_CHUNKS ? own_bias(j) : stash_[2 * j]);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int p = 2 * j + half;
        float2 sum{acc.of[2 * p], acc.of[2 * p + 1]};
        if (SEVERAL_CHUNKS) {
          const float2 promoted = unpack_float16(stash_[p]);
          sum = {fmaf(promoted.x, PROMOTION_UNIT, sum.x), fmaf(promoted.y, PROMOTION_UNIT, sum.y)};
        }
        if (MODE != BACKWARD)
          sum = {fmaf(sum.x * row_scales_[half], scale.x, bias.x),
                 fmaf(sum.y * row_scales_[half], scale.y, bias.y)};
        stash_[p] = pack(sum.x, sum.y);
      }
    }
  }

  // Runs one of EPILOGUE_SLICES slices. Callers unroll their loops, so all indices are constants.
  __device__ void run_slice(int slice) {
    if (row_ < 0) return;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
      if (f * EPILOGUE_SLICES / FRAGMENTS != slice) continue;
      if (f % SUBTILE_FRAGMENTS == 0) acquire_buffer(f / SUBTILE_FRAGMENTS);
      activate_fragment(f);
      if ((f + 1) % SUBTILE_FRAGMENTS == 0) store_subtile(f / SUBTILE_FRAGMENTS);
    }
  }

 private:
  static constexpr int FRAGMENTS = TILE_N / 16, SUBTILE_FRAGMENTS = SUBTILE_N / 16;
  static constexpr int SUBTILES = TILE_N / SUBTILE_N;
  static_assert(MODE != BACKWARD || SUBTILE_BUFFERS == SUBTILES);
  static constexpr float PROMOTION_UNIT = 1 << 17;
  static_assert(FP8_MAX * FP8_MAX * MAX_FP8_K / PROMOTION_UNIT < FLOAT16_MAX);

  // The bias of this thread's two columns among 8j to 8j + 7.
  __device__ Half2 own_bias(int j) const {
    return __shfl_sync(ALL_LANES, bias_[j / 8], j % 8 * 4 + lane() % 4);
  }

  __device__ Half2 bias_at(int column) const {
    const int remaining = in_.bias ? in_.columns - column : 0;
    if (!ALIGNED_OUTPUT && remaining == 1) return in_.bias[column];
    return remaining > 0 ? *reinterpret_cast<const Half2 *>(in_.bias + column) : 0;
  }

  __device__ float row_scale(int row) const { return row < in_.rows ? in_.row_scales[row] : 1; }

  __device__ SmemAddress buffer(int number) const {
    return subtile_buffers(warp_) + number * SUBTILE_BYTES;
  }
  __device__ SmemAddress y_buffer(int subtile) const {
    return buffer(MODE == SAVE_PREACT ? 0 : subtile % SUBTILE_BUFFERS);
  }
  __device__ SmemAddress preact_buffer(int subtile) const {
    return buffer(MODE == SAVE_PREACT ? 1 : subtile);
  }

  __device__ static int swizzled(int row, int column) {
    return row * SWIZZLE_BYTES + (column * int(sizeof(Half)) ^ row % 8 * 16);
  }

  __device__ void acquire_buffer(int subtile) {
    if (MODE == BACKWARD) {
      if (subtile == 0) preact_barrier(warp_).wait(phase_), phase_ ^= 1;
      return;
    }
    // The two buffers alternate, but a tile may end on the one that the next begins with.
    if (ALIGNED_OUTPUT && lane() == 0) {
      if (MODE == SAVE_PREACT || (subtile == 0 && SUBTILES % SUBTILE_BUFFERS))
        tma_store_wait<0>();
      else
        tma_store_wait<SUBTILE_BUFFERS - 1>();
    }
    __syncwarp();
  }

  __device__ void activate_fragment(int f) const {
    const int subtile = f / SUBTILE_FRAGMENTS;
    const int offset = swizzled(lane() % 16, f % SUBTILE_FRAGMENTS * 16 + lane() / 16 * 8);
    Fragment y, preact;
    if (MODE == BACKWARD) preact = ldmatrix(preact_buffer(subtile) + offset);
#pragma unroll
    for (int p = 0; p < 4; p++) {
      const Half2 stashed = stash_[4 * f + p];
      if (MODE != BACKWARD) preact.pairs[p] = stashed;
      y.pairs[p] = MODE == BACKWARD ? activate_backward_pair(stashed, preact.pairs[p])
                                    : activate_pair(stashed);
    }
    stmatrix(y_buffer(subtile) + offset, y);
    if (MODE == SAVE_PREACT) stmatrix(preact_buffer(subtile) + offset, preact);
  }

  __device__ void store_subtile(int subtile) const {
    const int column = column_ + subtile * SUBTILE_N;
    if (ALIGNED_OUTPUT) fence_proxy_async();
    __syncwarp();
    store(in_.y, in_.y_start, column, y_buffer(subtile));
    if (MODE == SAVE_PREACT) store(in_.preact, in_.preact_start, column, preact_buffer(subtile));
    if (MODE == BACKWARD) sum_bias_gradient(column + 2 * lane(), y_buffer(subtile));
  }

  __device__ void store(const TensorMap &map, Half *start, int column, SmemAddress subtile) const {
    if (ALIGNED_OUTPUT) {
      if (lane() == 0) tma_store(map, column, row_, subtile);
      return;
    }
    const int rows = in_.rows - row_, remaining = in_.columns - column - lane();
    Half *target = start + Index(row_) * in_.columns + column + lane();
#pragma unroll 8
    for (int row = 0; row < SUBTILE_M; row++, target += in_.columns)
#pragma unroll
      for (int offset = 0; offset < SUBTILE_N; offset += WARP) {
        const Half value = load_shared<Half>(subtile + swizzled(row, offset + lane()));
        if (row < rows && offset < remaining) target[offset] = value;
      }
  }

  // Rows past M add nothing, since TMA loads x as zeros there.
  __device__ void sum_bias_gradient(int column, SmemAddress subtile) const {
    float2 sum{0, 0};
#pragma unroll
    for (int row = 0; row < SUBTILE_M; row++) {
      const float2 values = unpack(load_shared<Half2>(subtile + swizzled(row, 2 * lane())));
      sum = {sum.x + values.x, sum.y + values.y};
    }
    if (row_ < in_.rows && column < in_.columns)
      *reinterpret_cast<float2 *>(in_.bias_partials + Index(row_ / SUBTILE_M) * in_.columns +
                                  column) = sum;
  }

  const Arguments &in_;
  const int warp_;
  int row_ = -1, column_ = 0, phase_ = 0;
  float row_scales_[2] = {1, 1};
  Half2 bias_[SUBTILES];  // each lane holds two columns of each subtile
  Half2 stash_[TILE_N / 4];
};

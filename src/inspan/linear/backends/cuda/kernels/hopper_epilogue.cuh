// One warp's 16 rows of a finished tile, on their way from the accumulators to global memory.
//
// They are parked in registers as half-precision pairs, which frees the accumulators at once. The
// activation and the stores then run a few fragments at a time, under the next tile's first steps.
#pragma once
#include "activations.cuh"
#include "hopper_layout.cuh"
#include "hopper_wgmma.cuh"

class Epilogue {
 public:
  __device__ Epilogue(const Arguments &in, int warp) : in_(in), warp_(warp) {}

  // Starts the loads that `park` needs, so that they arrive while the tile before is drained.
  __device__ void fetch_terms(Corner tile) {
    if (MODE == BACKWARD) return;
#pragma unroll
    for (int slab = 0; slab < TILE_SLABS; slab++)
      bias_[slab] = bias_at(tile.column + slab * SLAB_COLUMNS + 2 * lane());
    if (!FP8) return;
    const int row = tile.row + warp_ * SLAB_ROWS + lane() / 4;
    row_scales_[0] = row_scale(row), row_scales_[1] = row_scale(row + 8);
    prefetch_line(in_.column_scales + tile.column + lane() * WIDTH / WARP);
  }

  // Follows the last `drain` of the tile before. The bias goes where the sums will be added to it,
  // unless earlier runs need that place.
  __device__ void begin(Corner tile) {
    row_ = tile.row + warp_ * SLAB_ROWS, column_ = tile.column;
    if (MODE == BACKWARD || SEVERAL_RUNS) return;
#pragma unroll
    for (int j = 0; j < WIDTH / 8; j++) parked_[2 * j] = own_bias(j);
  }

  // Going backward, the slabs first hold z, and the results then take its place.
  __device__ void fetch_z() const {
    fence_for_copies();
    __syncwarp();
    if (lane() != 0) return;
    await_stores<0>();
    fetched(warp_).arrive_expecting(SLABS * SLAB_BYTES);
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      load_box(buffer(slab), in_.z, column_ + slab * SLAB_COLUMNS, row_, fetched(warp_));
  }

  // Adds a run that is not the tile's last to those before it. No registers are left for fp32, so
  // they are carried in fp16, without the scales and the bias, in a unit that makes any sum fit.
  template <bool IS_FIRST_RUN>
  __device__ void carry(const Accumulators &sums) {
#pragma unroll
    for (int p = 0; p < WIDTH / 4; p++) {
      const float2 before = IS_FIRST_RUN ? float2{0, 0} : unpack_float16(parked_[p]);
      parked_[p] = pack_float16(fmaf(sums.of[2 * p], 1 / CARRY_UNIT, before.x),
                                fmaf(sums.of[2 * p + 1], 1 / CARRY_UNIT, before.y));
    }
  }

  // Takes the tile's last run.
  __device__ void park(const Accumulators &sums) {
    // There are spare scales past the last column, so these loads need no checks.
    static_assert(2 * WIDTH <= SPARE_SCALES);
    const float2 *column_scales =
        reinterpret_cast<const float2 *>(in_.column_scales + column_) + lane() % 4;
#pragma unroll
    for (int j = 0; j < WIDTH / 8; j++) {
      const float2 scale = FP8 ? column_scales[4 * j] : float2{1, 1};
      const float2 bias = unpack(SEVERAL_RUNS ? own_bias(j) : parked_[2 * j]);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int p = 2 * j + half;
        float2 sum{sums.of[2 * p], sums.of[2 * p + 1]};
        if (SEVERAL_RUNS) {
          const float2 carried = unpack_float16(parked_[p]);
          sum = {fmaf(carried.x, CARRY_UNIT, sum.x), fmaf(carried.y, CARRY_UNIT, sum.y)};
        }
        if (MODE != BACKWARD)
          sum = {fmaf(sum.x * row_scales_[half], scale.x, bias.x),
                 fmaf(sum.y * row_scales_[half], scale.y, bias.y)};
        parked_[p] = pack(sum.x, sum.y);
      }
    }
  }

  // Share `part` of DRAIN_STEPS. Callers unroll their loops, so every index here is a constant.
  __device__ void drain(int part) {
    if (row_ < 0) return;
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
      if (f * DRAIN_STEPS / FRAGMENTS != part) continue;
      if (f % SLAB_FRAGMENTS == 0) open(f / SLAB_FRAGMENTS);
      finish(f);
      if ((f + 1) % SLAB_FRAGMENTS == 0) close(f / SLAB_FRAGMENTS);
    }
  }

 private:
  static constexpr int FRAGMENTS = WIDTH / 16, SLAB_FRAGMENTS = SLAB_COLUMNS / 16;
  static constexpr int TILE_SLABS = WIDTH / SLAB_COLUMNS;
  static_assert(MODE != BACKWARD || SLABS == TILE_SLABS);
  static constexpr float CARRY_UNIT = 1 << 17;
  static_assert(FP8_MAX * FP8_MAX * MAX_FP8_INNER / CARRY_UNIT < FLOAT16_MAX);

  // For this thread's pair in columns 8j to 8j + 7.
  __device__ Pair own_bias(int j) const {
    return __shfl_sync(ALL_LANES, bias_[j / 8], j % 8 * 4 + lane() % 4);
  }

  __device__ Pair bias_at(int column) const {
    const int left = in_.bias ? in_.columns - column : 0;
    if (!ALIGNED_OUTPUT && left == 1) return in_.bias[column];
    return left > 0 ? *reinterpret_cast<const Pair *>(in_.bias + column) : 0;
  }

  __device__ float row_scale(int row) const { return row < in_.rows ? in_.row_scales[row] : 1; }

  __device__ Address buffer(int number) const { return slabs_of(warp_) + number * SLAB_BYTES; }
  __device__ Address y_buffer(int slab) const { return buffer(MODE == KEEP ? 0 : slab % SLABS); }
  __device__ Address z_buffer(int slab) const { return buffer(MODE == KEEP ? 1 : slab); }

  __device__ static int swizzled(int row, int column) {
    return row * LINE_BYTES + (column * int(sizeof(Half)) ^ row % 8 * 16);
  }

  __device__ void open(int slab) {
    if (MODE == BACKWARD) {
      if (slab == 0) fetched(warp_).wait(parity_), parity_ ^= 1;
      return;
    }
    // Two buffers take turns, but a tile may end on the one that the next begins with.
    if (ALIGNED_OUTPUT && lane() == 0) {
      if (MODE == KEEP || (slab == 0 && TILE_SLABS % SLABS))
        await_stores<0>();
      else
        await_stores<SLABS - 1>();
    }
    __syncwarp();
  }

  __device__ void finish(int f) const {
    const int slab = f / SLAB_FRAGMENTS;
    const int place = swizzled(lane() % 16, f % SLAB_FRAGMENTS * 16 + lane() / 16 * 8);
    Fragment y, z;
    if (MODE == BACKWARD) z = load_fragment(z_buffer(slab) + place);
#pragma unroll
    for (int p = 0; p < 4; p++) {
      const Pair parked = parked_[4 * f + p];
      if (MODE != BACKWARD) z.pairs[p] = parked;
      y.pairs[p] = MODE == BACKWARD ? derive_pair(parked, z.pairs[p]) : activate_pair(parked);
    }
    store_fragment(y_buffer(slab) + place, y);
    if (MODE == KEEP) store_fragment(z_buffer(slab) + place, z);
  }

  __device__ void close(int slab) const {
    const int column = column_ + slab * SLAB_COLUMNS;
    if (ALIGNED_OUTPUT) fence_for_copies();
    __syncwarp();
    store(in_.y, in_.y_start, column, y_buffer(slab));
    if (MODE == KEEP) store(in_.z, in_.z_start, column, z_buffer(slab));
    if (MODE == BACKWARD) sum_rows(column + 2 * lane(), y_buffer(slab));
  }

  __device__ void store(const TensorMap &map, Half *start, int column, Address slab) const {
    if (ALIGNED_OUTPUT) {
      if (lane() == 0) store_box(map, column, row_, slab);
      return;
    }
    const int rows = in_.rows - row_, left = in_.columns - column - lane();
    Half *target = start + Index(row_) * in_.columns + column + lane();
#pragma unroll 8
    for (int row = 0; row < SLAB_ROWS; row++, target += in_.columns)
#pragma unroll
      for (int offset = 0; offset < SLAB_COLUMNS; offset += WARP) {
        const Half value = load_shared<Half>(slab + swizzled(row, offset + lane()));
        if (row < rows && offset < left) target[offset] = value;
      }
  }

  // Rows past the last are zero, since x is loaded as zeros there.
  __device__ void sum_rows(int column, Address slab) const {
    float2 sum{0, 0};
#pragma unroll
    for (int row = 0; row < SLAB_ROWS; row++) {
      const float2 values = unpack(load_shared<Pair>(slab + swizzled(row, 2 * lane())));
      sum = {sum.x + values.x, sum.y + values.y};
    }
    if (row_ < in_.rows && column < in_.columns)
      *reinterpret_cast<float2 *>(in_.sums + Index(row_ / SLAB_ROWS) * in_.columns + column) = sum;
  }

  const Arguments &in_;
  const int warp_;
  int row_ = -1, column_ = 0, parity_ = 0;
  float row_scales_[2] = {1, 1};
  Pair bias_[TILE_SLABS];  // a lane has one pair of each slab's columns
  Pair parked_[WIDTH / 4];
};

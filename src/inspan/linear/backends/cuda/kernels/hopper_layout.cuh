// What the Hopper kernel is given, how it uses shared memory, and the order of its tiles.
//
// A block computes tiles of 128 × WIDTH, in steps of 128 bytes along the inner dimension. The two
// blocks of a cluster take tiles one above the other, and each loads half of the weight for both;
// or, without SHARES_WEIGHT, tiles side by side, and half of x. Shared memory holds, in this order:
//
// stages    [STAGES][128 rows of x, then WIDTH rows of the weight][128 bytes]
// slabs     [consumer warp][SLABS][16 rows][64 columns] of results on their way out
// barriers  filled[STAGES], emptied[STAGES], fetched[consumer warp]
//
// A transposed weight is [WIDTH / 64 panels][64 of the inner dimension][64 columns] instead. All is
// under the 128-byte swizzle: the 16 bytes at position p of row r are stored at p ^ r % 8.
#pragma once
#include "hopper_ptx.cuh"

enum Mode {
  INFER,    // y = activate(x weightᵀ + bias)
  KEEP,     // the same, and z gets what was activated
  BACKWARD  // y = derive(x weightᵀ, z), and its sums over rows
};

struct Arguments {
  TensorMap x, weight, y, z;
  Half *y_start, *z_start;  // for rows that are not aligned, and so have no map
  const Half *bias;         // or null
  const float *row_scales, *column_scales;
  float *sums;  // [band of 16 rows][column]
  int rows, columns, steps;
};

constexpr int LINE_BYTES = 128, STEP_DEPTH = LINE_BYTES / (FP8 ? 1 : 2);
constexpr int TILE_ROWS = 128, GROUP_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int SLAB_ROWS = TILE_ROWS / CONSUMER_WARPS, SLAB_COLUMNS = 64;
constexpr int SLAB_BYTES = SLAB_ROWS * LINE_BYTES, PANEL_BYTES = STEP_DEPTH * LINE_BYTES;
constexpr int X_BYTES = TILE_ROWS * LINE_BYTES, WEIGHT_BYTES = WIDTH * LINE_BYTES;
constexpr int STAGE_BYTES = X_BYTES + WEIGHT_BYTES;
constexpr int BARRIERS_START = STAGES * STAGE_BYTES + CONSUMER_WARPS * SLABS * SLAB_BYTES;
static_assert(BARRIERS_START + (2 * STAGES + CONSUMER_WARPS) * Barrier::BYTES <= SHARED_BYTES);

__device__ inline Barrier barrier(int number) {
  return {shared_start() + BARRIERS_START + number * Barrier::BYTES};
}
__device__ inline Barrier filled(int stage) { return barrier(stage); }
__device__ inline Barrier emptied(int stage) { return barrier(STAGES + stage); }
__device__ inline Barrier fetched(int warp) { return barrier(2 * STAGES + warp); }

__device__ inline Address x_stage(int stage) { return shared_start() + stage * STAGE_BYTES; }
__device__ inline Address weight_stage(int stage) { return x_stage(stage) + X_BYTES; }
__device__ inline Address slabs_of(int warp) { return x_stage(STAGES) + warp * SLABS * SLAB_BYTES; }

// A place in the ring of stages. Its barriers' parity flips with each lap.
struct Ring {
  int stage = 0, parity = 0;

  __device__ int previous() const { return stage ? stage - 1 : STAGES - 1; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

struct Corner {
  int row, column;
};

__device__ inline int rank_in_cluster() { return blockIdx.x % 2; }

// Clusters take pairs of tiles in turn: down a band of rows, then across it. So those that run at
// once cover a square, and share their operands in the level-2 cache.
class Schedule {
 public:
  __device__ explicit Schedule(const Arguments &in) : in_(in), turn_(blockIdx.x / 2) {}

  __device__ bool done() const { return turn_ >= down() * across(); }
  __device__ void advance() { turn_ += gridDim.x / 2; }

  __device__ Corner corner() const {
    const unsigned band = turn_ / (BAND * across()), within = turn_ - band * BAND * across();
    const unsigned height = min(down() - band * BAND, BAND);
    const int row = (band * BAND + within % height) * PAIR_ROWS;
    const int column = within / height * PAIR_COLUMNS;
    if (SHARES_WEIGHT) return {row + rank_in_cluster() * TILE_ROWS, column};
    return {row, column + rank_in_cluster() * WIDTH};
  }

 private:
  static constexpr unsigned PAIR_ROWS = SHARES_WEIGHT ? 2 * TILE_ROWS : TILE_ROWS;
  static constexpr unsigned PAIR_COLUMNS = SHARES_WEIGHT ? WIDTH : 2 * WIDTH;
  static constexpr unsigned BAND = BAND_ROWS / PAIR_ROWS;

  __device__ unsigned down() const { return (in_.rows + PAIR_ROWS - 1) / PAIR_ROWS; }
  __device__ unsigned across() const { return (in_.columns + PAIR_COLUMNS - 1) / PAIR_COLUMNS; }

  const Arguments &in_;
  unsigned turn_;
};

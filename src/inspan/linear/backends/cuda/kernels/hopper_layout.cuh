// The Hopper GEMM's arguments, shared-memory layout and tile scheduler.
//
// A CTA computes output tiles of 128 × TILE_N, in k-tiles of 128 bytes along K. A cluster has two
// CTAs. With MULTICAST_WEIGHT, their tiles are adjacent along M, and each multicasts half of the
// weight's tile to both. Otherwise they are adjacent along N, and each multicasts half of x's.
//
// In a gated GEMM, the first half of a tile's columns are the gate's, and the second half are the
// same columns of the up weight. In a GROUPED one, each tile lies within one weight.
//
// Shared memory holds, in this order:
//
// pipeline stages  [STAGES][128 rows of x, then TILE_N rows of the weight][128 bytes]
// subtile buffers  [consumer warp][slot][output][16 rows][64 columns], for the epilogue
// mbarriers        full[STAGES], empty[STAGES], input[consumer warp][slot]
//
// A transposed weight's stage is [TILE_N / 64 panels][64 along K][64 columns] instead. All matrices
// use the 128-byte swizzle: the 16 bytes at position p of row r are stored at position p ^ (r % 8).
#pragma once
#include "hopper_operations.cuh"
#include "hopper_ptx.cuh"

constexpr int MAX_WEIGHTS = 3;

struct Arguments {
  TensorMap x, weights[MAX_WEIGHTS];
  TensorMap outputs[MAX_WEIGHTS];  // the operation's, then any pre-activations; or one per weight
  TensorMap inputs[2];
  const Half *biases[MAX_WEIGHTS];  // or null
  const float *row_scales, *column_scales[MAX_WEIGHTS];
  Half *unaligned_outputs[2];  // for rows that TMA cannot store
  float *column_sums;          // [row / SUBTILE_M][column]
  int rows, k_tiles, columns[MAX_WEIGHTS];
  // The scheduler sees a group's weights side by side, each padded to whole tiles. A weight that
  // is missing starts past every tile.
  int starts[MAX_WEIGHTS], width;
  int raster_height;  // in clusters
};

constexpr int SWIZZLE_BYTES = 128, TILE_K = SWIZZLE_BYTES / (FP8 ? 1 : 2);
constexpr int TILE_M = 128, WARPGROUP_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int SUBTILE_M = TILE_M / CONSUMER_WARPS, SUBTILE_N = 64;
constexpr int OUTPUT_N = TILE_N / Operation::WEIGHTS, OUTPUT_SUBTILES = OUTPUT_N / SUBTILE_N;
constexpr int FRAGMENTS = SUBTILE_N / 16;  // in a subtile
constexpr int SLOTS = 2;
constexpr int SUBTILE_BYTES = SUBTILE_M * SWIZZLE_BYTES, PANEL_BYTES = TILE_K * SWIZZLE_BYTES;
constexpr int X_BYTES = TILE_M * SWIZZLE_BYTES, WEIGHT_BYTES = TILE_N * SWIZZLE_BYTES;
constexpr int STAGE_BYTES = X_BYTES + WEIGHT_BYTES;
constexpr int BARRIERS_START =
    STAGES * STAGE_BYTES + CONSUMER_WARPS * SLOTS * Operation::OUTPUTS * SUBTILE_BYTES;
static_assert(BARRIERS_START + (2 * STAGES + CONSUMER_WARPS * SLOTS) * MBarrier::BYTES <=
              SHARED_BYTES);
static_assert(OUTPUT_N % SUBTILE_N == 0);

__device__ inline MBarrier mbarrier(int number) {
  return {smem_start() + BARRIERS_START + number * MBarrier::BYTES};
}
__device__ inline MBarrier full_barrier(int stage) { return mbarrier(stage); }
__device__ inline MBarrier empty_barrier(int stage) { return mbarrier(STAGES + stage); }
__device__ inline MBarrier input_barrier(int warp, int slot) {
  return mbarrier(2 * STAGES + warp * SLOTS + slot);
}

__device__ inline SmemAddress x_stage(int stage) { return smem_start() + stage * STAGE_BYTES; }
__device__ inline SmemAddress weight_stage(int stage) { return x_stage(stage) + X_BYTES; }
__device__ inline SmemAddress subtile_buffer(int warp, int slot, int output) {
  return x_stage(STAGES) + ((warp * SLOTS + slot) * Operation::OUTPUTS + output) * SUBTILE_BYTES;
}

// A position in the ring of stages. The mbarriers' phase flips each time it wraps around.
struct PipelineState {
  int stage = 0, phase = 0;

  __device__ int previous() const { return stage ? stage - 1 : STAGES - 1; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Tile {
  int row, column;  // where it starts in the output
  int weight;       // which one of a group
};

__device__ inline int rank_in_cluster() { return blockIdx.x % 2; }

// A static persistent scheduler with grouped rasterisation. Clusters take their pairs of tiles
// round-robin, along M within a group that is `raster_height` high, and then along N. So a wave
// covers roughly a square of the output, and shares its operands in L2.
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const Arguments &in) : in_(in), index_(blockIdx.x / 2) {}

  __device__ bool done() const { return index_ >= tiles_m() * tiles_n(); }
  __device__ void advance() { index_ += gridDim.x / 2; }

  __device__ Tile tile() const {
    const unsigned full_height = in_.raster_height, group = index_ / (full_height * tiles_n());
    const unsigned within = index_ - group * full_height * tiles_n();
    const unsigned height = min(tiles_m() - group * full_height, full_height);
    const int row = (group * full_height + within % height) * CLUSTER_M;
    const int column = within / height * CLUSTER_N;
    if (MULTICAST_WEIGHT) return locate(row + rank_in_cluster() * TILE_M, column);
    return locate(row, column + rank_in_cluster() * OUTPUT_N);
  }

 private:
  static constexpr unsigned CLUSTER_M = MULTICAST_WEIGHT ? 2 * TILE_M : TILE_M;
  static constexpr unsigned CLUSTER_N = MULTICAST_WEIGHT ? OUTPUT_N : 2 * OUTPUT_N;

  __device__ unsigned tiles_m() const { return (in_.rows + CLUSTER_M - 1) / CLUSTER_M; }
  __device__ unsigned tiles_n() const { return (in_.width + CLUSTER_N - 1) / CLUSTER_N; }

  __device__ Tile locate(int row, int column) const {
    if (!GROUPED) return {row, column, 0};
    const int weight = (column >= in_.starts[1]) + (column >= in_.starts[2]);
    return {row, column - in_.starts[weight], weight};
  }

  const Arguments &in_;
  unsigned index_;
};

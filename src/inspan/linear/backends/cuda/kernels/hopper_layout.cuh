// The Hopper GEMM's arguments, shared-memory layout and tile scheduler.
//
// A CTA computes output tiles of 128 × TILE_N, in k-tiles of 128 bytes along K. A cluster has two
// CTAs. With MULTICAST_WEIGHT, their tiles are adjacent along M, and each multicasts half of the
// weight's tile to both. Otherwise they are adjacent along N, and each multicasts half of x's.
//
// Shared memory holds, in this order:
//
// pipeline stages  [STAGES][128 rows of x, then TILE_N rows of the weight][128 bytes]
// subtile buffers  [consumer warp][SUBTILE_BUFFERS][16 rows][64 columns], for the epilogue
// mbarriers        full[STAGES], empty[STAGES], preact[consumer warp]
//
// A transposed weight's stage is [TILE_N / 64 panels][64 along K][64 columns] instead. All matrices
// use the 128-byte swizzle: the 16 bytes at position p of row r are stored at position p ^ (r % 8).
#pragma once
#include "hopper_ptx.cuh"

// The kinds of epilogue.
enum Mode {
  FORWARD,      // y = activate(x weightᵀ + bias)
  SAVE_PREACT,  // the same, and the pre-activation is stored in preact
  BACKWARD      // y = activate_backward(x weightᵀ, preact), and partial sums of the bias gradient
};

struct Arguments {
  TensorMap x, weight, y, preact;
  Half *y_start, *preact_start;  // for unaligned rows, which TMA cannot store
  const Half *bias;              // or null
  const float *row_scales, *column_scales;
  float *bias_partials;  // [row / SUBTILE_M][column]
  int rows, columns, k_tiles;
};

constexpr int SWIZZLE_BYTES = 128, TILE_K = SWIZZLE_BYTES / (FP8 ? 1 : 2);
constexpr int TILE_M = 128, WARPGROUP_WARPS = 4, CONSUMER_WARPS = 8;
constexpr int SUBTILE_M = TILE_M / CONSUMER_WARPS, SUBTILE_N = 64;
constexpr int SUBTILE_BYTES = SUBTILE_M * SWIZZLE_BYTES, PANEL_BYTES = TILE_K * SWIZZLE_BYTES;
constexpr int X_BYTES = TILE_M * SWIZZLE_BYTES, WEIGHT_BYTES = TILE_N * SWIZZLE_BYTES;
constexpr int STAGE_BYTES = X_BYTES + WEIGHT_BYTES;
constexpr int BARRIERS_START =
    STAGES * STAGE_BYTES + CONSUMER_WARPS * SUBTILE_BUFFERS * SUBTILE_BYTES;
static_assert(BARRIERS_START + (2 * STAGES + CONSUMER_WARPS) * MBarrier::BYTES <= SHARED_BYTES);

__device__ inline MBarrier mbarrier(int number) {
  return {smem_start() + BARRIERS_START + number * MBarrier::BYTES};
}
__device__ inline MBarrier full_barrier(int stage) { return mbarrier(stage); }
__device__ inline MBarrier empty_barrier(int stage) { return mbarrier(STAGES + stage); }
__device__ inline MBarrier preact_barrier(int warp) { return mbarrier(2 * STAGES + warp); }

__device__ inline SmemAddress x_stage(int stage) { return smem_start() + stage * STAGE_BYTES; }
__device__ inline SmemAddress weight_stage(int stage) { return x_stage(stage) + X_BYTES; }
__device__ inline SmemAddress subtile_buffers(int warp) {
  return x_stage(STAGES) + warp * SUBTILE_BUFFERS * SUBTILE_BYTES;
}

// A position in the ring of stages. The mbarriers' phase flips each time it wraps around.
struct PipelineState {
  int stage = 0, phase = 0;

  __device__ int previous() const { return stage ? stage - 1 : STAGES - 1; }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct TileOrigin {
  int row, column;
};

__device__ inline int rank_in_cluster() { return blockIdx.x % 2; }

// A static persistent scheduler with grouped rasterisation. Clusters take their pairs of tiles
// round-robin, along M within a group of RASTER_ROWS rows and then along N. So a wave covers
// roughly a square of the output, and shares its operands in L2.
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const Arguments &in) : in_(in), index_(blockIdx.x / 2) {}

  __device__ bool done() const { return index_ >= tiles_m() * tiles_n(); }
  __device__ void advance() { index_ += gridDim.x / 2; }

  __device__ TileOrigin origin() const {
    const unsigned group = index_ / (GROUP_M * tiles_n());
    const unsigned within = index_ - group * GROUP_M * tiles_n();
    const unsigned height = min(tiles_m() - group * GROUP_M, GROUP_M);
    const int row = (group * GROUP_M + within % height) * CLUSTER_M;
    const int column = within / height * CLUSTER_N;
    if (MULTICAST_WEIGHT) return {row + rank_in_cluster() * TILE_M, column};
    return {row, column + rank_in_cluster() * TILE_N};
  }

 private:
  static constexpr unsigned CLUSTER_M = MULTICAST_WEIGHT ? 2 * TILE_M : TILE_M;
  static constexpr unsigned CLUSTER_N = MULTICAST_WEIGHT ? TILE_N : 2 * TILE_N;
  static constexpr unsigned GROUP_M = RASTER_ROWS / CLUSTER_M;

  __device__ unsigned tiles_m() const { return (in_.rows + CLUSTER_M - 1) / CLUSTER_M; }
  __device__ unsigned tiles_n() const { return (in_.columns + CLUSTER_N - 1) / CLUSTER_N; }

  const Arguments &in_;
  unsigned index_;
};

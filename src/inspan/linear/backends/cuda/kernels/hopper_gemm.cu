// A persistent, warp-specialised GEMM for Hopper, whose epilogue overlaps the next tile's mainloop.
//
// One thread of the producer warpgroup fills the pipeline's stages by TMA. Each of the two consumer
// warpgroups runs WGMMA on 64 rows of the tile. hopper_layout.cuh describes the data layout, and
// hopper_epilogue.cuh the epilogue.
//
// `k_tiles` is at least EPILOGUE_SLICES, and one more in the backward mode. K-tiles past the end of
// K multiply zeros.
//
// Limits:
// - With a long K, the tensor cores are about 90% busy, as in cuBLAS's GEMMs with no epilogue, and
//   the card runs into its power limit.
// - With K = 256 they are half idle, because the epilogue takes longer than the mainloop that hides
//   it. In fp8 that holds up to K = 768.
// - TMA needs aligned rows, so unaligned operands cost a padded copy (pad.cu).
#include "dependent_launch.cuh"
#include "hopper_epilogue.cuh"

constexpr int THREADS = (WARPGROUP_WARPS + CONSUMER_WARPS) * WARP;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
constexpr int WGMMA_K_BYTES = 32;
// The tensor cores accumulate fp8 products with only about 14 bits, and truncate. So a long K is
// cut into chunks of FP8_CHUNK_K_TILES, whose sums are promoted: added up on the CUDA cores.
static_assert(!FP8 || EPILOGUE_SLICES <= FP8_CHUNK_K_TILES);

// Loads `rows` rows from `row` on. With MULTICAST, each CTA of the cluster loads half for both.
template <bool MULTICAST>
__device__ inline void load_rows(SmemAddress target, const TensorMap &map, int column, int row,
                                 int rows, MBarrier barrier) {
  const int skipped = rank_in_cluster() * rows / 2;
  if (MULTICAST)
    tma_load_multicast(target + skipped * SWIZZLE_BYTES, map, column, row + skipped, barrier);
  else
    tma_load(target, map, column, row, barrier);
}

__device__ inline void load_k_tile(const Arguments &in, TileOrigin tile, int k, int stage) {
  const MBarrier barrier = full_barrier(stage);
  barrier.arrive_expect_tx(STAGE_BYTES);
  load_rows<!MULTICAST_WEIGHT>(x_stage(stage), in.x, k, tile.row, TILE_M, barrier);
  if (TRANSPOSED_WEIGHT) {
#pragma unroll
    for (int panel = 0; panel < TILE_N / SUBTILE_N; panel++)
      load_rows<MULTICAST_WEIGHT>(weight_stage(stage) + panel * PANEL_BYTES, in.weight,
                                  tile.column + panel * SUBTILE_N, k, TILE_K, barrier);
  } else {
    load_rows<MULTICAST_WEIGHT>(weight_stage(stage), in.weight, k, tile.column, TILE_N, barrier);
  }
}

__device__ inline void producer(const Arguments &in) {
  PipelineState state;
  prefetch_tensor_map(in.x), prefetch_tensor_map(in.weight);
  if (ALIGNED_OUTPUT) prefetch_tensor_map(in.y);
  grid_dependency_sync();
  for (TileScheduler scheduler(in); !scheduler.done(); scheduler.advance()) {
    const TileOrigin tile = scheduler.origin();
    for (int k_tile = 0; k_tile < in.k_tiles; k_tile++, state.advance()) {
      empty_barrier(state.stage).wait(state.phase ^ 1);
      load_k_tile(in, tile, k_tile * TILE_K, state.stage);
    }
  }
  // This CTA must not exit while its peer can still arrive on its mbarriers. The last arrivals are
  // those on each stage's empty barrier.
  for (int stage = 0; stage < STAGES; stage++, state.advance())
    empty_barrier(state.stage).wait(state.phase ^ 1);
}

// A consumer warp's mainloop. `step` issues one k-tile's WGMMAs and waits only for the previous
// k-tile's, so the tensor cores stay busy while the warp runs a slice of the epilogue.
class Mainloop {
 public:
  __device__ explicit Mainloop(int warp)
      : x_(make_descriptor(x_stage(0) + warp / WARPGROUP_WARPS * X_BYTES / 2)),
        weight_(make_descriptor(weight_stage(0), TRANSPOSED_WEIGHT ? PANEL_BYTES : 16)) {}

  __device__ void step(bool first) {
    constexpr int WEIGHT_ADVANCE = TRANSPOSED_WEIGHT ? 16 * SWIZZLE_BYTES : WGMMA_K_BYTES;
    const int offset = state_.stage * STAGE_BYTES;
    const MatrixDescriptor x = x_.after(offset), weight = weight_.after(offset);
    full_barrier(state_.stage).wait(state_.phase);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < SWIZZLE_BYTES / WGMMA_K_BYTES; k++)
      wgmma(acc_, x.after(k * WGMMA_K_BYTES), weight.after(k * WEIGHT_ADVANCE), k > 0 || !first);
    wgmma_commit();
    if (!first) {
      wgmma_wait_previous();
      release_previous_stage();
    }
    state_.advance();
  }

  // Runs the k-tiles from `done` to the end of their chunk. Only fp8 has more than one chunk.
  __device__ const Accumulators &finish_chunk(int &done, int k_tiles) {
    const int chunks = (done + FP8_CHUNK_K_TILES - 1) / FP8_CHUNK_K_TILES;
    const int end = FP8 ? min(k_tiles, chunks * FP8_CHUNK_K_TILES) : k_tiles;
#pragma unroll 1
    for (; done < end; done++) step(false);
    wgmma_wait_all(acc_);
    release_previous_stage();
    return acc_;
  }

 private:
  // Both CTAs' producers multicast into the stage, so this arrives on both empty barriers.
  __device__ void release_previous_stage() const {
    if (lane() < 2) empty_barrier(state_.previous()).arrive_in_cta(lane());
  }

  const MatrixDescriptor x_, weight_;  // of the first stage
  PipelineState state_;
  Accumulators acc_;
};

__device__ inline void consumer(const Arguments &in, int warp) {
  Mainloop mainloop(warp);
  Epilogue epilogue(in, warp);
  grid_dependency_sync();
  for (TileScheduler scheduler(in); !scheduler.done(); scheduler.advance()) {
    mainloop.step(true);
    const TileOrigin tile = scheduler.origin();
    epilogue.prefetch_bias_and_scales(tile);
#pragma unroll
    for (int slice = 0; slice < EPILOGUE_SLICES; slice++) {
      if (slice > 0) mainloop.step(false);
      epilogue.run_slice(slice);
    }
    epilogue.begin(tile);
    int k_tile = EPILOGUE_SLICES;
    if (MODE == BACKWARD) {  // after one more k-tile, the last TMA store has read its buffer
      mainloop.step(false), k_tile++;
      epilogue.load_preact();
    }
    const Accumulators &acc = mainloop.finish_chunk(k_tile, in.k_tiles);
    if (SEVERAL_CHUNKS) {
      epilogue.promote<true>(acc);
#pragma unroll 1
      while (true) {
        mainloop.step(true), k_tile++;
        mainloop.finish_chunk(k_tile, in.k_tiles);
        if (k_tile >= in.k_tiles) break;
        epilogue.promote<false>(acc);
      }
    }
    epilogue.stash(acc);
  }
#pragma unroll
  for (int slice = 0; slice < EPILOGUE_SLICES; slice++) epilogue.run_slice(slice);
  if (lane() == 0) tma_store_wait<0>();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    hopper_gemm(const __grid_constant__ Arguments in) {
  // The shuffle tells the compiler that `warp` is warp-uniform, so it can use uniform registers.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (threadIdx.x < STAGES) {
    full_barrier(threadIdx.x).init(1);
    empty_barrier(threadIdx.x).init(2 * CONSUMER_WARPS);
  }
  if (MODE == BACKWARD && threadIdx.x < CONSUMER_WARPS) preact_barrier(threadIdx.x).init(1);
  cluster_sync();

  if (warp < WARPGROUP_WARPS) {
    warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) producer(in);
  } else {
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    consumer(in, warp - WARPGROUP_WARPS);
  }
}

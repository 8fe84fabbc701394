// A persistent, warp-specialised GEMM for Hopper, whose epilogue overlaps the next tile's mainloop.
//
// One thread of the producer warpgroup fills the pipeline's stages by TMA. Each of the two consumer
// warpgroups runs WGMMA on 64 rows of the tile. hopper_layout.cuh describes the data layout,
// hopper_operations.cuh what the epilogue computes, and hopper_epilogue.cuh how. `k_tiles` is at
// least EPILOGUE_SLICES.
//
// Limits:
// - With a long K, the tensor cores are about 90% busy, as in cuBLAS's GEMMs with no epilogue, and
//   the card runs into its power limit. In fp8 it is then within 2% of cuBLAS's GEMM that never
//   promotes its sums.
// - With K = 256 they are half idle, because the epilogue takes longer than the mainloop that hides
//   it. In fp8 that holds up to K = 768.
// - Tiles are never split along K, so a last wave that is partly filled takes a whole one's time.
// - TMA needs aligned rows, so unaligned operands cost a padded copy (pad.cu).
#include "dependent_launch.cuh"
#include "hopper_epilogue.cuh"

constexpr int THREADS = (WARPGROUP_WARPS + CONSUMER_WARPS) * WARP;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
// The tensor cores accumulate fp8 products with only about 14 bits, and truncate. So a long K is
// cut into chunks of FP8_CHUNK_K_TILES, whose sums are promoted: added up on the CUDA cores. The
// second warpgroup's chunks end FP8_STAGGER_K_TILES earlier, so that one warpgroup keeps the tensor
// cores busy while the other promotes.
static_assert(!SEVERAL_CHUNKS || EPILOGUE_SLICES <= FP8_CHUNK_K_TILES - FP8_STAGGER_K_TILES);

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

__device__ inline void load_k_tile(const Arguments &in, Tile tile, int k, int stage) {
  const MBarrier barrier = full_barrier(stage);
  barrier.arrive_expect_tx(STAGE_BYTES);
  load_rows<!MULTICAST_WEIGHT>(x_stage(stage), in.x, k, tile.row, TILE_M, barrier);
#pragma unroll
  for (int w = 0; w < Operation::WEIGHTS; w++) {
    const TensorMap &weight = in.weights[tile.weight + w];
    const SmemAddress target = weight_stage(stage) + w * OUTPUT_N * SWIZZLE_BYTES;
    if (TRANSPOSED_WEIGHT) {
#pragma unroll
      for (int panel = 0; panel < OUTPUT_SUBTILES; panel++)
        load_rows<MULTICAST_WEIGHT>(target + panel * PANEL_BYTES, weight,
                                    tile.column + panel * SUBTILE_N, k, TILE_K, barrier);
    } else {
      load_rows<MULTICAST_WEIGHT>(target, weight, k, tile.column, OUTPUT_N, barrier);
    }
  }
}

__device__ inline void producer(const Arguments &in) {
  PipelineState state;
  prefetch_tensor_map(in.x);
#pragma unroll
  for (int w = 0; w < Operation::WEIGHTS; w++) prefetch_tensor_map(in.weights[w]);
  if (ALIGNED_OUTPUT) prefetch_tensor_map(in.outputs[0]);
  grid_dependency_sync();
  for (TileScheduler scheduler(in); !scheduler.done(); scheduler.advance()) {
    const Tile tile = scheduler.tile();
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
  __device__ explicit Mainloop(int warpgroup)
      : x_(make_descriptor(x_stage(0) + warpgroup * X_BYTES / 2)),
        weight_(make_descriptor(weight_stage(0), TRANSPOSED_WEIGHT ? PANEL_BYTES : 16)),
        stagger_(warpgroup * FP8_STAGGER_K_TILES) {}

  __device__ void step(bool first) {
    const int offset = state_.stage * STAGE_BYTES;
    const MatrixDescriptor x = x_.after(offset), weight = weight_.after(offset);
    full_barrier(state_.stage).wait(state_.phase);
    wgmma_k_tile(acc_, x, weight, !first);
    if (!first) {
      wgmma_wait_previous();
      release_previous_stage();
    }
    state_.advance();
  }

  // Runs the k-tiles from `done` to the end of their chunk. Only fp8 has more than one chunk.
  __device__ const Accumulators &finish_chunk(int &done, int k_tiles) {
    const int chunks = (done + stagger_ + FP8_CHUNK_K_TILES - 1) / FP8_CHUNK_K_TILES;
    const int end = SEVERAL_CHUNKS ? min(k_tiles, chunks * FP8_CHUNK_K_TILES - stagger_) : k_tiles;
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
  const int stagger_;
  PipelineState state_;
  Accumulators acc_;
};

// Runs the epilogue's slices from SLICE on, and calls `between` between them.
template <int SLICE = 0, typename Function>
__device__ inline void run_slices(Epilogue &epilogue, Function between) {
  epilogue.run_slice<SLICE>();
  if constexpr (SLICE + 1 < EPILOGUE_SLICES) between(), run_slices<SLICE + 1>(epilogue, between);
}

__device__ inline void consumer(const Arguments &in, int warp) {
  Mainloop mainloop(warp / WARPGROUP_WARPS);
  Stash stash(in);
  Epilogue epilogue(in, stash, warp);
  grid_dependency_sync();
  for (TileScheduler scheduler(in); !scheduler.done(); scheduler.advance()) {
    mainloop.step(true);
    Tile tile = scheduler.tile();
    tile.row += warp * SUBTILE_M;
    stash.prefetch_bias_and_scales(tile);
    run_slices(epilogue, [&] { mainloop.step(false); });
    epilogue.begin(tile);
    stash.spread_bias();
    int k_tile = EPILOGUE_SLICES;
    const Accumulators &acc = mainloop.finish_chunk(k_tile, in.k_tiles);
    if (SEVERAL_CHUNKS) {
      stash.promote<true>(acc);
#pragma unroll 1
      while (true) {
        mainloop.step(true), k_tile++;
        mainloop.finish_chunk(k_tile, in.k_tiles);
        if (k_tile >= in.k_tiles) break;
        stash.promote<false>(acc);
      }
    }
    stash.fill(acc, tile);
  }
  run_slices(epilogue, [] {});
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
  if (Operation::INPUTS && threadIdx.x < CONSUMER_WARPS * SLOTS)
    input_barrier(threadIdx.x / SLOTS, threadIdx.x % SLOTS).init(1);
  cluster_sync();

  if (warp < WARPGROUP_WARPS) {
    warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) producer(in);
  } else {
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    consumer(in, warp - WARPGROUP_WARPS);
  }
}

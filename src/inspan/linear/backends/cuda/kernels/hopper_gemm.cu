// A persistent matrix product for Hopper, with its epilogue hidden under the next tile's steps.
//
// One thread of the first warpgroup fills the stages. The other two warpgroups multiply 64 rows of
// the tile each. hopper_layout.cuh has the data layout. `steps` is at least DRAIN_STEPS, and one more
// going backward; steps past the inner dimension multiply zeros.
#include "hopper_epilogue.cuh"
#include "dependent_launch.cuh"

constexpr int THREADS = (GROUP_WARPS + CONSUMER_WARPS) * WARP;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
constexpr int MULTIPLY_BYTES = 32;
// The tensor cores add fp8 products with only about 14 bits, and truncate. So a long sum is cut into
// runs of FP8_RUN_STEPS, which are added up outside them.
static_assert(!FP8 || DRAIN_STEPS <= FP8_RUN_STEPS);

// Loads `lines` lines from `line` on, or this block's half of them if the cluster shares them.
template <bool SHARED>
__device__ inline void load_lines(Address target, const TensorMap &map, int column, int line, int lines,
                                  Barrier landed) {
  const int skipped = rank_in_cluster() * lines / 2;
  if (SHARED)
    broadcast_box(target + skipped * LINE_BYTES, map, column, line + skipped, landed);
  else
    load_box(target, map, column, line, landed);
}

__device__ inline void load_step(const Arguments &in, Corner tile, int depth, int stage) {
  const Barrier landed = filled(stage);
  landed.arrive_expecting(STAGE_BYTES);
  load_lines<!SHARES_WEIGHT>(x_stage(stage), in.x, depth, tile.row, TILE_ROWS, landed);
  if (TRANSPOSED_WEIGHT) {
#pragma unroll
    for (int panel = 0; panel < WIDTH / SLAB_COLUMNS; panel++)
      load_lines<SHARES_WEIGHT>(weight_stage(stage) + panel * PANEL_BYTES, in.weight,
                                tile.column + panel * SLAB_COLUMNS, depth, STEP_DEPTH, landed);
  } else {
    load_lines<SHARES_WEIGHT>(weight_stage(stage), in.weight, depth, tile.column, WIDTH, landed);
  }
}

__device__ inline void produce(const Arguments &in) {
  Ring ring;
  prefetch_map(in.x), prefetch_map(in.weight);
  if (ALIGNED_OUTPUT) prefetch_map(in.y);
  await_previous_kernel();
  for (Schedule schedule(in); !schedule.done(); schedule.advance()) {
    const Corner tile = schedule.corner();
    for (int step = 0; step < in.steps; step++, ring.advance()) {
      emptied(ring.stage).wait(ring.parity ^ 1);
      load_step(in, tile, step * STEP_DEPTH, ring.stage);
    }
  }
  // This block may not leave while the other can still signal its barriers. The last signals are
  // those that empty each stage.
  for (int stage = 0; stage < STAGES; stage++, ring.advance())
    emptied(ring.stage).wait(ring.parity ^ 1);
}

// A warp's part in the multiplying. One step is always in flight while it does other work.
class Multiplier {
 public:
  __device__ explicit Multiplier(int warp)
      : x_(describe(x_stage(0) + warp / GROUP_WARPS * X_BYTES / 2)),
        weight_(describe(weight_stage(0), TRANSPOSED_WEIGHT ? PANEL_BYTES : 16)) {}

  __device__ void step(bool first) {
    constexpr int WEIGHT_ADVANCE = TRANSPOSED_WEIGHT ? 16 * LINE_BYTES : MULTIPLY_BYTES;
    const int offset = ring_.stage * STAGE_BYTES;
    const Operand x = x_.after(offset), weight = weight_.after(offset);
    filled(ring_.stage).wait(ring_.parity);
    begin_multiplies();
#pragma unroll
    for (int k = 0; k < LINE_BYTES / MULTIPLY_BYTES; k++)
      multiply(sums_, x.after(k * MULTIPLY_BYTES), weight.after(k * WEIGHT_ADVANCE), k > 0 || !first);
    commit_multiplies();
    if (!first) {
      await_all_but_last_commit();
      release_previous_stage();
    }
    ring_.advance();
  }

  // Takes the steps from `done` to the end of their run. Only fp8 has more than one run.
  __device__ const Accumulators &finish_run(int &done, int steps) {
    const int runs = (done + FP8_RUN_STEPS - 1) / FP8_RUN_STEPS;
    const int end = FP8 ? min(steps, runs * FP8_RUN_STEPS) : steps;
#pragma unroll 1
    for (; done < end; done++) step(false);
    await_sums(sums_);
    release_previous_stage();
    return sums_;
  }

 private:
  // Both blocks' producers write to the stage, so both are told.
  __device__ void release_previous_stage() const {
    if (lane() < 2) emptied(ring_.previous()).arrive_in_block(lane());
  }

  const Operand x_, weight_;  // in the first stage
  Ring ring_;
  Accumulators sums_;
};

__device__ inline void consume(const Arguments &in, int warp) {
  Multiplier multiplier(warp);
  Epilogue epilogue(in, warp);
  await_previous_kernel();
  for (Schedule schedule(in); !schedule.done(); schedule.advance()) {
    multiplier.step(true);
    const Corner tile = schedule.corner();
    epilogue.fetch_terms(tile);
#pragma unroll
    for (int step = 0; step < DRAIN_STEPS; step++) {
      if (step > 0) multiplier.step(false);
      epilogue.drain(step);
    }
    epilogue.begin(tile);
    int step = DRAIN_STEPS;
    if (MODE == BACKWARD) {  // a step later, the last slab's store has read it
      multiplier.step(false), step++;
      epilogue.fetch_z();
    }
    const Accumulators &sums = multiplier.finish_run(step, in.steps);
    if (SEVERAL_RUNS) {
      epilogue.carry<true>(sums);
#pragma unroll 1
      while (true) {
        multiplier.step(true), step++;
        multiplier.finish_run(step, in.steps);
        if (step >= in.steps) break;
        epilogue.carry<false>(sums);
      }
    }
    epilogue.park(sums);
  }
#pragma unroll
  for (int part = 0; part < DRAIN_STEPS; part++) epilogue.drain(part);
  if (lane() == 0) await_stores<0>();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    product(const __grid_constant__ Arguments in) {
  // The shuffle tells the compiler that all lanes agree, so it can use the uniform registers.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (threadIdx.x < STAGES) {
    filled(threadIdx.x).create(1);
    emptied(threadIdx.x).create(2 * CONSUMER_WARPS);
  }
  if (MODE == BACKWARD && threadIdx.x < CONSUMER_WARPS) fetched(threadIdx.x).create(1);
  sync_cluster();

  if (warp < GROUP_WARPS) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) produce(in);
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume(in, warp - GROUP_WARPS);
  }
}

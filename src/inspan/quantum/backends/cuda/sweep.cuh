// One pass of a sweep: load a tile, run the pass's stages on it in shared memory, and store it.
//
// Blocks of a multiprocessor are at different points, so one's loads hide behind another's stages.
// A pass of one or two stages is bound by DRAM, and a longer one by shared memory and arithmetic.
#pragma once
#include "axes.cuh"
#include "phases.cuh"

// Each stage's origin in the current tile, or SKIP if it has no pair there.
static __shared__ int origins[MAX_STAGES];

// A pass that `follows` another of its sweep finds the parameters written, and so need not wait.
template <bool BACKWARD>
__device__ inline void fill_table(const Pass &pass, const Stage *stages, const Term *terms,
                                  const Real *parameters, bool follows) {
  if (!follows) await_predecessor();
  for (int s = thread(); s < pass.end - pass.first; s += blockDim.x) {
    const Stage stage = table_at<Stage>(0)[s] = stages[pass.first + s];
    if (stage.kind == AXES) factor_blocks<BACKWARD>(stage, parameters);
    if (stage.kind == PAIR)
      *table_at<Matrix>(stage.numbers_at) = load_matrix<BACKWARD>(parameters + stage.parameters[0]);
  }
  copy_terms<BACKWARD>(pass, terms, parameters);
  if (follows) await_predecessor();
}

// A thread reads just the stages that it put in the table, so this needs no barrier before it.
__device__ inline void find_origins(const Pass &pass, const Mask *shifts, Index base) {
  for (int s = thread(); s < pass.end - pass.first; s += blockDim.x) {
    const Stage &stage = table_at<Stage>(0)[s];
    const int end = stage.first + (stage.kind == PHASE ? 0 : stage.last + 1);
    int origin = 0;
    bool skips = false;
#pragma unroll 4
    for (int m = stage.first; m < end; m++) {
      const Mask shift = shifts[m];
      if (reads_one(shift.mask, base)) origin ^= shift.local, skips |= shift.local == SKIP;
    }
    origins[s] = skips ? SKIP : origin;
  }
}

template <bool BACKWARD>
__device__ inline void run_stages(const TileWalk &walk, const StageContext &context) {
  const int count = context.pass.end - context.pass.first;
  await_copies();
  __syncthreads();
  for (int step = 0; step < count; step++) {
    const int s = BACKWARD ? count - 1 - step : step;
    const int origin = origins[s];
    const Stage &stage = table_at<Stage>(0)[s];
    if (stage.kind == AXES)
      axes_stage<BACKWARD>(stage, origin, context);
    else if (stage.kind == PHASE)
      phase_stage<BACKWARD>(stage, walk.places(), context);
    else if (origin != SKIP)
      pair_stage<BACKWARD>(stage, origin, context);
    __syncthreads();
  }
}

// One pass of a sweep: load a tile, run the pass's stages on it in shared memory, and store it.
//
// state       [batch][amplitude]
// adjoints    [row][batch][amplitude]
// parameters  [batch or 1][parameter], with a stride of 0 if batch elements share them
// sums        [batch][chunk][warp][row][overlap of this pass]
// Block b works for batch element b / chunks. Dynamic shared memory holds the tile of ψ, then that
// of λ.
#include "stages.cuh"

// Each stage's origin in the tile at `base`, or SKIP if it has no pair there.
__device__ inline void find_origins(const Pass &pass, const Stage *stages, const Mask *masks,
                                    Index base, int *origins) {
  for (int s = thread(); s < pass.end - pass.first; s += blockDim.x) {
    const Stage &stage = stages[pass.first + s];
    int origin = 0;
    for (int m = stage.first; stage.kind != PHASE && m < stage.end && origin != SKIP; m++) {
      const Mask shift = masks[m];
      if (reads_one(shift.mask, base)) origin = shift.local == SKIP ? SKIP : origin ^ shift.local;
    }
    origins[s] = origin;
  }
}

template <bool BACKWARD>
__device__ inline void run_stages(const Pass &pass, const Stage *stages, const int *origins,
                                  const TileWalk &walk, const StageContext &context) {
  const int count = pass.end - pass.first;
  await_copies();
  __syncthreads();
  for (int step = 0; step < count; step++) {
    const int s = BACKWARD ? count - 1 - step : step;
    const int origin = origins[s];
    const Stage stage = stages[pass.first + s];
    if (stage.kind == AXES)
      axes_stage<BACKWARD>(stage, origin, context);
    else if (stage.kind == PHASE)
      phase_stage<BACKWARD>(stage, walk.places(), context);
    else if (origin != SKIP)
      pair_stage<BACKWARD>(stage, origin, context);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, ONE_TILE_BLOCKS)
    apply_pass(const __grid_constant__ Pass pass, const Stage *__restrict__ stages,
               const Mask *__restrict__ masks, const Real *__restrict__ parameters,
               Index parameter_stride, Complex *state, Index amplitudes, Index chunks) {
  __shared__ int origins[MAX_STAGES];
  const Index element = blockIdx.x / int(chunks);
  state += element * amplitudes;
  const StageContext context{Tile(0), Tile(1), masks, parameters + element * parameter_stride,
                             nullptr};

  for (TileWalk walk(pass, amplitudes, chunks); !walk.done(); walk.advance()) {
    walk.load(context.psi, state);
    find_origins(pass, stages, masks, walk.base(), origins);
    run_stages<false>(pass, stages, origins, walk, context);
    walk.store(state, context.psi);
  }
}

// Every row undoes ψ afresh. That read hits the level-2 cache, and needs no spare copy of ψ.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, TWO_TILE_BLOCKS)
    undo_pass(const __grid_constant__ Pass pass, const Stage *__restrict__ stages,
              const Mask *__restrict__ masks, const Real *__restrict__ parameters,
              Index parameter_stride, Complex *state, Index amplitudes, Index chunks,
              Complex *adjoints, Index rows, double *sums) {
  __shared__ int origins[MAX_STAGES];
  const Index element = blockIdx.x / int(chunks);
  const Index row_stride = gridDim.x / int(chunks) * amplitudes;
  state += element * amplitudes;
  adjoints += element * amplitudes;
  sums += (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP * rows * pass.overlaps;
  for (int i = lane(); i < rows * pass.overlaps; i += WARP) sums[i] = 0;
  StageContext context{Tile(0), Tile(1), masks, parameters + element * parameter_stride, nullptr};

  for (TileWalk walk(pass, amplitudes, chunks); !walk.done(); walk.advance()) {
    for (int row = 0; row < rows; row++) {
      Complex *adjoint = adjoints + row * row_stride;
      context.sums = sums + row * pass.overlaps;
      walk.load(context.psi, state);
      walk.load(context.lambda, adjoint);
      if (row == 0) find_origins(pass, stages, masks, walk.base(), origins);
      run_stages<true>(pass, stages, origins, walk, context);
      walk.store(adjoint, context.lambda);
    }
    walk.store(state, context.psi);
  }
}

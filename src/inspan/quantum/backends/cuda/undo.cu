// One pass of a sweep, undone on ψ and the adjoints. Dynamic shared memory holds the tile of ψ, and
// then that of λ. The other arguments are as in apply.cu.
//
// adjoints  [row][batch][amplitude]
// sums      [batch][chunk][warp][row][overlap of this pass]
#include "sweep.cuh"

// Every row undoes ψ afresh. That read hits the level-2 cache, and needs no spare copy of ψ.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    undo_pass(const __grid_constant__ Pass pass, const __grid_constant__ Grid grid,
              const Stage *stages, const Mask *shifts, const Term *terms,
              const Real *parameters, Index parameter_stride, Complex *state, Index follows,
              Complex *adjoints, Index row_stride, Index row_count, double *sums) {
  const int rows = row_count;
  TileWalk walk(pass, grid);
  fill_table<true>(pass, stages, terms, parameters + walk.element() * parameter_stride, follows);
  for (int row = 0; row < rows; row++)
    for (int i = lane(); i < pass.overlaps; i += WARP)
      *StageContext{pass, sums, rows, row}.sum(i) = 0;
  do {
    for (int row = 0; row < rows; row++) {
      const StageContext context{pass, sums, rows, row};
      const Places before = walk.places();
      before.load(context.psi, state);
      before.load(context.lambda, adjoints + row * row_stride);
      if (row == 0) {
        find_origins(pass, shifts, walk.base());
        sign_terms(pass, terms, walk.base());
      }
      run_stages<true>(walk, context);
      const Places after = walk.places();
      after.store(adjoints + row * row_stride, context.lambda);
      if (row == rows - 1) after.store(state, context.psi);
    }
  } while (walk.advance());
}

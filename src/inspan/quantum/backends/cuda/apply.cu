// One pass of a sweep, forward. Dynamic shared memory holds the tile of ψ.
//
// state       [batch][amplitude]
// parameters  [batch or 1][parameter], with a stride of 0 if batch elements share them
#include "sweep.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    apply_pass(const __grid_constant__ Pass pass, const __grid_constant__ Grid grid,
               const Stage *stages, const Mask *shifts, const Term *terms,
               const Real *parameters, Index parameter_stride, Complex *state, Index follows) {
  const StageContext context{pass};
  TileWalk walk(pass, grid);
  fill_table<false>(pass, stages, terms, parameters + walk.element() * parameter_stride, follows);
  do {
    walk.places().load(context.psi, state);
    find_origins(pass, shifts, walk.base());
    sign_terms(pass, terms, walk.base());
    run_stages<false>(walk, context);
    walk.places().store(state, context.psi);
  } while (walk.advance());
}

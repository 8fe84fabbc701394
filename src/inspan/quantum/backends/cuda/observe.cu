// One pass of a sum of Pauli words H: the groups whose flips lie within the pass's tiles.
//
// state, adjoint  [batch][amplitude]; the adjoint gets H ψ, and may be null
// coefficients    [batch or 1][term], with a stride of 0 if batch elements share them
// values          [batch][chunk][warp], which get <ψ|H|ψ>
// The first pass overwrites the values, and the adjoint too unless `adds`. Later ones add to both.
// Dynamic shared memory holds the tile of ψ, then that of the adjoint so far.
#include "tile.cuh"

__device__ inline void add_group(const Group &group, const Real (&weights)[PER_THREAD],
                                 const Places &own, Tile psi, Complex (&image)[PER_THREAD]) {
  const Slot flip = Slot::at(swizzle(group.flip));
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    Complex x = psi[own.slot(k) ^ flip];
    if (group.imaginary) x = {-x.im, x.re};
    image[k] = {fma(weights[k], x.re, image[k].re), fma(weights[k], x.im, image[k].im)};
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, TWO_TILE_BLOCKS)
    observe_pass(const __grid_constant__ Pass pass, const Group *__restrict__ groups,
                 const Mask *__restrict__ masks, const Real *__restrict__ coefficients,
                 Index coefficient_stride, const Complex *state, Index amplitudes, Index chunks,
                 Complex *adjoint, Index adds, double *values) {
  const Tile psi(0), earlier(1);
  const Index element = blockIdx.x / int(chunks);
  const bool first_pass = pass.first == 0, overwrites = first_pass && !adds;
  state += element * amplitudes;
  if (adjoint) adjoint += element * amplitudes;
  coefficients += element * coefficient_stride;

  double value = 0;
  for (TileWalk walk(pass, amplitudes, chunks); !walk.done(); walk.advance()) {
    walk.load(psi, state);
    if (adjoint && !overwrites) walk.load(earlier, adjoint);
    await_copies();
    __syncthreads();

    const Places own = walk.places();
    Complex image[PER_THREAD] = {};
    for (int g = pass.first; g < pass.end; g++) {
      const Group group = groups[g];
      Real weights[PER_THREAD];
      signed_sums(own, masks + group.first, coefficients + group.first, group.end - group.first,
                  weights);
      add_group(group, weights, own, psi, image);
    }

    Real overlap = 0;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      overlap = add_real_overlap(overlap, psi[own.slot(k)], image[k]);
      if (adjoint) adjoint[own.index(k)] = overwrites ? image[k] : earlier[own.slot(k)] + image[k];
    }
    value += overlap;
    __syncthreads();
  }

  value = sum_over_lanes(value);
  double *total = values + (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
  if (lane() == 0) *total = first_pass ? value : *total + value;
}

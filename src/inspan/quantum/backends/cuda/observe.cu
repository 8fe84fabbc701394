// One pass of a sum of Pauli words H: the groups whose flips lie within the pass's tiles.
//
// state, adjoint  [batch][amplitude]; the adjoint gets H ψ, and may be null
// coefficients    [batch or 1][term], with a stride of 0 if batch elements share them
// values          [batch][chunk][warp], which get <ψ|H|ψ>
// The first pass overwrites the values, and the adjoint too unless `adds`. Later ones add to both.
// Dynamic shared memory holds the tile of ψ.
#include "tile.cuh"

struct alignas(16) Group {
  int flip, imaginary;
  int first, end;
};

// The sum of ±coefficient over a group's terms, for each of this thread's amplitudes.
__device__ inline void signed_sums(const Places &own, const Group &group, const Mask *terms,
                                   const Real *coefficients, Real (&sums)[PER_THREAD]) {
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) sums[k] = 0;
#pragma unroll 2
  for (int t = group.first; t < group.end; t++) {
    const Mask term = terms[t];
    const Real value = negated_if(reads_one(term.mask, own.first_index), coefficients[t]);
    const int pattern = int(term.local) >> own.pass.thread_bits;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      const Real part = sign_of(pattern, low) * value;
#pragma unroll
      for (int high = 0; high < PER_THREAD; high += 4)
        sums[high + low] = fma(sign_of(pattern, high), part, sums[high + low]);
    }
  }
}

template <bool IMAGINARY>
__device__ inline void add_group(const Group &group, const Real (&weights)[PER_THREAD],
                                 const Places &own, Tile psi, Complex (&image)[PER_THREAD]) {
  const Slot flip = Slot::at(swizzle(group.flip));
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    Complex x = psi[own.slot(k) ^ flip];
    if (IMAGINARY) x = {-x.im, x.re};
    image[k] = {fma(weights[k], x.re, image[k].re), fma(weights[k], x.im, image[k].im)};
  }
}

__device__ inline Real real_overlap(const Places &own, Tile psi,
                                    const Complex (&image)[PER_THREAD]) {
  Real overlap = 0;
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++)
    overlap = add_real_overlap(overlap, psi[own.slot(k)], image[k]);
  return overlap;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    observe_pass(const __grid_constant__ Pass pass, const __grid_constant__ Grid grid,
                 const Group *groups, const Mask *terms, const Real *coefficients,
                 Index coefficient_stride, const Complex *state, Index follows, Complex *adjoint,
                 Index adds, double *values) {
  const Tile psi(0);
  const bool continues = adjoint && (follows || adds);
  TileWalk walk(pass, grid);
  coefficients += walk.element() * coefficient_stride;
  await_predecessor();

  double value = 0;
  do {
    const Places own = walk.places();
    own.load(psi, state);
    // The adjoint so far needs no room of its own if the image starts from it.
    Complex image[PER_THREAD] = {};
    if (continues)
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) image[k] = own.in(adjoint, k);
    await_copies();
    __syncthreads();
    if (continues) value -= real_overlap(own, psi, image);

    for (int g = pass.first; g < pass.end; g++) {
      const Group group = groups[g];
      Real weights[PER_THREAD];
      signed_sums(own, group, terms, coefficients, weights);
      if (group.imaginary)
        add_group<true>(group, weights, own, psi, image);
      else
        add_group<false>(group, weights, own, psi, image);
    }

    value += real_overlap(own, psi, image);
    if (adjoint) {
      const Places places = walk.places();  // Keeping `own` instead would keep its addresses.
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) places.in(adjoint, k) = image[k];
    }
    __syncthreads();
  } while (walk.advance());

  value = sum_over_lanes(value);
  double *total = values + (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
  if (lane() == 0) *total = follows ? *total + value : value;
}

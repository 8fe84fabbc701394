// Results other than one sum of Pauli words: many terms apart, probabilities and amplitudes.
//
// States and adjoints are [batch][amplitude]. Results and cotangents are reals, which need not be
// aligned as complex numbers. These kernels are bound by memory.
#include "grid.cuh"

// Up to a warp's number of terms that read the same partner amplitude.
struct TermGroup {
  Index flip;
  int imaginary, first, end, padding;
};

constexpr int LINE_BITS = 8, LINE = 1 << LINE_BITS, PER_LANE = LINE / WARP;
constexpr int MAX_WARPS = 4;

// A warp takes one group, on the lines chunk, chunk + chunks, ... of one batch element. A term's
// value on a line is one entry of the Walsh-Hadamard transform of the products conj(ψ) ψ[partner].
// Neighbouring warps take the other groups on the same lines, which they find in the cache.
//
// sums  [term][batch][chunk]
extern "C" __global__ void __launch_bounds__(MAX_WARPS * WARP)
    observe_terms(const TermGroup *groups, Index group_count, const Index *masks,
                  const Real *coefficients, const Complex *state, Index state_bits,
                  Index batch_size, Index chunks, Real *sums) {
  await_predecessor();
  __shared__ Real spectra[MAX_WARPS][LINE];
  const Index warp = thread_in_grid() / WARP;
  const Index chunk = warp / group_count % chunks, element = warp / group_count / chunks;
  if (element >= batch_size) return;
  const TermGroup group = groups[warp % group_count];
  const int term = group.first + lane();
  const Index mask = term < group.end ? masks[term] : 0;
  Real *spectrum = spectra[threadIdx.x / WARP];
  state += element << state_bits;

  double sum = 0;
  for (Index base = chunk * LINE; base < 1ll << state_bits; base += chunks * LINE) {
    Real values[PER_LANE];
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) {
      const Index index = base + k * WARP + lane();
      const Complex x = state[index], y = state[index ^ group.flip];
      values[k] = group.imaginary ? add_imaginary_overlap(0, y, x) : add_real_overlap(0, x, y);
    }
#pragma unroll
    for (int side = 1; side < PER_LANE; side *= 2)
#pragma unroll
      for (int k = 0; k < PER_LANE; k++)
        if (!(k & side)) {
          const Real low = values[k], high = values[k | side];
          values[k] = low + high, values[k | side] = low - high;
        }
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) {
#pragma unroll
      for (int distance = 1; distance < WARP; distance *= 2) {
        const Real other = __shfl_xor_sync(ALL_LANES, values[k], distance);
        values[k] = lane() & distance ? other - values[k] : other + values[k];
      }
      spectrum[k * WARP + lane()] = values[k];
    }
    __syncwarp();
    const Real value = spectrum[mask & (LINE - 1)];
    sum += __popcll(mask & (base | CONSTANT_BIT)) & 1 ? -value : value;
    __syncwarp();
  }
  if (term < group.end) sums[(term * batch_size + element) * chunks + chunk] = coefficients[term] * sum;
}

// sums  [batch][outcome][part], where a part is 2^part_bits positions
extern "C" __global__ void add_probabilities(const __grid_constant__ Grid grid,
                                             const Complex *state, Index part_bits,
                                             Real *sums, Index lanes) {
  await_predecessor();
  const Sharing own(lanes);
  const Index first = own.item << part_bits;
  double sum = 0;
  if (grid.has(first))
#pragma unroll 4
    for (Index at = own.lane; at < 1ll << part_bits; at += lanes) {
      const Complex x = state[grid.index(first + at)];
      sum += add_real_overlap(0, x, x);
    }
  sum = own.total(sum);
  if (grid.has(first) && own.lane == 0) sums[own.item] = sum;
}

extern "C" __global__ void add_probabilities_adjoint(const __grid_constant__ Grid grid,
                                                     const Complex *state, const Real *cotangents,
                                                     Complex *adjoint) {
  await_predecessor();
  const Index position = thread_in_grid();
  if (!grid.has(position)) return;
  const Index index = grid.index(position);
  const Real weight = cotangents[position >> grid.rest_bits];
  const Complex x = state[index];
  adjoint[index] = adjoint[index] + Complex{weight * x.re, weight * x.im};
}

extern "C" __global__ void read_amplitudes(const __grid_constant__ Grid grid, const Complex *state,
                                           Real *results) {
  await_predecessor();
  const Index position = thread_in_grid();
  if (!grid.has(position)) return;
  const Complex x = state[grid.index(position)];
  results[2 * position] = x.re, results[2 * position + 1] = x.im;
}

extern "C" __global__ void add_amplitudes_adjoint(const __grid_constant__ Grid grid,
                                                  const Real *cotangents, Complex *adjoint) {
  await_predecessor();
  const Index position = thread_in_grid();
  if (!grid.has(position)) return;
  const Index index = grid.index(position);
  const Complex image = {cotangents[2 * position] / 2, -cotangents[2 * position + 1] / 2};
  adjoint[index] = adjoint[index] + image;
}

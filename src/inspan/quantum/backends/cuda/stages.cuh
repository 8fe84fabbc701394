// The three kinds of stage, each forward (on ψ) and backward (undone on ψ and λ, with overlaps).
//
// A thread writes back just the slots that it read, so one barrier between stages is enough. Each
// warp adds its overlaps to sums of its own in global memory, and a given sum always gets its terms
// from the same lane. So they add up in a fixed order, and a run repeats exactly.
#pragma once
#include "tile.cuh"

struct StageContext {
  Tile psi, lambda;
  const Mask *masks;
  const Real *parameters;
  double *sums;
};

// No other thread adds to this sum. The atomic form just spares the wait for its old value.
__device__ inline void add_without_waiting(double *sum, double value) { atomicAdd(sum, value); }

struct Matrix {
  Complex a, b, c, d;

  __device__ void apply(Complex &x0, Complex &x1) const {
    const Complex y0 = add_product(a * x0, b, x1);
    x1 = add_product(c * x0, d, x1);
    x0 = y0;
  }
};

template <bool BACKWARD>
__device__ inline Matrix load_matrix(const Real *parameters) {
  const Complex *m = reinterpret_cast<const Complex *>(parameters);
  if (BACKWARD) return {conj(m[0]), conj(m[2]), conj(m[1]), conj(m[3])};
  return {m[0], m[1], m[2], m[3]};
}

// The four sums that rotations.py describes.
struct PairOverlaps {
  Real upper = 0, lower = 0, across = 0, twist = 0;

  __device__ void add(Complex l0, Complex l1, Complex x0, Complex x1) {
    upper = add_imaginary_overlap(upper, l0, x0);
    lower = add_imaginary_overlap(lower, l1, x1);
    across = add_imaginary_overlap(add_imaginary_overlap(across, l0, x1), l1, x0);
    twist = add_real_overlap(add_real_overlap(twist, {-l0.re, -l0.im}, x1), l1, x0);
  }

  // Each quarter of the warp ends up with one of the four, which halves the shuffles.
  __device__ void add_to(double *sums, int at) const {
    const Real even = sum_and_split(upper, across, 16), odd = sum_and_split(lower, twist, 16);
    const Real total = sum_over_lanes(sum_and_split(even, odd, 8), 8);
    if (lane() % 8 == 0 && at != UNMEASURED) add_without_waiting(sums + at + lane() / 8, total);
  }
};

// `origin` XOR the stage's free vectors that the lowest BITS bits of `choice` pick.
template <int BITS>
__device__ inline Slot free_slot(const Stage &stage, int origin, int choice) {
  unsigned halves = origin;
#pragma unroll
  for (int bit = 0; bit < BITS; bit++)
    halves ^= stage.free[bit / 2] & (choice >> bit & 1 ? 0xffffu << bit % 2 * 16 : 0);
  return {int((halves ^ halves >> 16) & 0xffff)};
}

// One block with conditions: the threads share out just the pairs that meet them.
template <bool BACKWARD>
__device__ inline void pair_stage(const Stage &stage, int origin, const StageContext &context) {
  const int pairs = 1 << stage.free_bits;
  if (thread() - lane() >= pairs) return;
  const Matrix matrix = load_matrix<BACKWARD>(context.parameters + stage.parameters[0]);
  PairOverlaps overlaps;
  for (int pair = thread(); pair < pairs; pair += blockDim.x) {
    const Slot first = free_slot<MAX_TILE_BITS - 1>(stage, origin, pair);
    const Slot second = first ^ Slot{stage.flips[0]};
    Complex x0 = context.psi[first], x1 = context.psi[second];
    if (BACKWARD) {
      Complex l0 = context.lambda[first], l1 = context.lambda[second];
      overlaps.add(l0, l1, x0, x1);
      matrix.apply(l0, l1);
      context.lambda[first] = l0, context.lambda[second] = l1;
    }
    matrix.apply(x0, x1);
    context.psi[first] = x0, context.psi[second] = x1;
  }
  if (BACKWARD) overlaps.add_to(context.sums, stage.overlaps[0]);
}

// BLOCKS commuting blocks. Bit j of an amplitude's number in the registers is its side of block j's
// pairs. There is no branch here, so the shuffles and loads of one block hide behind the next.
template <bool BACKWARD, int BLOCKS>
__device__ inline void axes_stage_of(const Stage &stage, int origin, const StageContext &context) {
  const int corner = free_slot<MAX_THREAD_BITS>(stage, origin, thread()).bytes;
  Complex x[PER_THREAD], l[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    const Slot slot{combine<MAX_AXES>(corner, stage.flips, k)};
    x[k] = context.psi[slot];
    if (BACKWARD) l[k] = context.lambda[slot];
  }
#pragma unroll
  for (int axis = 0; axis < BLOCKS; axis++) {
    const int side = 1 << axis;
    const Matrix matrix = load_matrix<BACKWARD>(context.parameters + stage.parameters[axis]);
    PairOverlaps overlaps;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      if (k & side) continue;
      if (BACKWARD) overlaps.add(l[k], l[k | side], x[k], x[k | side]);
      matrix.apply(x[k], x[k | side]);
      if (BACKWARD) matrix.apply(l[k], l[k | side]);
    }
    if (BACKWARD) overlaps.add_to(context.sums, stage.overlaps[axis]);
  }
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    const Slot slot{combine<MAX_AXES>(corner, stage.flips, k)};
    context.psi[slot] = x[k];
    if (BACKWARD) context.lambda[slot] = l[k];
  }
}

template <bool BACKWARD, int BLOCKS = MAX_AXES>
__device__ inline void axes_stage(const Stage &stage, int origin, const StageContext &context) {
  if constexpr (BLOCKS > 1)
    if (stage.blocks < BLOCKS) return axes_stage<BACKWARD, BLOCKS - 1>(stage, origin, context);
  axes_stage_of<BACKWARD, BLOCKS>(stage, origin, context);
}

// Over a warp's amplitudes: first along the registers, then along the lanes.
__device__ inline void walsh_hadamard(Real (&values)[PER_THREAD]) {
#pragma unroll
  for (int side = 1; side < PER_THREAD; side *= 2)
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      if (!(k & side)) {
        const Real low = values[k], high = values[k | side];
        values[k] = low + high, values[k | side] = low - high;
      }
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const Real sign = lane() & distance ? -1 : 1;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      values[k] = fma(sign, values[k], __shfl_xor_sync(ALL_LANES, values[k], distance));
  }
}

// A term's overlap is one entry of the transform of Im(conj(λ) ψ). The warp borrows the real parts
// of its own slots of ψ to look those entries up.
__device__ inline void add_phase_overlaps(const Stage &stage, const Places &own,
                                          const StageContext &context) {
  Real spectrum[PER_THREAD], borrowed[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    const Complex x = context.psi[own.slot(k)];
    spectrum[k] = add_imaginary_overlap(0, context.lambda[own.slot(k)], x);
    borrowed[k] = x.re;
  }
  walsh_hadamard(spectrum);
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) context.psi[own.slot(k)].re = spectrum[k];
  __syncwarp();

  const Index warp_index = __shfl_sync(ALL_LANES, own.index(0), 0);
  const int warp_bits = blockDim.x - WARP;  // the bits of a position that name its warp
  for (int t = lane(); t < stage.end - stage.first; t += WARP) {
    const Mask term = context.masks[stage.first + t];
    const int position = (int(term.local) & ~warp_bits) | (thread() & warp_bits);
    const double value = context.psi[Slot::at(swizzle(position))].re;
    add_without_waiting(context.sums + stage.overlaps[0] + t,
                        reads_one(term.mask, warp_index) ? -value : value);
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) context.psi[own.slot(k)].re = borrowed[k];
}

__device__ inline void sin_cos_pi(float x, float *sine, float *cosine) { sincospif(x, sine, cosine); }
__device__ inline void sin_cos_pi(double x, double *sine, double *cosine) { sincospi(x, sine, cosine); }

template <bool BACKWARD>
__device__ inline void phase_stage(const Stage &stage, const Places &own,
                                   const StageContext &context) {
  if (BACKWARD && stage.overlaps[0] != UNMEASURED) add_phase_overlaps(stage, own, context);
  Real phases[PER_THREAD];
  signed_sums(own, context.masks + stage.first, context.parameters + stage.parameters[0],
              stage.end - stage.first, phases);
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    Complex factor;
    sin_cos_pi(BACKWARD ? -phases[k] : phases[k], &factor.im, &factor.re);
    const Slot slot = own.slot(k);
    context.psi[slot] = factor * context.psi[slot];
    if (BACKWARD) context.lambda[slot] = factor * context.lambda[slot];
  }
}

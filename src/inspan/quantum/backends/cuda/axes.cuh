// A stage of commuting blocks without conditions, on amplitudes in registers. Bit j of an
// amplitude's number there is its side of block j's pairs.
//
// Each matrix is factored by Gaussian elimination, into a diagonal, two shears and perhaps a swap.
// The shears take half the arithmetic of the matrix, or a quarter for rotations about X or Y, whose
// shears are imaginary or real. The diagonals of all blocks merge into one, and a swap only changes
// where an amplitude is stored. The matrices must be unitary or diagonal.
#pragma once
#include "stages.cuh"

// A stage's numbers in the table.
struct alignas(16) Factors {
  Complex shears[REGISTER_BITS][2];  // the upper and the lower
  Complex diagonal[PER_THREAD];
  int swaps;  // the XOR of the flips of the blocks that swap
};

// A projector's pivot may be 0, and then so is the numerator.
__device__ inline Complex quotient(Complex numerator, Complex denominator) {
  if (numerator.re == 0 && numerator.im == 0) return {};
  const Complex product = numerator * conj(denominator);
  const Real scale = 1 / squared_norm(denominator);
  return {product.re * scale, product.im * scale};
}

template <bool BACKWARD>
__device__ inline void factor_blocks(const Stage &stage, const Real *parameters) {
  Factors &factors = *table_at<Factors>(stage.numbers_at);
  Matrix matrices[REGISTER_BITS];
#pragma unroll
  for (int j = 0; j < REGISTER_BITS; j++)
    matrices[j] = j <= stage.last ? load_matrix<BACKWARD>(parameters + stage.parameters[j])
                                  : Matrix{{1, 0}, {}, {}, {1, 0}};
  Complex diagonal[PER_THREAD] = {{1, 0}};
  int swaps = 0;
#pragma unroll
  for (int j = 0; j < REGISTER_BITS; j++) {
    Matrix m = matrices[j];
    if (squared_norm(m.c) > squared_norm(m.a)) m = {m.c, m.d, m.a, m.b}, swaps ^= stage.flips[j];
    const Complex lower = quotient(m.c, m.a), pivot = add_product(m.d, -m.b, lower);
    factors.shears[j][0] = quotient(m.b, pivot), factors.shears[j][1] = lower;
#pragma unroll
    for (int k = 0; k < PER_THREAD / 2; k++)
      if (k < 1 << j) diagonal[k | 1 << j] = diagonal[k] * pivot, diagonal[k] = diagonal[k] * m.a;
  }
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) factors.diagonal[k] = diagonal[k];
  factors.swaps = swaps;
}

// target + factor × source
template <int AXIS>
__device__ inline Complex sheared(Complex target, Complex factor, Complex source) {
  const auto [re, im] = target;
  if (AXIS == AXIS_X) return {fma(-factor.im, source.im, re), fma(factor.im, source.re, im)};
  if (AXIS == AXIS_Y) return {fma(factor.re, source.re, re), fma(factor.re, source.im, im)};
  return add_product(target, factor, source);
}

template <int AXIS>
__device__ inline void shear(Complex &x0, Complex &x1, Complex upper, Complex lower) {
  x0 = sheared<AXIS>(x0, upper, x1);
  x1 = sheared<AXIS>(x1, lower, x0);
}

// The number of the first amplitude of one of a block's pairs.
__device__ inline int first_of(int pair, int block) { return pair + (pair >> block << block); }

// Each block's sums of Im(conj(λ) ψ) over its two sides, by folding the amplitudes in halves.
__device__ inline void side_overlaps(const Complex (&l)[PER_THREAD], const Complex (&x)[PER_THREAD],
                                     Real (&sums)[2 * MAX_AXES]) {
  Real folded[PER_THREAD / 2];
#pragma unroll
  for (int k = 0; k < PER_THREAD / 2; k++) {
    const Real odd = add_imaginary_overlap(0, l[2 * k + 1], x[2 * k + 1]);
    sums[1] = k ? sums[1] + odd : odd;
    folded[k] = add_imaginary_overlap(odd, l[2 * k], x[2 * k]);
  }
#pragma unroll
  for (int j = 1; j < REGISTER_BITS; j++)
#pragma unroll
    for (int k = 0; k < PER_THREAD / 4; k++)
      if (k < PER_THREAD >> (j + 1)) {
        const Real odd = folded[2 * k + 1];
        sums[2 * j + 1] = k ? sums[2 * j + 1] + odd : odd;
        folded[k] = folded[2 * k] + odd;
      }
#pragma unroll
  for (int j = 0; j < REGISTER_BITS; j++) sums[2 * j] = folded[0] - sums[2 * j + 1];
}

// How many neighbouring lanes end up with the same overlap.
template <int AXIS>
constexpr int COPIES = AXIS == ANY_AXIS ? 2 : 8;

// The blocks commute, so all their overlaps can be taken before any is undone. A quarter of the
// warp ends up with those of each block.
template <int AXIS, int BLOCKS>
__device__ inline Real warp_overlap(const Complex (&l)[PER_THREAD],
                                    const Complex (&x)[PER_THREAD]) {
  constexpr int WIDTH = AXIS == ANY_AXIS ? 2 : 1;
  Real of_sides = 0;
  if constexpr (AXIS == ANY_AXIS) {
    Real sides[2 * MAX_AXES] = {};
    side_overlaps(l, x, sides);
    of_sides = sum_and_scatter(sides);
  }
  Real across[WIDTH * MAX_AXES] = {};
#pragma unroll
  for (int pair = 0; pair < PER_THREAD / 2; pair++)
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
      const int k = first_of(pair, j), other = k | 1 << j;
      Real &of_x = across[WIDTH * j], &of_y = across[WIDTH * j + WIDTH - 1];
      if (AXIS != AXIS_Y) of_x = add_x_overlap(of_x, l[k], l[other], x[k], x[other]);
      if (AXIS != AXIS_X) of_y = add_y_overlap(of_y, l[k], l[other], x[k], x[other]);
    }
  Real total = sum_and_scatter(across);
  if (AXIS == ANY_AXIS) total = sum_and_split(of_sides, total, 2);
  return sum_over_lanes(total, COPIES<AXIS>);
}

template <int AXIS>
__device__ inline void add_overlap(const Stage &stage, Real total, const StageContext &context) {
  const int which = AXIS == AXIS_X ? 2 : AXIS == AXIS_Y ? 3 : (thread() & 2) + thread() / 4 % 2;
  const int at = stage.overlaps[thread() % WARP / 8];
  if (thread() % COPIES<AXIS> == 0 && at != UNMEASURED) context.add(at + which, total);
}

// There is no branch here, so that loads, shuffles and stores can hide behind arithmetic.
template <bool BACKWARD, int AXIS, int BLOCKS>
__device__ inline void axes_stage_of(const Stage &stage, int origin, const StageContext &context) {
  const Factors &factors = *table_at<Factors>(stage.numbers_at);
  int corner = free_slot<MAX_THREAD_BITS>(stage, origin, thread()).bytes;
  int flips[REGISTER_BITS];
#pragma unroll
  for (int j = 0; j < REGISTER_BITS; j++) flips[j] = stage.flips[j];
  Complex x[PER_THREAD], l[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    const Slot slot{combine<REGISTER_BITS>(corner, flips, k)};
    x[k] = context.psi[slot];
    if (BACKWARD) l[k] = context.lambda[slot];
  }
  const Real overlap = BACKWARD ? warp_overlap<AXIS, BLOCKS>(l, x) : 0;
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    const Complex scale = factors.diagonal[k];
    x[k] = scale * x[k];
    if (BACKWARD) l[k] = scale * l[k];
  }
#pragma unroll
  for (int j = 0; j < BLOCKS; j++) {
    const Complex upper = factors.shears[j][0], lower = factors.shears[j][1];
#pragma unroll
    for (int pair = 0; pair < PER_THREAD / 2; pair++) {
      const int k = first_of(pair, j), other = k | 1 << j;
      shear<AXIS>(x[k], x[other], upper, lower);
      if (BACKWARD) shear<AXIS>(l[k], l[other], upper, lower);
    }
  }
  corner ^= factors.swaps;
  // Reading the flips again spares the registers that would keep them.
#pragma unroll
  for (int j = 0; j < REGISTER_BITS; j++) flips[j] = stage.flips[j];
#pragma unroll
  for (int i = 0; i < PER_THREAD; i++) {
    // This is the order in which the last shear finishes them.
    const int k = first_of(i / 2, BLOCKS - 1) | i % 2 << (BLOCKS - 1);
    const Slot slot{combine<REGISTER_BITS>(corner, flips, k)};
    context.psi[slot] = x[k];
    if (BACKWARD) context.lambda[slot] = l[k];
  }
  if (BACKWARD) add_overlap<AXIS>(stage, overlap, context);
}

// Each form takes a while to compile, so there are few, and a stage is padded with identities.
template <bool BACKWARD>
__device__ inline void axes_stage(const Stage &stage, int origin, const StageContext &context) {
  if (stage.axis == AXIS_X)
    axes_stage_of<BACKWARD, AXIS_X, REGISTER_BITS>(stage, origin, context);
  else if (stage.axis == AXIS_Y)
    axes_stage_of<BACKWARD, AXIS_Y, REGISTER_BITS>(stage, origin, context);
  else if (stage.last < REGISTER_BITS / 2)
    axes_stage_of<BACKWARD, ANY_AXIS, REGISTER_BITS / 2>(stage, origin, context);
  else
    axes_stage_of<BACKWARD, ANY_AXIS, REGISTER_BITS>(stage, origin, context);
}

// The FFT of 256 points as a 16 × 16 square, for blind_rotate_tensor.cu.
//
// A thread transforms one line, which is a column or a row, in registers. The forward FFT takes the
// columns first, and the inverse takes the rows first.
#pragma once
#include "butterflies.cuh"

constexpr int SIDE_BITS = 4, SIDE = 1 << SIDE_BITS;
static_assert(POINTS == SIDE * SIDE);

using Line = Complex[SIDE];

// The inverse is a cyclic FFT and then a twist, which takes fewer operations than `join`.
struct Twists {
  Complex plain[SIDE / 2];
  Complex rows[SIDE][SIDE];
  double cosines[SIDE], tangents[SIDE];  // of the columns' twist
};

__host__ __device__ constexpr Twists make_twists() {
  Twists twists = {};
  for (int e = 0; e < SIDE; e++) {
    if (e < SIDE / 2) twists.plain[e] = unit(2 * (SIDE - e), SIDE);
    for (int row = 0; row < SIDE; row++)
      twists.rows[row][e] = unit(2 * SIZE - e * (1 + 4 * reversed(row, SIDE_BITS)), SIZE);
    const Complex twist = unit(e, 2 * SIDE);
    twists.cosines[e] = twist.re;
    twists.tangents[e] = twist.im / twist.re;
  }
  return twists;
}

__constant__ Twists TWISTS = make_twists();

template <int STRIDE> __device__ inline void load(Line &x, const Complex *first) {
#pragma unroll
  for (int e = 0; e < SIDE; e++) x[e] = first[e * STRIDE];
}

template <int STRIDE> __device__ inline void store(const Line &x, Complex *first) {
#pragma unroll
  for (int e = 0; e < SIDE; e++) first[e * STRIDE] = x[e];
}

// Makes point e of a column from two digits. The first stage multiplies the second half by (1 + i)
// / √2, and the integer units can do all of that but the division.
__device__ inline Complex column_point(int e, Word re, int re_shift, Word im, int im_shift) {
  auto digit = [](Word digits, int shift) {  // only the top field needs a shift
    if (shift + DIGIT_BITS == 32) return digit_at(digits, shift);
    return difference(digits & (BASE - 1) << shift, BASE / 2 << shift, shift);
  };
  if (e < SIDE / 2) return {digit(re, re_shift), digit(im, im_shift)};
  const Word a = field_at(re, re_shift), b = field_at(im, im_shift);
  return {difference(a - b + BASE, BASE), difference(a + b, BASE)};
}

// The forward FFT of a column whose points come from `column_point`.
__device__ inline void split_column(Line &x) {
  Subtree<SIDE_BITS> tree;
  tree.load(1);
  const double root = tree.at(0, 0).re;
#pragma unroll
  for (int e = 0; e < SIDE / 2; e++) {
    const Complex a = x[e], b = x[e + SIDE / 2];
    x[e] = {fma(root, b.re, a.re), fma(root, b.im, a.im)};
    x[e + SIDE / 2] = {fma(-root, b.re, a.re), fma(-root, b.im, a.im)};
  }
  split(x, tree, 1);
}

// The cyclic inverse FFT, from bit-reversed order to natural order.
__device__ inline void plain_inverse(Line &x) {
#pragma unroll
  for (int stage = 0; stage < SIDE_BITS; stage++) {
    const int half = 1 << stage;
#pragma unroll
    for (int e = 0; e < SIDE; e++) {
      if (e & half) continue;
      const int turn = e % half * (SIDE / 2 / half);
      const Complex a = x[e], b = x[e + half];
      if (turn == 0)
        x[e] = a + b, x[e + half] = a - b;
      else if (turn == SIDE / 4)
        x[e] = a - times_i(b), x[e + half] = a + times_i(b);
      else
        butterfly(x[e], x[e + half], TWISTS.plain[turn]);
    }
  }
}

__device__ inline void store_inverse_row(Line &x, int row, Complex *points) {
  plain_inverse(x);
#pragma unroll
  for (int e = 0; e < SIDE; e++) points[e] = e ? x[e] * TWISTS.rows[row][e] : x[e];
}

// With the twist written as cos × (1 - i tan), its last multiply-add does the rounding too. Word e
// is the real part of point e, and word SIDE + e is its imaginary part.
__device__ inline void invert_column(Line &x, Word (&words)[2 * SIDE]) {
  plain_inverse(x);
#pragma unroll
  for (int e = 0; e < SIDE; e++) {
    const double cosine = TWISTS.cosines[e], tangent = TWISTS.tangents[e];
    words[e] = __double2loint(fma(cosine, fma(tangent, x[e].im, x[e].re), ROUNDER));
    words[SIDE + e] = __double2loint(fma(cosine, fma(-tangent, x[e].re, x[e].im), ROUNDER));
  }
}

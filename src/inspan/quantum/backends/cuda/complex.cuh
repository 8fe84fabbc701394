// Complex arithmetic in the precision REAL, and sums over a warp.
#pragma once

using Real = REAL;
using Index = long long;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

__device__ inline Complex conj(Complex a) { return {a.re, -a.im}; }

__device__ inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }

__device__ inline Complex operator*(Complex a, Complex b) {
  return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)};
}

// sum + Re(conj(a) b)
__device__ inline Real add_real_overlap(Real sum, Complex a, Complex b) {
  return fma(a.re, b.re, fma(a.im, b.im, sum));
}

// sum + Im(conj(a) b)
__device__ inline Real add_imaginary_overlap(Real sum, Complex a, Complex b) {
  return fma(a.re, b.im, fma(-a.im, b.re, sum));
}

// sum + a b
__device__ inline Complex add_product(Complex sum, Complex a, Complex b) {
  return {add_real_overlap(sum.re, conj(a), b), add_imaginary_overlap(sum.im, conj(a), b)};
}

__device__ inline int lane() { return threadIdx.x % WARP; }

// Every lane gets the sum over its aligned group of `width` lanes.
template <typename Number>
__device__ inline Number sum_over_lanes(Number value, int width = WARP) {
#pragma unroll
  for (int distance = width / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Adds across two lanes `distance` apart. The lower gets the sum of `low`, the upper that of
// `high`.
__device__ inline Real sum_and_split(Real low, Real high, int distance) {
  const bool upper = lane() & distance;
  return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
}

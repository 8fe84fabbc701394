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

__device__ inline Complex operator-(Complex a) { return {-a.re, -a.im}; }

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

__device__ inline Real squared_norm(Complex a) { return fma(a.re, a.re, a.im * a.im); }

// Only the lowest bit of `odd` counts. This is integer arithmetic, which has a pipeline of its own.
__device__ inline double negated_if(int odd, double value) {
  return __hiloint2double(__double2hiint(value) ^ unsigned(odd) << 31, __double2loint(value));
}

__device__ inline float negated_if(int odd, float value) {
  return __int_as_float(__float_as_int(value) ^ unsigned(odd) << 31);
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

// Sums COUNT values over the lanes that differ in the bits from `distance` down, as many bits as
// it takes to number the values. Those bits then say which sum a lane has. Each step halves the
// values, so this takes one shuffle for each of them.
template <int COUNT>
__device__ inline Real sum_and_scatter(Real (&values)[COUNT], int distance = WARP / 2) {
#pragma unroll
  for (int half = COUNT / 2; half > 0; half /= 2, distance /= 2)
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
      if (i < half) values[i] = sum_and_split(values[i], values[i + half], distance);
  return values[0];
}

constexpr int MAX_SPARSE_BLOCKS = 128;  // at most about one to a multiprocessor

// On Hopper and later, a kernel may start while its predecessor in the stream still runs. This
// waits for that one's results, and then lets the next kernel start in the same way. Every
// kernel calls it before it touches what an earlier one may write or read.
__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // After a grid that fills the GPU, early blocks would crowd where it happens to finish first.
  if (gridDim.x <= MAX_SPARSE_BLOCKS)
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Complex arithmetic, and FFT stages on the points that one thread holds in registers.
// negacyclic_fft.py explains the tree of twiddles.
#pragma once
#include "torus.cuh"

struct alignas(16) Complex {
  double re, im;
};

__device__ inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
__device__ inline Complex times_i(Complex a) { return {-a.im, a.re}; }
__device__ inline Complex conjugate(Complex a) { return {a.re, -a.im}; }

__device__ inline Complex operator*(Complex a, Complex b) {
  return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)};
}

__device__ inline Complex multiply_add(Complex a, Complex b, Complex sum) {
  return {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
}

// The bootstrap key is read only once, so it should not displace anything in the L1 cache.
__device__ inline Complex load_key(const double2 *address) {
  Complex value;
  asm("ld.global.nc.L1::no_allocate.v2.f64 {%0, %1}, [%2];"
      : "=d"(value.re), "=d"(value.im)
      : "l"(address));
  return value;
}

// exp(iπ numerator / denominator), for a denominator that is a multiple of 4.
__host__ __device__ constexpr Complex unit(int numerator, int denominator) {
  const int quarter = denominator / 2, quarters = (numerator + quarter / 2) / quarter;
  const double angle = 3.141592653589793 * (numerator - quarters * quarter) / denominator;
  double cosine = 1, sine = 1;  // Taylor's series, by Horner's rule
  for (int order = 20; order > 0; order -= 2) {
    cosine = 1 - cosine * angle * angle / (order * (order - 1));
    sine = 1 - sine * angle * angle / (order * (order + 1));
  }
  Complex result = {cosine, sine * angle};
  for (int turn = 0; turn < quarters % 4; turn++) result = {-result.im, result.re};
  return result;
}

__host__ __device__ constexpr int reversed(int value, int bits) {
  int result = 0;
  for (int bit = 0; bit < bits; bit++) result |= (value >> bit & 1) << (bits - 1 - bit);
  return result;
}

struct Tree {
  Complex twiddles[POINTS];
};

__host__ __device__ constexpr Tree make_tree() {
  Tree tree = {};
  for (int depth = 0; depth < POINT_BITS; depth++)
    for (int place = 0; place < 1 << depth; place++)
      tree.twiddles[(1 << depth) + place] = unit(1 + 4 * reversed(place, depth), 4 << depth);
  return tree;
}

__constant__ Tree TREE = make_tree();

// The twiddles of the STAGES levels below a node. A right child's is i times its sibling's.
template <int STAGES> struct Subtree {
  Complex left[1 << (STAGES - 1)];

  __device__ void load(int root) {
    left[0] = TREE.twiddles[root];
#pragma unroll
    for (int stage = 1; stage < STAGES; stage++)
#pragma unroll
      for (int pair = 0; pair < 1 << (stage - 1); pair++)
        left[(1 << (stage - 1)) + pair] = TREE.twiddles[(root << stage) + 2 * pair];
  }

  __device__ Complex at(int stage, int place) const {
    const Complex twiddle = left[((1 << stage) + place) >> 1];
    return place & 1 ? times_i(twiddle) : twiddle;
  }
};

// a ± wb in six operations, since a - wb = 2a - (a + wb).
__device__ inline void butterfly(Complex &a, Complex &b, Complex w) {
  const Complex sum = multiply_add(w, b, a);
  b = {fma(2.0, a.re, -sum.re), fma(2.0, a.im, -sum.im)};
  a = sum;
}

// The forward stages from `first` on. Any earlier ones were done in another pass.
template <int STAGES>
__device__ inline void split(Complex (&x)[1 << STAGES], const Subtree<STAGES> &tree,
                             int first = 0) {
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) {
    const int half = 1 << (STAGES - 1 - stage);
#pragma unroll
    for (int e = 0; e < 1 << STAGES; e++)
      if (stage >= first && !(e & half))
        butterfly(x[e], x[e + half], tree.at(stage, e / (2 * half)));
  }
}

// The inverse of `split`, scaled by two for each stage.
template <int STAGES>
__device__ inline void join(Complex (&x)[1 << STAGES], const Subtree<STAGES> &tree, int first = 0) {
#pragma unroll
  for (int stage = STAGES - 1; stage >= 0; stage--) {
    const int half = 1 << (STAGES - 1 - stage);
#pragma unroll
    for (int e = 0; e < 1 << STAGES; e++)
      if (stage >= first && !(e & half)) {
        const Complex difference = x[e] - x[e + half];
        x[e] = x[e] + x[e + half];
        x[e + half] = difference * conjugate(tree.at(stage, e / (2 * half)));
      }
  }
}

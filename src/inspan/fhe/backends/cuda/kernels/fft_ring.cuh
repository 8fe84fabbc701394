// The last six stages of the FFT, by one warp on the FP64 tensor cores.
//
// The earlier stages leave rings, which are polynomials of 64 points modulo X^64 - w. Laid out as
// an 8 × 8 square, a ring takes a four-step FFT: a matrix product, twiddles, and another product.
// That is over three times the arithmetic of butterflies, but the MMA instructions also move the
// points between the lanes.
#pragma once
#include "butterflies.cuh"

constexpr int SIDE_BITS = 3, SIDE = 1 << SIDE_BITS, RING_POINTS = SIDE * SIDE;
constexpr int RING_BITS = POINT_BITS - 2 * SIDE_BITS, RINGS = 1 << RING_BITS;

// Keeps a value in a register. The compiler would otherwise recompute a cheap value in each step,
// and with one warp to a scheduler every instruction adds latency. It cannot see through a shuffle.
// The whole warp must call this together.
template <class Value> __device__ inline Value pinned(Value value) {
  return __shfl_sync(~0u, value, threadIdx.x);
}

// A lane's MMA fragment of a square: the columns `column_of(0)` and `column_of(1)` of one row.
using Pair = Complex[2];

__device__ inline int own_row() { return threadIdx.x % 32 / 4; }
__device__ inline int column_of(int e) { return threadIdx.x % 4 * 2 + e; }

// A complex square as the real matrix [[re, -im], [im, re]], in the MMA's fragment order.
struct LeftFactor {
  double parts[8];

  __device__ LeftFactor() {}
  __device__ LeftFactor(const Pair &x)
      : parts{x[0].re, x[0].im, -x[0].im, x[0].re, x[1].re, x[1].im, -x[1].im, x[1].re} {}

  __device__ void pin() {
#pragma unroll
    for (double &part : parts) part = pinned(part);
  }

  // Multiplies this by the transpose of `right`, which may alias `product`.
  __device__ void times(const Pair &right, Pair &product) const {
    asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%16, %16, %16, %16};"
        : "=d"(product[0].re), "=d"(product[1].re), "=d"(product[0].im), "=d"(product[1].im)
        : "d"(parts[0]), "d"(parts[1]), "d"(parts[2]), "d"(parts[3]), "d"(parts[4]), "d"(parts[5]),
          "d"(parts[6]), "d"(parts[7]), "d"(right[0].re), "d"(right[0].im), "d"(right[1].re),
          "d"(right[1].im), "d"(0.0));
  }
};

class RingTransform {
public:
  __device__ explicit RingTransform(int ring) {
    // Leaf 8r + l of this ring is the value at root(r) times eighth(l).
    auto root = [&](int r, int power) {
      const int place = reversed(ring * SIDE + r, RING_BITS + SIDE_BITS);
      return phase((1 + 4 * place) * power, SIZE);
    };
    auto eighth = [](int l, int power) { return phase(reversed(l, SIDE_BITS) * power, 4); };
    Pair roots, roots_back, eighths_back;
#pragma unroll
    for (int e = 0; e < 2; e++) {
      const int row = own_row(), column = column_of(e);
      roots[e] = root(row, SIDE * column);
      twiddles[e] = root(row, column);
      eighths[e] = eighth(row, column);
      eighths_back[e] = eighth(column, -row);
      twiddles_back[e] = root(column, -row);
      roots_back[e] = root(column, -SIDE * row);
    }
    by_roots = roots, by_eighths_back = eighths_back, by_roots_back = roots_back;
    by_roots.pin(), by_eighths_back.pin(), by_roots_back.pin();
  }

  // Takes point 8 × column + row, and gives leaf 8 × row + column.
  __device__ void forward(Pair &x) const {
    by_roots.times(x, x);
    for (int e = 0; e < 2; e++) x[e] = x[e] * twiddles[e];
    LeftFactor(x).times(eighths, x);
  }

  // Takes leaf 8 × row + column, and gives 64 times point 8 × row + column.
  __device__ void inverse(Pair &x) const {
    by_eighths_back.times(x, x);
    for (int e = 0; e < 2; e++) x[e] = x[e] * twiddles_back[e];
    by_roots_back.times(x, x);
  }

private:
  LeftFactor by_roots, by_eighths_back, by_roots_back;
  Pair twiddles, eighths, twiddles_back;

  // As `unit`, but quick at run time.
  __device__ static Complex phase(int numerator, int denominator) {
    Complex value;
    sincospi(double(numerator) / denominator, &value.im, &value.re);
    return value;
  }
};

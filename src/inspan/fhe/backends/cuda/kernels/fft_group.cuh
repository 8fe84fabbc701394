// The FFT of one polynomial by a group of threads. The host defines HELD_BITS.
//
// A thread holds 2^HELD_BITS points, and does HELD_BITS stages in each pass. Between passes the
// group exchanges its points through a spectrum in shared memory, in place.
#pragma once
#include "butterflies.cuh"

constexpr int HELD = 1 << HELD_BITS;
constexpr int GROUP_THREADS = POINTS / HELD;
constexpr int PASSES = (POINT_BITS + HELD_BITS - 1) / HELD_BITS;

// A swizzle: in every pass, eight adjacent threads use all banks.
__device__ inline int slot_of(int point) { return point ^ (point >> HELD_BITS & 7); }

class FftGroup {
public:
  using Points = Complex[HELD];
  const int index = threadIdx.x / GROUP_THREADS, thread = threadIdx.x % GROUP_THREADS;

  __device__ FftGroup() {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      trees[pass].load(pass ? (POINTS + point(pass, 0)) >> (low_bit(pass) + HELD_BITS) : 1);
  }

  // Writes the spectrum of one level's digits of (X^power - 1) × polynomial.
  __device__ void forward(const Word *polynomial, int power, int level, Complex *spectrum) const {
    auto digit = [&](int j) {
      const Word rotated = wrapped(polynomial[(j - power) & (SIZE - 1)], j - power);
      return digit_at(digits_of(rotated - polynomial[j]), shift_of(level));
    };
    Points x;
#pragma unroll
    for (int e = 0; e < HELD; e++) x[e] = {digit(point(0, e)), digit(point(0, e) + POINTS)};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (pass) load(x, spectrum, pass);
      split(x, trees[pass], first_stage(pass));
      store(x, spectrum, pass);
      if (pass < PASSES - 1) synchronize_below(pass);
    }
  }

  // Loads a thread's share of a spectrum, as `add_inverse` takes it.
  __device__ void load(Points &x, const Complex *spectrum, int pass = PASSES - 1) const {
#pragma unroll
    for (int e = 0; e < HELD; e++) x[e] = spectrum[slot(pass, e)];
  }

  // Adds the inverse FFT to `polynomial`. A group that is wider than a warp needs the block's
  // barrier, so groups with no work must call this too.
  __device__ void add_inverse(Points &x, Complex *scratch, Word *polynomial, bool works) const {
#pragma unroll
    for (int pass = PASSES - 1; pass > 0; pass--) {
      if (works) {
        join(x, trees[pass], first_stage(pass));
        store(x, scratch, pass);
      }
      synchronize_below(pass - 1);
      if (works) load(x, scratch, pass - 1);
    }
    if (!works) return;
    join(x, trees[0]);
#pragma unroll
    for (int e = 0; e < HELD; e++) {
      polynomial[point(0, e)] += nearest_word(x[e].re);
      polynomial[point(0, e) + POINTS] += nearest_word(x[e].im);
    }
  }

private:
  Subtree<HELD_BITS> trees[PASSES];

  // A thread's points differ in HELD_BITS bits, from this one up.
  __device__ static int low_bit(int pass) { return max(POINT_BITS - HELD_BITS * (pass + 1), 0); }

  // The last pass may overlap the one before it, and then skips the stages that are done.
  __device__ static int first_stage(int pass) {
    return max(HELD_BITS * (pass + 1) - POINT_BITS, 0);
  }

  __device__ int point(int pass, int e) const {
    const int low = low_bit(pass), below = thread & ((1 << low) - 1);
    return (thread - below) << HELD_BITS | e << low | below;
  }

  __device__ int slot(int pass, int e) const {
    return slot_of(point(pass, 0)) ^ slot_of(e << low_bit(pass));
  }

  __device__ void store(const Points &x, Complex *spectrum, int pass) const {
#pragma unroll
    for (int e = 0; e < HELD; e++) spectrum[slot(pass, e)] = x[e];
  }

  // Between `pass` and the next, points move only among the threads that share a subtree.
  __device__ static void synchronize_below(int pass) {
    if (1 << low_bit(pass) <= 32)
      __syncwarp();
    else
      __syncthreads();
  }
};

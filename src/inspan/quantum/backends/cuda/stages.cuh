// What the three kinds of stage share, and the plainest of them. Each runs forward on ψ, or is
// undone on ψ and λ, with overlaps.
//
// A thread writes back just the slots that it read, so one barrier between stages is enough. Each
// warp adds its overlaps to sums of its own in global memory, and a given sum always gets its terms
// from the same lane. So they add up in a fixed order, and a run repeats exactly.
#pragma once
#include "tile.cuh"

// A stage of tables.py, packed by passes.py. Its flips and free vectors are Slots.
struct alignas(16) Stage {
  unsigned short free[MAX_TILE_BITS - 1];
  unsigned short numbers_at;  // in the table
  unsigned short flips[MAX_AXES];
  signed char kind, axis, free_bits;
  unsigned char last;  // the number of its last shift or term, counted from its first
  short overlaps[MAX_AXES];
  int first;
  int parameters[MAX_AXES];
};

// A block keeps a table in shared memory: the stages of its pass, and then the numbers of each.
static __shared__ __align__(16) char table[TABLE_BYTES];

template <typename Entry>
__device__ inline Entry *table_at(int bytes) {
  return reinterpret_cast<Entry *>(table + bytes);
}

struct StageContext {
  const Pass &pass;
  double *sums;
  int rows, row;
  Tile psi{0}, lambda{1};

  // This warp's sum for one of the pass's overlaps.
  __device__ double *sum(int overlap) const {
    const unsigned warp = blockIdx.x * (blockDim.x / WARP) + unsigned(thread()) / WARP;
    return sums + (Index(warp) * rows + row) * pass.overlaps + overlap;
  }

  // No other thread adds to this sum. The atomic form just spares the wait for its old value.
  __device__ void add(int overlap, double value) const { atomicAdd(sum(overlap), value); }
};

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

// The third and fourth of the overlaps that rotations.py describes: those of X and of Y.
__device__ inline Real add_x_overlap(Real sum, Complex l0, Complex l1, Complex x0, Complex x1) {
  return add_imaginary_overlap(add_imaginary_overlap(sum, l0, x1), l1, x0);
}

__device__ inline Real add_y_overlap(Real sum, Complex l0, Complex l1, Complex x0, Complex x1) {
  return add_real_overlap(add_real_overlap(sum, -l0, x1), l1, x0);
}

// `origin` XOR the stage's free vectors that the lowest BITS bits of `choice` pick.
template <int BITS>
__device__ inline Slot free_slot(const Stage &stage, int origin, int choice) {
  const unsigned *twos = reinterpret_cast<const unsigned *>(stage.free);
  unsigned halves = origin;
#pragma unroll
  for (int bit = 0; bit < BITS; bit++)
    halves ^= twos[bit / 2] & (choice >> bit & 1 ? 0xffffu << bit % 2 * 16 : 0);
  return {int((halves ^ halves >> 16) & 0xffff)};
}

// One block with conditions: the threads share out just the pairs that meet them.
template <bool BACKWARD>
__device__ inline void pair_stage(const Stage &stage, int origin, const StageContext &context) {
  const int pairs = 1 << stage.free_bits;
  if (thread() - lane() >= pairs) return;
  const Matrix matrix = *table_at<Matrix>(stage.numbers_at);
  Real overlaps[4] = {};
  for (int pair = thread(); pair < pairs; pair += blockDim.x) {
    const Slot first = free_slot<MAX_TILE_BITS - 1>(stage, origin, pair);
    const Slot second = first ^ Slot{stage.flips[0]};
    Complex x0 = context.psi[first], x1 = context.psi[second];
    if (BACKWARD) {
      Complex l0 = context.lambda[first], l1 = context.lambda[second];
      overlaps[0] = add_imaginary_overlap(overlaps[0], l0, x0);
      overlaps[1] = add_imaginary_overlap(overlaps[1], l1, x1);
      overlaps[2] = add_x_overlap(overlaps[2], l0, l1, x0, x1);
      overlaps[3] = add_y_overlap(overlaps[3], l0, l1, x0, x1);
      matrix.apply(l0, l1);
      context.lambda[first] = l0, context.lambda[second] = l1;
    }
    matrix.apply(x0, x1);
    context.psi[first] = x0, context.psi[second] = x1;
  }
  if (!BACKWARD || stage.overlaps[0] == UNMEASURED) return;
  const Real total = sum_over_lanes(sum_and_scatter(overlaps), 8);
  if (lane() % 8 == 0) context.add(stage.overlaps[0] + lane() / 8, total);
}

// Blind rotation for the most throughput, on the FP64 tensor cores of compute capability 9.0 and
// 10.0. It needs k = 3 and N = 512, as in the default parameters. A block rotates eight
// accumulators.
//
// Each step is a CMUX. The FFTs of its external product treat a polynomial as a 16 × 16 square
// (fft_square.cuh), and each thread has two columns and two rows.
// - By columns, a warp works on its own ciphertext, and half a warp on one polynomial at a time.
// - By rows, a warp works on the same row of all 32 polynomials, with a lane for each.
// By rows, the lanes already hold the operand of the MMA that multiplies by the GGSW ciphertext,
// and its result is laid out as the inverse FFT needs. So a step crosses shared memory three times,
// where blind_rotate_block.cu crosses it six times. Only one level fits there at a time, so the
// products of level 0 wait in registers.
//
// The key is [step, level, row, pair of points, output, real or imaginary, polynomial, point].
//
// The kernel is bound by the FP64 units, which it keeps busy two thirds of the time. It needs every
// register, so only two warps share a unit, and their exchanges through shared memory are not
// wholly hidden. Butterflies with fewer operations lose more in spills and constants than they
// save. Its speed moves by several percent with the order of statements, so measure any change.
#include "barrier.cuh"
#include "fft_square.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int LINES = 2;
constexpr int COLUMN_WORDS = 2 * SIDE;
constexpr int LEVEL_KEY = POINTS * POLYNOMIALS * POLYNOMIALS;  // in double2
constexpr int STEP_KEY = LEVELS * LEVEL_KEY;
static_assert(POLYNOMIALS == 4 && LEVELS == 2 && DIGIT_BITS == 10);

struct Shared {
  Word accumulators[WARPS][LINES][SIZE][2];          // the halves of a warp alternate
  Complex squares[WARPS * POLYNOMIALS][POINTS + 1];  // padded against bank conflicts
  uint4 level_1[LINES][SIDE / 4][THREADS];           // digits that wait until level 0 is done
  Subtree<SIDE_BITS> row_trees[SIDE];                // constant memory is slower to index
  Barrier level_0_stored, level_0_loaded, level_1_stored, products_stored;
};
static_assert(SHARED_BYTES == sizeof(Shared));

using Words = Word[COLUMN_WORDS];

struct Column {
  Word *polynomial;
  Complex *points;
  uint4 *level_1;
  int place;

  __device__ int index(int e) const { return place + e * SIDE; }
  __device__ Word &coefficient(int j) const { return polynomial[2 * (j & (SIZE - 1))]; }

  __device__ void add_product(Line &x, Words &words) const {
    invert_column(x, words);
#pragma unroll
    for (int e = 0; e < COLUMN_WORDS; e++) words[e] = coefficient(index(e)) += words[e];
    __syncwarp();
  }

  // Replaces coefficients by the digits of (X^power - 1) times their polynomial.
  __device__ void decompose(Words &words, int power) const {
    // Bit e of `passed` says that word e wraps around the end, and bit e of `negated` that it
    // changes sign. Such masks take few registers.
    const int start = place - power;
    const Word passed = ~(~0u >> (start & (SIZE - 1)) / SIDE);
    const Word negated = start & SIZE ? ~passed : passed;
    constexpr unsigned STRIDE_BYTES = 2 * SIDE * sizeof(Word);
    const unsigned before_end = address_of(&coefficient(start));
    const unsigned after_end = before_end - 2 * SIZE * sizeof(Word);
#pragma unroll
    for (int e = 0; e < COLUMN_WORDS; e++) {
      const unsigned source = (passed >> e & 1 ? after_end : before_end) + e * STRIDE_BYTES;
      const Word rotated = *static_cast<const Word *>(__cvta_shared_to_generic(source));
      words[e] = digits_of((negated >> e & 1 ? -rotated : rotated) - words[e]);
    }
  }

  // Level 1 lies in the two middle bytes, so both parts of a point can wait in one word.
  __device__ void split_level_0(const Words &digits, Line &x) const {
    auto both = [&](int e) { return __byte_perm(digits[e], digits[SIDE + e], 0x6521); };
#pragma unroll
    for (int e = 0; e < SIDE; e++) {
      x[e] = column_point(e, digits[e], shift_of(0), digits[SIDE + e], shift_of(0));
      if (e % 4 == 0) level_1[e / 4 * THREADS] = {both(e), both(e + 1), both(e + 2), both(e + 3)};
    }
    split_column(x);
  }

  __device__ void split_level_1(Line &x) const {
#pragma unroll
    for (int e = 0; e < SIDE; e++) {
      const uint4 four = level_1[e / 4 * THREADS];
      const Word both = e % 4 == 0 ? four.x : e % 4 == 1 ? four.y : e % 4 == 2 ? four.z : four.w;
      x[e] = column_point(e, both, shift_of(1) - 8, both, shift_of(1) + 8);
    }
    split_column(x);
  }
};

// The pointwise stage of the external product. Lane 4c + p gives polynomial p of ciphertext c, and
// gets output p. The MMA's 16 rows are the ciphertexts' real parts, then their imaginary parts. Its
// 8 columns are both parts of each output.
__device__ inline Complex times_key(Complex x, double key) {
  double re_re, re_im, im_re, im_im;
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
      : "=d"(re_re), "=d"(re_im), "=d"(im_re), "=d"(im_im)
      : "d"(x.re), "d"(x.im), "d"(key), "d"(0.0));
  return {re_re - im_im, re_im + im_re};
}

struct Row {
  Complex *points;
  const Subtree<SIDE_BITS> *tree;
  int index;

  __device__ void split_and_multiply(Line &x, const double2 *level_key) const {
    const double2 *pairs = level_key + (index * SIDE / 2 * 32 + threadIdx.x % 32);
    Complex key[SIDE / 2];
#pragma unroll
    for (int pair = 0; pair < SIDE / 2; pair++) key[pair] = load_key(pairs + pair * 32);
    split(x, *tree);
#pragma unroll
    for (int e = 0; e < SIDE; e++) x[e] = times_key(x[e], e % 2 ? key[e / 2].im : key[e / 2].re);
  }
};

__device__ inline void add(Line &sums, const Line &x) {
#pragma unroll
  for (int e = 0; e < SIDE; e++) sums[e] = sums[e] + x[e];
}

// A compiler fence for `x`. Without it, the compiler merges phases whose lines do not fit in the
// registers together.
__device__ inline void pin(Line &x) {
#pragma unroll
  for (int e = 0; e < SIDE; e++) asm volatile("" : "+d"(x[e].re), "+d"(x[e].im));
}

// A scheduling fence for ptxas, which cannot know that this loop never repeats.
__device__ inline void end_phase() {
  unsigned lanes;
  do asm volatile("activemask.b32 %0;" : "=r"(lanes)::"memory");
  while (lanes == 0);
}

// Two warps share each FP64 unit. Staggering their loads lets one compute while the other loads.
template <int BARRIER, class Loads> __device__ inline void in_two_shifts(int warp, Loads loads) {
  if (warp >= WARPS / 2) asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
  loads();
  if (warp < WARPS / 2) asm volatile("bar.arrive %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory");
}

// The key is larger than the L2 cache, so adjacent blocks share the prefetching of the next step.
__device__ inline void prefetch(const double2 *step_key) {
  constexpr int LINE = 128 / sizeof(double2), SHARES = STEP_KEY / LINE / THREADS;
  const double2 *line = step_key + (blockIdx.x % SHARES * THREADS + threadIdx.x) * LINE;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

struct Worker {
  Shared &shared;
  int warp;
  Column columns[LINES];
  Row rows[LINES];

  // Adds the previous step's external product to the accumulator, decomposes it for this step, and
  // stores the transformed columns of level 0.
  __device__ void begin_cmux(int power) const {
    Line x;
    Words words;
    in_two_shifts<1>(warp, [&] { load<SIDE>(x, columns[0].points); });
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      if (line) load<SIDE>(x, columns[line].points);
      columns[line].add_product(x, words);
      columns[line].decompose(words, power);
      columns[line].split_level_0(words, x);
      store<SIDE>(x, columns[line].points);
    }
    shared.level_0_stored.arrive();
  }

  // Each wait follows work that does not depend on it, so warps need not run in lockstep.
  __device__ void multiply_by_ggsw(const double2 *key, int step) const {
    Line x, sums[LINES];
    columns[0].split_level_1(x);
    pin(x);

    shared.level_0_stored.wait(step);
    in_two_shifts<2>(warp, [&] { load<1>(sums[0], rows[0].points); });
    load<1>(sums[1], rows[1].points);
    shared.level_0_loaded.arrive();
    end_phase();
    rows[0].split_and_multiply(sums[0], key);
    pin(sums[0]);

    shared.level_0_loaded.wait(step);
    store<SIDE>(x, columns[0].points);
    end_phase();
    columns[1].split_level_1(x);
    store<SIDE>(x, columns[1].points);
    shared.level_1_stored.arrive();
    pin(sums[1]);
    rows[1].split_and_multiply(sums[1], key);
    pin(sums[1]);

    shared.level_1_stored.wait(step);
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      load<1>(x, rows[line].points);
      rows[line].split_and_multiply(x, key + LEVEL_KEY);
      add(sums[line], x);
    }
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      if (line) end_phase();
      store_inverse_row(sums[line], rows[line].index, rows[line].points);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) rotate(const Rotation job) {
  extern __shared__ Complex memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  // The reduction tells the compiler that `warp` is uniform, which frees registers.
  const int warp = __reduce_max_sync(~0u, threadIdx.x / 32), lane = threadIdx.x % 32;
  const int half = lane / SIDE, place = lane % SIDE, index = blockIdx.x * WARPS + warp;
  const Word *ciphertext = job.ciphertext(index);

  Worker worker = {shared, warp};
#pragma unroll
  for (int line = 0; line < LINES; line++) {
    const int polynomial = 2 * line + half, row = LINES * warp + line;
    const Column column = worker.columns[line] = {
        &shared.accumulators[warp][line][0][half],
        &shared.squares[POLYNOMIALS * warp + polynomial][place],
        &shared.level_1[line][0][threadIdx.x], place};
    worker.rows[line] = {&shared.squares[lane][row * SIDE], &shared.row_trees[row], row};
    for (int j = place; j < SIZE; j += SIDE)
      column.coefficient(j) = initial_coefficient(polynomial, j, ciphertext[job.steps]);
    store<SIDE>({}, column.points);  // the first step has no earlier product to add
  }
  if (threadIdx.x < SIDE) shared.row_trees[threadIdx.x].load(SIDE + threadIdx.x);
  if (threadIdx.x == 0) {
    shared.level_0_stored.initialize(THREADS);
    shared.level_0_loaded.initialize(THREADS);
    shared.level_1_stored.initialize(THREADS);
    shared.products_stored.initialize(THREADS);
  }
  __syncthreads();

#pragma unroll 1
  for (int step = 0; step < job.steps; step++) {
    worker.begin_cmux(modulus_switch(ciphertext[step]));
    const double2 *key = job.key + size_t(step) * STEP_KEY;
    if (step + 1 < job.steps) prefetch(key + STEP_KEY);
    worker.multiply_by_ggsw(key, step);
    // racecheck loses track of a __syncthreads among the named barriers of `in_two_shifts`.
    shared.products_stored.arrive();
    shared.products_stored.wait(step);
  }

  if (index >= job.count) return;
#pragma unroll
  for (int line = 0; line < LINES; line++) {
    const Column &column = worker.columns[line];
    Word *result = job.accumulators + (size_t(index) * POLYNOMIALS + 2 * line + half) * SIZE;
    Line x;
    Words words;
    load<SIDE>(x, column.points);
    column.add_product(x, words);
#pragma unroll
    for (int e = 0; e < COLUMN_WORDS; e++) result[column.index(e)] = words[e];
  }
}

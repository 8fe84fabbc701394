// Blind rotation for the least latency, on the FP64 tensor cores of compute capability 9.0 and
// 10.0. As in blind_rotate_cluster.cu, a cluster of k + 1 blocks rotates one accumulator, and each
// block keeps one polynomial. On an H100 it takes batches of up to 66, or 88 with LOW_FAILURE.
//
// Each step is a CMUX. For its external product, a group of 64 threads for each level holds the
// polynomial in registers, decomposes it, and does the first stages of the FFT. Those leave rings
// of 64 points (fft_ring.cuh). Each warp then takes one ring of all levels: it finishes their FFTs,
// multiplies them by the GGSW ciphertext, and exchanges the products with the same warp of the
// other blocks. Inboxes are double-buffered. Two are enough, because no warp can finish a step
// before those other warps have begun it.
//
// The key is [step, POLYNOMIALS, LEVELS, output, RINGS, 2, lane]. Output 0 is the block's own, and
// the others follow it around the cluster.
//
// The kernel is bound by latency. On an H100 a step takes about 2,200 cycles:
// - 35% for the rings' forward FFTs and the products;
// - 20% waiting for the 12 KB that each block sends to the others;
// - 45% for the inverse FFT, and for joining and splitting the rings.
// Reading the key costs about 1%, as long as the loop has no other global load. Hopper's
// asynchronous copies gain nothing, for the key or for the products. Several ciphertexts for a
// cluster gain under 10% at the default parameters.
#include "cluster.cuh"
#include "fft_ring.cuh"

constexpr int THREADS = 32 * RINGS, HELD = SIZE / RING_POINTS;
constexpr int BLOCK_KEY_POINTS = LEVELS * POLYNOMIALS * POINTS;
static_assert(THREADS >= LEVELS * RING_POINTS);

using Spectra = Complex[LEVELS][RINGS][RING_POINTS];
using Inbox = Complex[POLYNOMIALS - 1][2][32];
using KeyShare = Pair[POLYNOMIALS][LEVELS];

struct Shared {
  Spectra spectra;
  Inbox inboxes[2][RINGS];
  Word rotated[LEVELS][SIZE];  // the polynomial times the step's power of X, for each group
  Barrier arrivals[2][RINGS];
  // The modulus-switched ciphertext. It is in shared memory because a warp that waits for any
  // global load would wait for the next key too. The last entry is the body's, and feeds a rotation
  // whose result is never read.
  unsigned short powers[MAX_POWERS];
};
static_assert(SHARED_BYTES == sizeof(Shared));

// A swizzle: eight adjacent threads use all banks, whether they read a row or a column.
__device__ inline int slot_of(int row, int column) { return row * SIDE + (row ^ column); }

// One thread's share of the polynomial: every 64th coefficient, and so one point of each ring.
struct Coefficients {
  const int level = pinned(threadIdx.x / RING_POINTS), thread = pinned(threadIdx.x % RING_POINTS);
  const int slot = pinned(slot_of(thread / SIDE, thread % SIDE));
  Subtree<RING_BITS> tree;
  Word held[HELD];

  __device__ Coefficients(int polynomial, Word body) {
    tree.load(1);
#pragma unroll
    for (int e = 0; e < HELD; e++) held[e] = initial_coefficient(polynomial, index(e), body);
  }

  __device__ bool works() const { return THREADS == LEVELS * RING_POINTS || level < LEVELS; }
  __device__ int index(int e) const { return thread + e * RING_POINTS; }

  __device__ void multiply_by_monomial(int power, Shared &shared) const {
#pragma unroll
    for (int e = 0; e < HELD; e++)
      shared.rotated[level][(index(e) + power) & (SIZE - 1)] = wrapped(held[e], index(e) + power);
  }

  __device__ void split_digits(Shared &shared) const {
    auto digit = [&](int e) {
      return digit_at(digits_of(shared.rotated[level][index(e)] - held[e]), shift_of(level));
    };
    Complex x[RINGS];
#pragma unroll
    for (int ring = 0; ring < RINGS; ring++) x[ring] = {digit(ring), digit(ring + RINGS)};
    split(x, tree);
#pragma unroll
    for (int ring = 0; ring < RINGS; ring++) shared.spectra[level][ring][slot] = x[ring];
  }

  __device__ void add_joined(const Shared &shared) {
    Complex x[RINGS];
#pragma unroll
    for (int ring = 0; ring < RINGS; ring++) x[ring] = shared.spectra[0][ring][slot];
    join(x, tree);
#pragma unroll
    for (int ring = 0; ring < RINGS; ring++) {
      held[ring] += nearest_word(x[ring].re);
      held[ring + RINGS] += nearest_word(x[ring].im);
    }
  }
};

// Relaxed loads stay where they are written. The compiler would move those of `load_key` ahead of
// the sends, and delay them.
__device__ inline void load_share(KeyShare &key, const double2 *own) {
#pragma unroll
  for (int ahead = POLYNOMIALS - 1; ahead >= 0; ahead--)
#pragma unroll
    for (int level = 0; level < LEVELS; level++)
#pragma unroll
      for (int e = 0; e < 2; e++)
        asm volatile("ld.relaxed.gpu.global.L1::no_allocate.v2.f64 {%0, %1}, [%2];"
                     : "=d"(key[ahead][level][e].re), "=d"(key[ahead][level][e].im)
                     : "l"(own + (level * POLYNOMIALS + ahead) * POINTS + 32 * e)
                     : "memory");
}

// One lane of the warp that transforms, multiplies and exchanges a ring.
struct RingLane {
  const int ring = pinned(threadIdx.x / 32), lane = pinned(threadIdx.x % 32);
  const RingTransform transform{ring};
  int straight[2], crossed[2];  // the slots of its pair, and of the transposed square's
  Neighbour neighbours[POLYNOMIALS];

  __device__ RingLane(int rank, const Shared &shared) {
#pragma unroll
    for (int e = 0; e < 2; e++) {
      straight[e] = pinned(slot_of(own_row(), column_of(e)));
      crossed[e] = pinned(slot_of(column_of(e), own_row()));
    }
#pragma unroll
    for (int ahead = 1; ahead < POLYNOMIALS; ahead++)
      neighbours[ahead] = {pinned(Neighbour::at((rank + ahead) % POLYNOMIALS, &shared).distance)};
  }

  // `sums` is left with the products that the block keeps.
  __device__ void multiply_and_send(const KeyShare &key, Shared &shared, int step,
                                    Pair &sums) const {
    Inbox &inbox = shared.inboxes[step % 2][ring];
    Barrier &arrivals = shared.arrivals[step % 2][ring];
    Pair x[LEVELS];
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
#pragma unroll
      for (int e = 0; e < 2; e++) x[level][e] = shared.spectra[level][ring][crossed[e]];
      transform.forward(x[level]);
    }
#pragma unroll
    for (int ahead = POLYNOMIALS - 1; ahead >= 0; ahead--) {
#pragma unroll
      for (int e = 0; e < 2; e++) {
        sums[e] = x[0][e] * key[ahead][0][e];
#pragma unroll
        for (int level = 1; level < LEVELS; level++)
          sums[e] = multiply_add(x[level][e], key[ahead][level][e], sums[e]);
        if (ahead) neighbours[ahead].send(sums[e], inbox[ahead - 1][e][lane], arrivals);
      }
      // The compiler moves nothing across a profiler event. Without one, it would put all the sends
      // last.
      if (ahead) asm volatile("pmevent 0;");
    }
    if (lane == 0) arrivals.arrive_expecting(sizeof(Inbox));
  }

  __device__ void add_received(Shared &shared, int step, Pair &sums) const {
    shared.arrivals[step % 2][ring].wait_for_cluster(step / 2);
#pragma unroll
    for (const auto &products : shared.inboxes[step % 2][ring])
#pragma unroll
      for (int e = 0; e < 2; e++) sums[e] = sums[e] + products[e][lane];
  }

  __device__ void invert(Pair &sums, Shared &shared) const {
    transform.inverse(sums);
#pragma unroll
    for (int e = 0; e < 2; e++) shared.spectra[0][ring][straight[e]] = sums[e];
  }
};

extern "C" __global__ void __cluster_dims__(POLYNOMIALS, 1, 1) __launch_bounds__(THREADS, 1)
    rotate(const Rotation job) {
  extern __shared__ Complex memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  const int rank = blockIdx.x % POLYNOMIALS;
  const Word *ciphertext = job.ciphertext(blockIdx.x / POLYNOMIALS);
  Coefficients coefficients(rank, ciphertext[job.steps]);
  const RingLane ring_lane(rank, shared);

  if (coefficients.works())
    coefficients.multiply_by_monomial(modulus_switch(ciphertext[0]), shared);
  for (int step = threadIdx.x; step <= job.steps; step += THREADS)
    shared.powers[step] = modulus_switch(ciphertext[step]);
  // Each barrier gets an instruction of its own, since compute-sanitizer counts barriers that way.
  if (threadIdx.x == 0)
#pragma unroll
    for (int n = 0; n < 2 * RINGS; n++) shared.arrivals[n / RINGS][n % RINGS].initialize(1);
  synchronize_cluster();

  const double2 *share =
      job.key + pinned(rank * BLOCK_KEY_POINTS + ring_lane.ring * RING_POINTS + ring_lane.lane);
  KeyShare key;
  load_share(key, share);
#pragma unroll 1
  for (int step = 0; step < job.steps; step++) {
    if (coefficients.works()) coefficients.split_digits(shared);
    __syncthreads();

    Pair sums;
    ring_lane.multiply_and_send(key, shared, step, sums);
    const int next_power = shared.powers[step + 1];
    if (step + 1 < job.steps) share += POLYNOMIALS * BLOCK_KEY_POINTS;
    ring_lane.add_received(shared, step, sums);
    load_share(key, share);
    ring_lane.invert(sums, shared);
    __syncthreads();

    if (coefficients.works()) {
      coefficients.add_joined(shared);
      coefficients.multiply_by_monomial(next_power, shared);
    }
    __syncthreads();
  }
  if (coefficients.level == 0)
#pragma unroll
    for (int e = 0; e < HELD; e++)
      job.accumulators[size_t(blockIdx.x) * SIZE + coefficients.index(e)] = coefficients.held[e];
  synchronize_cluster();  // no block may exit while its stores are in flight
}

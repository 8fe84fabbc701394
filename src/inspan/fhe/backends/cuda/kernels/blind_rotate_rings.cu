// Blind rotation in the least time, on FP64 tensor cores. As in blind_rotate_cluster.cu, a cluster turns
// one accumulator, and each of its blocks keeps one polynomial.
//
// A team of 64 threads for each level holds the polynomial in registers, and does the first stages
// of the transform. Each warp then takes one ring of all levels: it finishes their transforms,
// multiplies them by the key, and trades the products with the same warp of the other blocks.
// Inboxes alternate between steps, since no warp can finish a step before those have begun it.
//
// The key is [step, POLYNOMIALS, LEVELS, output, RINGS, 2, lane]. Output 0 is the block's own, and
// the others follow it around the cluster.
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
  Word turned[LEVELS][SIZE];  // the polynomial times the step's power of X, for each team
  Barrier arrivals[2][RINGS];
  // Here, because a warp that waits for any global load would wait for the next key too. The last
  // is the body's, for a turn that nobody reads.
  unsigned short powers[MAX_POWERS];
};
static_assert(SHARED_BYTES == sizeof(Shared));

// Along a row or down a column, this spreads eight neighbouring threads over all banks.
__device__ inline int slot_of(int row, int column) { return row * SIDE + (row ^ column); }

// A member of a team. It holds every 64th coefficient, and so one point of each ring.
struct Holder {
  const int level = pinned(threadIdx.x / RING_POINTS), member = pinned(threadIdx.x % RING_POINTS);
  const int slot = pinned(slot_of(member / SIDE, member % SIDE));
  Subtree<RING_BITS> tree;
  Word held[HELD];

  __device__ Holder(int polynomial, Word body) {
    tree.load(1);
#pragma unroll
    for (int e = 0; e < HELD; e++) held[e] = first_coefficient(polynomial, index(e), body);
  }

  __device__ bool works() const { return THREADS == LEVELS * RING_POINTS || level < LEVELS; }
  __device__ int index(int e) const { return member + e * RING_POINTS; }

  __device__ void turn(int power, Shared &shared) const {
#pragma unroll
    for (int e = 0; e < HELD; e++)
      shared.turned[level][(index(e) + power) & (SIZE - 1)] = wrapped(held[e], index(e) + power);
  }

  __device__ void split_digits(Shared &shared) const {
    auto digit = [&](int e) {
      return digit_at(digits_of(shared.turned[level][index(e)] - held[e]), shift_of(level));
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

// A lane of the warp that has one ring.
struct Trader {
  const int ring = pinned(threadIdx.x / 32), lane = pinned(threadIdx.x % 32);
  const RingTransform transform{ring};
  int straight[2], crossed[2];  // the slots of its pair, and of the transposed square's
  Neighbour neighbours[POLYNOMIALS];

  __device__ Trader(int rank, const Shared &shared) {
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
      // The compiler moves nothing across a profiler's event. Without one, all sends come last.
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
  const Word *sample = job.sample(blockIdx.x / POLYNOMIALS);
  Holder holder(rank, sample[job.steps]);
  const Trader trader(rank, shared);

  if (holder.works()) holder.turn(power_of(sample[0]), shared);
  for (int step = threadIdx.x; step <= job.steps; step += THREADS)
    shared.powers[step] = power_of(sample[step]);
  // One instruction for each barrier, since compute-sanitizer takes their number from that.
  if (threadIdx.x == 0)
#pragma unroll
    for (int n = 0; n < 2 * RINGS; n++) shared.arrivals[n / RINGS][n % RINGS].initialize(1);
  synchronize_cluster();

  const double2 *share =
      job.key + pinned(rank * BLOCK_KEY_POINTS + trader.ring * RING_POINTS + trader.lane);
  KeyShare key;
  load_share(key, share);
#pragma unroll 1
  for (int step = 0; step < job.steps; step++) {
    if (holder.works()) holder.split_digits(shared);
    __syncthreads();

    Pair sums;
    trader.multiply_and_send(key, shared, step, sums);
    const int next_power = shared.powers[step + 1];
    if (step + 1 < job.steps) share += POLYNOMIALS * BLOCK_KEY_POINTS;
    trader.add_received(shared, step, sums);
    load_share(key, share);
    trader.invert(sums, shared);
    __syncthreads();

    if (holder.works()) {
      holder.add_joined(shared);
      holder.turn(next_power, shared);
    }
    __syncthreads();
  }
  if (holder.level == 0)
#pragma unroll
    for (int e = 0; e < HELD; e++)
      job.accumulators[size_t(blockIdx.x) * SIZE + holder.index(e)] = holder.held[e];
  synchronize_cluster();  // no block may leave while its products are on their way
}

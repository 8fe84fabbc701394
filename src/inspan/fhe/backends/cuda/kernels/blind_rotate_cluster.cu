// Blind rotation in the least time, on cards with clusters but no fast FP64 tensor cores: a cluster
// turns one accumulator, and each of its blocks keeps one polynomial.
//
// A block transforms its levels, multiplies them by its rows of the key, and sends each product to
// the block that keeps that output. Inboxes alternate between steps. That is enough, because no
// block can finish a step before all others have begun it.
//
// The key is [step, POLYNOMIALS, LEVELS, output, POINTS].
#include "cluster.cuh"
#include "fft_group.cuh"

constexpr int THREADS = LEVELS * TEAM_THREADS;
constexpr int SHARE = POINTS / THREADS;  // the points that a thread multiplies

struct Shared {
  Complex spectra[LEVELS][POINTS];
  Complex inboxes[2][POLYNOMIALS][POINTS];
  Word polynomial[SIZE];
  Barrier arrivals[2];
};
static_assert(SHARED_BYTES == sizeof(Shared));

// Output 0 is the block's own, and the others follow it around the cluster.
using KeyShare = Complex[POLYNOMIALS][SHARE][LEVELS];

__device__ inline void load_share(KeyShare &key, const double2 *whole, int step, int rank) {
  const double2 *rows = whole + (size_t(step) * POLYNOMIALS + rank) * LEVELS * POLYNOMIALS * POINTS;
#pragma unroll
  for (int ahead = 0; ahead < POLYNOMIALS; ahead++) {
    const double2 *column = rows + (rank + ahead) % POLYNOMIALS * POINTS + threadIdx.x;
#pragma unroll
    for (int part = 0; part < SHARE; part++)
#pragma unroll
      for (int level = 0; level < LEVELS; level++)
        key[ahead][part][level] = load_key(column + level * POLYNOMIALS * POINTS + part * THREADS);
  }
}

__device__ inline void multiply_and_send(const KeyShare &key, Shared &shared, int turn, int rank) {
#pragma unroll
  for (int part = 0; part < SHARE; part++) {
    const int slot = slot_of(threadIdx.x + part * THREADS);
    Complex values[LEVELS];
#pragma unroll
    for (int level = 0; level < LEVELS; level++) values[level] = shared.spectra[level][slot];
#pragma unroll
    for (int ahead = POLYNOMIALS - 1; ahead >= 0; ahead--) {
      Complex sum = values[0] * key[ahead][part][0];
#pragma unroll
      for (int level = 1; level < LEVELS; level++)
        sum = multiply_add(values[level], key[ahead][part][level], sum);
      Complex &place = shared.inboxes[turn][ahead][slot];
      if (ahead)
        Neighbour::at((rank + ahead) % POLYNOMIALS, &shared)
            .send(sum, place, shared.arrivals[turn]);
      else
        place = sum;
    }
  }
}

__device__ inline void add_up(const Team &team, Complex (*inbox)[POINTS], Team::Points &sums) {
  team.load(sums, inbox[0]);
#pragma unroll
  for (int behind = 1; behind < POLYNOMIALS; behind++) {
    Team::Points products;
    team.load(products, inbox[behind]);
#pragma unroll
    for (int e = 0; e < HELD; e++) sums[e] = sums[e] + products[e];
  }
}

extern "C" __global__ void __cluster_dims__(POLYNOMIALS, 1, 1) __launch_bounds__(THREADS, 1)
    rotate(const Rotation job) {
  extern __shared__ Complex memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  const Team team;
  const int rank = blockIdx.x % POLYNOMIALS;
  const Word *sample = job.sample(blockIdx.x / POLYNOMIALS);

  for (int j = threadIdx.x; j < SIZE; j += THREADS)
    shared.polynomial[j] = first_coefficient(rank, j, sample[job.steps]);
  if (threadIdx.x == 0)
    for (Barrier &arrivals : shared.arrivals) arrivals.initialize(1);
  synchronize_cluster();

  KeyShare key;
  load_share(key, job.key, 0, rank);
  Word word = sample[0];
  for (int step = 0; step < job.steps; step++) {
    const int power = power_of(word), turn = step % 2;
    word = sample[step + 1];
    if (threadIdx.x == THREADS - 1)
      shared.arrivals[turn].arrive_expecting((POLYNOMIALS - 1) * POINTS * sizeof(Complex));
    team.forward(shared.polynomial, power, team.index, shared.spectra[team.index]);
    __syncthreads();

    multiply_and_send(key, shared, turn, rank);
    __syncthreads();
    load_share(key, job.key, min(step + 1, job.steps - 1), rank);

    Team::Points sums = {};
    if (team.index == 0) {
      shared.arrivals[turn].wait_for_cluster(step / 2);
      add_up(team, shared.inboxes[turn], sums);
    }
    team.add_inverse(sums, shared.spectra[0], shared.polynomial, team.index == 0);
    __syncthreads();
  }
  for (int j = threadIdx.x; j < SIZE; j += THREADS)
    job.accumulators[size_t(blockIdx.x) * SIZE + j] = shared.polynomial[j];
  synchronize_cluster();  // no block may leave while its products are on their way
}

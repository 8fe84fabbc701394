// Blind rotation for the least latency, on cards with thread block clusters but no fast FP64 tensor
// cores, which are those after compute capability 10.0. There butterflies beat the matrix products
// of blind_rotate_rings.cu, since they take fewer operations.
//
// A cluster of k + 1 blocks rotates one accumulator, and each block keeps one of its polynomials.
// For the external product of each CMUX, a block decomposes and transforms its polynomial,
// multiplies the levels by its rows of the GGSW ciphertext, and sends each product to the block
// that keeps that output. Inboxes are double-buffered. Two are enough, because no block can finish
// a step before all the others have begun it.
//
// The key is [step, POLYNOMIALS, LEVELS, output, POINTS].
#include "cluster.cuh"
#include "fft_group.cuh"

constexpr int THREADS = LEVELS * GROUP_THREADS;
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

__device__ inline void multiply_and_send(const KeyShare &key, Shared &shared, int parity,
                                         int rank) {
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
      Complex &place = shared.inboxes[parity][ahead][slot];
      if (ahead)
        Neighbour::at((rank + ahead) % POLYNOMIALS, &shared)
            .send(sum, place, shared.arrivals[parity]);
      else
        place = sum;
    }
  }
}

__device__ inline void add_up(const FftGroup &group, Complex (*inbox)[POINTS],
                              FftGroup::Points &sums) {
  group.load(sums, inbox[0]);
#pragma unroll
  for (int behind = 1; behind < POLYNOMIALS; behind++) {
    FftGroup::Points products;
    group.load(products, inbox[behind]);
#pragma unroll
    for (int e = 0; e < HELD; e++) sums[e] = sums[e] + products[e];
  }
}

extern "C" __global__ void __cluster_dims__(POLYNOMIALS, 1, 1) __launch_bounds__(THREADS, 1)
    rotate(const Rotation job) {
  extern __shared__ Complex memory[];
  Shared &shared = *reinterpret_cast<Shared *>(memory);
  const FftGroup group;
  const int rank = blockIdx.x % POLYNOMIALS;
  const Word *ciphertext = job.ciphertext(blockIdx.x / POLYNOMIALS);

  for (int j = threadIdx.x; j < SIZE; j += THREADS)
    shared.polynomial[j] = initial_coefficient(rank, j, ciphertext[job.steps]);
  if (threadIdx.x == 0)
    for (Barrier &arrivals : shared.arrivals) arrivals.initialize(1);
  synchronize_cluster();

  KeyShare key;
  load_share(key, job.key, 0, rank);
  Word word = ciphertext[0];
  for (int step = 0; step < job.steps; step++) {
    const int power = modulus_switch(word), parity = step % 2;
    word = ciphertext[step + 1];
    if (threadIdx.x == THREADS - 1)
      shared.arrivals[parity].arrive_expecting((POLYNOMIALS - 1) * POINTS * sizeof(Complex));
    group.forward(shared.polynomial, power, group.index, shared.spectra[group.index]);
    __syncthreads();

    multiply_and_send(key, shared, parity, rank);
    __syncthreads();
    load_share(key, job.key, min(step + 1, job.steps - 1), rank);

    FftGroup::Points sums = {};
    if (group.index == 0) {
      shared.arrivals[parity].wait_for_cluster(step / 2);
      add_up(group, shared.inboxes[parity], sums);
    }
    group.add_inverse(sums, shared.spectra[0], shared.polynomial, group.index == 0);
    __syncthreads();
  }
  for (int j = threadIdx.x; j < SIZE; j += THREADS)
    job.accumulators[size_t(blockIdx.x) * SIZE + j] = shared.polynomial[j];
  synchronize_cluster();  // no block may exit while its stores are in flight
}

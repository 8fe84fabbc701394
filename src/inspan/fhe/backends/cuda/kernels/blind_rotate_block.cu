// Blind rotation for any card. A block rotates CIPHERTEXTS accumulators, which share each read of
// the bootstrap key. That is one, two or four for an SM, as shared memory allows. Turing has room
// for one and later GeForce cards for two, or with LOW_FAILURE for one.
//
// Each step is a CMUX, whose external product has three phases between block barriers: the gadget
// decomposition with the forward FFTs, `multiply_by_ggsw`, and the inverse FFTs. There is one
// FftGroup for each polynomial, or for less latency, one for each of its levels.
//
// Shared memory holds spectra [CIPHERTEXTS, POLYNOMIALS, LEVELS, POINTS], then the accumulators.
// The key is [step, POLYNOMIALS, LEVELS, output, POINTS].
#include "fft_group.cuh"

constexpr int THREADS = GROUPS * GROUP_THREADS;
constexpr int ROWS = POLYNOMIALS * LEVELS;
constexpr int OWNERS = CIPHERTEXTS * POLYNOMIALS;  // the groups that do inverse transforms
constexpr int PITCH = SIZE + 16;               // so two groups in a warp use different banks
constexpr bool HAS_SPARE_REGISTERS = HELD_BITS < 4 && THREADS <= 256;

static_assert(GROUPS == OWNERS || (GROUPS == OWNERS * LEVELS && GROUP_THREADS <= 32));
static_assert(OWNERS * GROUP_THREADS % 32 == 0, "a warp's groups go through barriers together");
static_assert(SHARED_BYTES == OWNERS * (LEVELS * POINTS * sizeof(Complex) + PITCH * sizeof(Word)));

using KeyPoint = Complex[ROWS][POLYNOMIALS];

__device__ inline void load_point(KeyPoint &key, const double2 *step_key, int point) {
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int output = 0; output < POLYNOMIALS; output++)
      key[row][output] = load_key(step_key + (row * POLYNOMIALS + output) * POINTS + point);
}

// The pointwise stage of the external product. Each output replaces level 0 of its polynomial.
__device__ inline void multiply_by_ggsw(const KeyPoint &key, Complex *spectra, int point) {
#pragma unroll
  for (int ciphertext = 0; ciphertext < CIPHERTEXTS; ciphertext++) {
    Complex *values = spectra + ciphertext * ROWS * POINTS + slot_of(point);
    Complex sums[POLYNOMIALS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const Complex value = values[row * POINTS];
#pragma unroll
      for (int output = 0; output < POLYNOMIALS; output++)
        sums[output] = multiply_add(value, key[row][output], sums[output]);
    }
#pragma unroll
    for (int output = 0; output < POLYNOMIALS; output++)
      values[output * LEVELS * POINTS] = sums[output];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) rotate(const Rotation job) {
  extern __shared__ Complex spectra[];
  const FftGroup group;
  const int owner = group.index % OWNERS, index = blockIdx.x * CIPHERTEXTS + owner / POLYNOMIALS;
  const bool is_owner = GROUPS == OWNERS || group.index < OWNERS;
  const Word *ciphertext = job.ciphertext(index);
  Word *polynomial = reinterpret_cast<Word *>(spectra + OWNERS * LEVELS * POINTS) + owner * PITCH;
  Complex *levels = spectra + owner * LEVELS * POINTS;

  if (is_owner)
    for (int j = group.thread; j < SIZE; j += GROUP_THREADS)
      polynomial[j] = initial_coefficient(owner % POLYNOMIALS, j, ciphertext[job.steps]);
  Word word = ciphertext[0];
  for (int step = 0; step < job.steps; step++) {
    const double2 *step_key = job.key + size_t(step) * ROWS * POLYNOMIALS * POINTS;
    const int power = modulus_switch(word), first_point = threadIdx.x % POINTS;
    word = ciphertext[step + 1];
    KeyPoint key;
    if (HAS_SPARE_REGISTERS) load_point(key, step_key, first_point);
    __syncthreads();

#pragma unroll 1
    for (int level = group.index / OWNERS; level < LEVELS; level += GROUPS / OWNERS)
      group.forward(polynomial, power, level, levels + level * POINTS);
    if (!HAS_SPARE_REGISTERS) load_point(key, step_key, first_point);
    __syncthreads();

#pragma unroll 1
    for (int point = threadIdx.x; point < POINTS; point += THREADS) {
      multiply_by_ggsw(key, spectra, point);
      if (THREADS < POINTS && point + THREADS < POINTS) load_point(key, step_key, point + THREADS);
    }
    __syncthreads();

    if (is_owner) {
      FftGroup::Points x;
      group.load(x, levels);
      group.add_inverse(x, levels, polynomial, true);
    }
  }
  if (is_owner && index < job.count)  // a thread reads only what it wrote itself
    for (int j = group.thread; j < SIZE; j += GROUP_THREADS)
      job.accumulators[(size_t(blockIdx.x) * OWNERS + owner) * SIZE + j] = polynomial[j];
}

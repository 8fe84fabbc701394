// Blind rotation for any card. A block's SAMPLES accumulators share each read of the key.
//
// Shared memory holds spectra [SAMPLES, POLYNOMIALS, LEVELS, POINTS], then the accumulators.
// The key is [step, POLYNOMIALS, LEVELS, output, POINTS].
//
// There is one of the TEAMS for each polynomial, or for less latency, for each of its levels.
#include "fft_group.cuh"

constexpr int THREADS = TEAMS * TEAM_THREADS;
constexpr int ROWS = POLYNOMIALS * LEVELS;
constexpr int OWNERS = SAMPLES * POLYNOMIALS;  // the teams that do inverse transforms
constexpr int PITCH = SIZE + 16;               // two teams in a warp then use different banks
constexpr bool HAS_SPARE_REGISTERS = HELD_BITS < 4 && THREADS <= 256;

static_assert(TEAMS == OWNERS || (TEAMS == OWNERS * LEVELS && TEAM_THREADS <= 32));
static_assert(OWNERS * TEAM_THREADS % 32 == 0, "a warp's teams go through barriers together");
static_assert(SHARED_BYTES == OWNERS * (LEVELS * POINTS * sizeof(Complex) + PITCH * sizeof(Word)));

using KeyPoint = Complex[ROWS][POLYNOMIALS];

__device__ inline void load_point(KeyPoint &key, const double2 *step_key, int point) {
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int output = 0; output < POLYNOMIALS; output++)
      key[row][output] = load_key(step_key + (row * POLYNOMIALS + output) * POINTS + point);
}

// Each product replaces level 0 of its polynomial.
__device__ inline void multiply(const KeyPoint &key, Complex *spectra, int point) {
#pragma unroll
  for (int sample = 0; sample < SAMPLES; sample++) {
    Complex *values = spectra + sample * ROWS * POINTS + slot_of(point);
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
  const Team team;
  const int owner = team.index % OWNERS, index = blockIdx.x * SAMPLES + owner / POLYNOMIALS;
  const bool is_owner = TEAMS == OWNERS || team.index < OWNERS;
  const Word *sample = job.sample(index);
  Word *polynomial = reinterpret_cast<Word *>(spectra + OWNERS * LEVELS * POINTS) + owner * PITCH;
  Complex *levels = spectra + owner * LEVELS * POINTS;

  if (is_owner)
    for (int j = team.member; j < SIZE; j += TEAM_THREADS)
      polynomial[j] = first_coefficient(owner % POLYNOMIALS, j, sample[job.steps]);
  Word word = sample[0];
  for (int step = 0; step < job.steps; step++) {
    const double2 *step_key = job.key + size_t(step) * ROWS * POLYNOMIALS * POINTS;
    const int power = power_of(word), first_point = threadIdx.x % POINTS;
    word = sample[step + 1];
    KeyPoint key;
    if (HAS_SPARE_REGISTERS) load_point(key, step_key, first_point);
    __syncthreads();

#pragma unroll 1
    for (int level = team.index / OWNERS; level < LEVELS; level += TEAMS / OWNERS)
      team.forward(polynomial, power, level, levels + level * POINTS);
    if (!HAS_SPARE_REGISTERS) load_point(key, step_key, first_point);
    __syncthreads();

#pragma unroll 1
    for (int point = threadIdx.x; point < POINTS; point += THREADS) {
      multiply(key, spectra, point);
      if (THREADS < POINTS && point + THREADS < POINTS) load_point(key, step_key, point + THREADS);
    }
    __syncthreads();

    if (is_owner) {
      Team::Points x;
      team.load(x, levels);
      team.add_inverse(x, levels, polynomial, true);
    }
  }
  if (is_owner && index < job.count)  // a thread reads only what it wrote itself
    for (int j = team.member; j < SIZE; j += TEAM_THREADS)
      job.accumulators[(size_t(blockIdx.x) * OWNERS + owner) * SIZE + j] = polynomial[j];
}

// The two ends of a key switch. Between them, the digits meet the key's four signed bytes in one
// int8 matrix product, which is exact. Both kernels take a block for each row.
#include "torus.cuh"

constexpr int EXTRACTED = (POLYNOMIALS - 1) * SIZE;

struct KeySwitch {
  const Word *accumulators;  // [terms, count, POLYNOMIALS, SIZE]
  signed char *digits;       // [count and rows of zeros, LEVELS, EXTRACTED]
  const uint4 *products;     // [count, pitch], a sum for each byte of a word of the key
  Word *samples;             // [count, words]
  int terms, count, words, pitch;

  __device__ Word coefficient(int index) const {
    Word sum = 0;
    for (int term = 0; term < terms; term++)
      sum += accumulators[(size_t(term) * count + blockIdx.x) * POLYNOMIALS * SIZE + index];
    return sum;
  }
};

extern "C" __global__ void decompose(const KeySwitch job) {
  signed char *digits = job.digits + size_t(blockIdx.x) * LEVELS * EXTRACTED;
  for (int index = threadIdx.x; index < EXTRACTED; index += blockDim.x) {
    // Word j of the first coefficient's mask is coefficient -j of its polynomial.
    const int j = index % SIZE;
    const int source = index - j + (-j & (SIZE - 1));
    const Word word = blockIdx.x < job.count ? wrapped(job.coefficient(source), -j) : 0;
    const int sign = int(word) < 0 ? -1 : 1;
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
      const int field = field_at(digits_of(sign * word), shift_of(level));
      digits[level * EXTRACTED + index] = sign * (field - (1 << (DIGIT_BITS - 1)));
    }
  }
}

extern "C" __global__ void recombine(const KeySwitch job) {
  for (int index = threadIdx.x; index < job.words; index += blockDim.x) {
    const uint4 sums = job.products[size_t(blockIdx.x) * job.pitch + index];
    Word word = -(sums.x + (sums.y << 8) + (sums.z << 16) + (sums.w << 24));
    if (index == job.words - 1) word += job.coefficient(EXTRACTED) + (job.terms - 1) * EIGHTH;
    job.samples[size_t(blockIdx.x) * job.words + index] = word;
  }
}

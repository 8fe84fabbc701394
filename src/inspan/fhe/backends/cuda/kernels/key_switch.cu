// Sample extraction and the key switch, as the two kernels around one int8 GEMM. `decompose`
// extracts each mask and writes its digits. The GEMM multiplies those by the four signed bytes of
// each key word, which is exact. `recombine` joins the bytes' sums, and adds the body. Both kernels
// take one block for each ciphertext.
#include "torus.cuh"

constexpr int EXTRACTED = (POLYNOMIALS - 1) * SIZE;

struct KeySwitch {
  const Word *accumulators;  // [terms, count, POLYNOMIALS, SIZE]
  signed char *digits;       // [count and rows of zeros, LEVELS, EXTRACTED]
  const uint4 *products;     // [count, pitch], a sum for each byte of a word of the key
  Word *ciphertexts;             // [count, words]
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
    // Sample extraction: word j of the LWE mask is coefficient -j of its GLWE polynomial.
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
    job.ciphertexts[size_t(blockIdx.x) * job.words + index] = word;
  }
}

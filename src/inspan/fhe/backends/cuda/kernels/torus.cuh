// Torus words, the modulus switch, the test polynomial and the gadget decomposition.
//
// The host defines POLYNOMIALS (k + 1), SIZE_BITS (log2 N), and the gadget that the kernel uses:
// DIGIT_BITS, LEVELS and DIGIT_OFFSET.
#pragma once

using Word = unsigned;

constexpr int SIZE = 1 << SIZE_BITS;
constexpr int POINT_BITS = SIZE_BITS - 1, POINTS = 1 << POINT_BITS;
constexpr Word EIGHTH = 1u << 29, BASE = 1u << DIGIT_BITS;

// Adding this leaves the nearest integer in the low bits of a double.
constexpr double ROUNDER = 0x1.8p52;

struct Rotation {
  const Word *ciphertexts;  // [count, steps + 1]
  const double2 *key;   // the bootstrap key's spectrum, in the kernel's own layout
  Word *accumulators;   // [count, POLYNOMIALS, SIZE]
  int count, steps;

  // Indices beyond the batch repeat its last ciphertext, and their results are not stored.
  __device__ const Word *ciphertext(int index) const {
    return ciphertexts + size_t(min(index, count - 1)) * (steps + 1);
  }
};

// Rounds a word to the nearest of the 2N powers of X.
__device__ inline int modulus_switch(Word word) {
  constexpr int DROPPED = 31 - SIZE_BITS;
  return (word + (1u << (DROPPED - 1))) >> DROPPED;
}

// X^N is -1, so a coefficient changes sign each time that it wraps around.
__device__ inline Word wrapped(Word coefficient, int index) {
  return index & SIZE ? -coefficient : coefficient;
}

// The accumulator starts as a trivial GLWE ciphertext of the test polynomial times X^-b. Every
// coefficient of the test polynomial is 1/8.
__device__ inline Word initial_coefficient(int polynomial, int index, Word body) {
  return polynomial == POLYNOMIALS - 1 ? wrapped(EIGHTH, index + modulus_switch(body)) : 0;
}

// Returns a word whose bit fields are the signed digits of `word`, each plus half the base.
__device__ inline Word digits_of(Word word) { return word + Word(DIGIT_OFFSET); }

__device__ inline int shift_of(int level) { return 32 - DIGIT_BITS * (level + 1); }

__device__ inline Word field_at(Word digits, int shift) {
  return digits >> shift & (BASE - 1);
}

// Returns (a - b) / 2^shift in one addition. A conversion would run at a quarter of the rate.
__device__ inline double difference(Word a, Word b, int shift = 0) {
  const int exponent = (1023 + 52 - shift) << 20;
  return __hiloint2double(exponent, a) - __hiloint2double(exponent, b);
}

__device__ inline double digit_at(Word digits, int shift) {
  return difference(field_at(digits, shift), BASE / 2);
}

__device__ inline Word nearest_word(double value) { return __double2loint(value + ROUNDER); }

// Words of the torus, their digits, and the accumulator that a blind rotation turns.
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
  const Word *samples;  // [count, steps + 1]
  const double2 *key;   // in the kernel's own order
  Word *accumulators;   // [count, POLYNOMIALS, SIZE]
  int count, steps;

  // Places beyond the batch repeat its last sample, and are not stored.
  __device__ const Word *sample(int index) const {
    return samples + size_t(min(index, count - 1)) * (steps + 1);
  }
};

// The modulus switch: the nearest of 2N powers of X.
__device__ inline int power_of(Word word) {
  constexpr int DROPPED = 31 - SIZE_BITS;
  return (word + (1u << (DROPPED - 1))) >> DROPPED;
}

// X^N is -1, so a coefficient changes sign each time that it wraps around.
__device__ inline Word wrapped(Word coefficient, int index) {
  return index & SIZE ? -coefficient : coefficient;
}

// The accumulator starts as no mask, and a body of eighths times X^-b.
__device__ inline Word first_coefficient(int polynomial, int index, Word body) {
  return polynomial == POLYNOMIALS - 1 ? wrapped(EIGHTH, index + power_of(body)) : 0;
}

// A word whose fields are the signed digits of `word`, each plus half the base.
__device__ inline Word digits_of(Word word) { return word + Word(DIGIT_OFFSET); }

__device__ inline int shift_of(int level) { return 32 - DIGIT_BITS * (level + 1); }

__device__ inline Word field_at(Word digits, int shift) {
  return digits >> shift & (BASE - 1);
}

// (a - b) / 2^shift in one addition, where a conversion would run at a quarter of the rate.
__device__ inline double difference(Word a, Word b, int shift = 0) {
  const int exponent = (1023 + 52 - shift) << 20;
  return __hiloint2double(exponent, a) - __hiloint2double(exponent, b);
}

__device__ inline double digit_at(Word digits, int shift) {
  return difference(field_at(digits, shift), BASE / 2);
}

__device__ inline Word nearest_word(double value) { return __double2loint(value + ROUNDER); }

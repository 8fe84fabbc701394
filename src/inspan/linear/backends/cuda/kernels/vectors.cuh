// Eight neighbours in a row: what one thread moves at a time.
#pragma once
#include "numeric_types.cuh"

constexpr int OCTET = 8;

struct alignas(16) Octet {
  Pair pairs[OCTET / 2];
};

// The row has `left` elements from `source` on. Zeros stand in for any that it lacks. WHOLE says
// that rows start at multiples of 16 bytes and hold whole octets.
template <bool WHOLE>
__device__ inline Octet load_octet(const Half *source, Index left) {
  Octet octet{};
  if constexpr (WHOLE) {
    if (left > 0) octet = *reinterpret_cast<const Octet *>(source);
  } else {
#pragma unroll
    for (int i = 0; i < OCTET; i++)
      if (i < left) octet.pairs[i / 2] |= Pair(source[i]) << i % 2 * 16;
  }
  return octet;
}

template <bool WHOLE>
__device__ inline void store_octet(Half *target, Index left, const Octet &octet) {
  if constexpr (WHOLE) {
    if (left > 0) *reinterpret_cast<Octet *>(target) = octet;
  } else {
#pragma unroll
    for (int i = 0; i < OCTET; i++)
      if (i < left) target[i] = Half(octet.pairs[i / 2] >> i % 2 * 16);
  }
}

// Vectorised loads and stores: 16 bytes, or eight half-precision numbers, for each thread.
#pragma once
#include "numeric_types.cuh"

constexpr int VECTOR_SIZE = 8;

struct alignas(16) Vector {
  Half2 pairs[VECTOR_SIZE / 2];
};

// The row has `remaining` elements from `source` on, and any past its end read as zero. ALIGNED
// means that rows start at multiples of 16 bytes and hold whole vectors.
template <bool ALIGNED>
__device__ inline Vector load_vector(const Half *source, Index remaining) {
  Vector vector{};
  if constexpr (ALIGNED) {
    if (remaining > 0) vector = *reinterpret_cast<const Vector *>(source);
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i++)
      if (i < remaining) vector.pairs[i / 2] |= Half2(source[i]) << i % 2 * 16;
  }
  return vector;
}

template <bool ALIGNED>
__device__ inline void store_vector(Half *target, Index remaining, const Vector &vector) {
  if constexpr (ALIGNED) {
    if (remaining > 0) *reinterpret_cast<Vector *>(target) = vector;
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i++)
      if (i < remaining) target[i] = Half(vector.pairs[i / 2] >> i % 2 * 16);
  }
}

// Addressing a batch of states by their wires.
#pragma once
#include "sparse.cuh"

constexpr Index CONSTANT_BIT = 1ll << 62;  // of a mask

// The `Grid` of shard_grid.py. Position p is the index origin ^ (the vectors that p's bits select),
// and its bits above `rest_bits` are the outcome. Positions are numbered on through the batch.
struct Grid {
  Index origin, bits, rest_bits;
  Index state_bits, batch_size;
  Index vectors[62];

  __device__ bool has(Index position) const { return position < batch_size << bits; }
  __device__ Index element(Index position) const { return position >> bits; }
  __device__ Index outcome(Index position) const {
    return (position & ((1ll << bits) - 1)) >> rest_bits;
  }

  // Where the amplitude is among those of the whole batch.
  __device__ Index index(Index position) const {
    Index found = origin | position >> bits << state_bits;
    for (int bit = 0; bit < bits; bit++)
      if (position >> bit & 1) found ^= vectors[bit];
    return found;
  }
};

// The decoding GEMM's arguments, and how its work is divided.
//
// A block takes TILE_M rows of x and TILE_N rows of the weights, which are called its slots. Its
// warps split K: they take the k-tiles in turn.
#pragma once
#include "vectors.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int WEIGHT_BYTES = FP8 ? 1 : 2;
constexpr int VECTOR_K = sizeof(Vector) / WEIGHT_BYTES;  // the weights in one vector
constexpr int TILE_K = TILE_K_BYTES / WEIGHT_BYTES;
constexpr int SUMS_PITCH = TILE_N + 4;  // which is free of bank conflicts

struct Layer {
  const char *weight;   // [column][weight_pitch]
  const float *scales;  // only in fp8
  const Half *bias;     // or null
  Half *y;              // [row][column]
};

struct Arguments {
  const Half *x;
  const Half *residual;         // or null
  Half *preact;                 // or null
  Layer layers[3];              // those of a group, or the gate and the up projection
  Index x_pitch, weight_pitch;  // in elements
  int columns[3], first_column_tile[3];
  int rows, inner, row_tiles;
  int activation;  // an index into ALL_ACTIVATIONS
  int gated;
};

// This block's part of the output. In a gated layer, the first half of the slots holds columns of
// the gate, and the second half the same columns of the up projection.
struct Tile {
  const Arguments &in;
  int layer, first_row, rows, first_column, log2_width;

  // Blocks that share weights are neighbours, so that those are read from memory only once.
  __device__ explicit Tile(const Arguments &in) : in(in) {
    const int column_tile = blockIdx.x / in.row_tiles;
    layer = (column_tile >= in.first_column_tile[1]) + (column_tile >= in.first_column_tile[2]);
    first_row = (blockIdx.x - column_tile * in.row_tiles) * TILE_M;
    rows = min(in.rows - first_row, TILE_M);
    log2_width = __ffs(TILE_N) - 1 - in.gated;
    first_column = (column_tile - in.first_column_tile[layer]) << log2_width;
  }

  __device__ int width() const { return 1 << log2_width; }

  __device__ const Layer &layer_of(int slot) const {
    return in.layers[layer + (slot >> log2_width)];
  }

  // Slots past the last column repeat it, and their sums are dropped.
  __device__ int column_of(int slot) const {
    return min(first_column + (slot & (width() - 1)), in.columns[layer] - 1);
  }

  __device__ const char *weights_of(int slot) const {
    return layer_of(slot).weight + column_of(slot) * in.weight_pitch * WEIGHT_BYTES;
  }
};

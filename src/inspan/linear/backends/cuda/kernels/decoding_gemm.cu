// A GEMM for few rows, which is bound by the weights' bytes. It runs on every card from Ampere on.
// The weights are in half precision or, if FP8, in e4m3. x is always in half precision.
//
// The warps of a block split K, and their fp32 sums are added in a fixed order. The epilogue is
// chosen at run time, so that one compilation serves all the layers of a model.
#include "activations.cuh"
#include "decoding_mainloop.cuh"
#include "dependent_launch.cuh"

__device__ inline float widen(Half value) { return unpack(value).x; }
__device__ inline Half narrow(float value) { return Half(pack(value, 0)); }

template <Activation... ALL>
__device__ inline float activate_by_index(float z, int index) {
  float y = z;
  ((index-- == 0 ? y = activate<ALL>(z) : 0), ...);
  return y;
}

// One slot's scale and bias.
struct Affine {
  float scale = 1;
  Half bias = 0;

  __device__ void load(const Tile &tile, int slot) {
    const Layer &layer = tile.layer_of(slot);
    if (FP8) scale = layer.scales[tile.column_of(slot)];
    if (layer.bias) bias = layer.bias[tile.column_of(slot)];
  }

  // It is rounded, so that y is the same whether the pre-activation is saved or not.
  __device__ Half preact(const Tile &tile, int row, int slot) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
      sum += reinterpret_cast<float *>(Mainloop::memory_of(tile, warp))[row * SUMS_PITCH + slot];
    return narrow(fmaf(sum, checked_scale(scale), widen(bias)));
  }
};

// A thread keeps to one column. It loads its operands before the mainloop, which hides that wait.
class Epilogue {
  static_assert(THREADS >= TILE_N);

  const Tile &tile;
  const int slot, columns;
  int row;
  Affine first, up;
  Half residual = 0;

  __device__ bool has_row() const { return row < tile.rows && tile.first_column + slot < columns; }

  __device__ Index at(Index pitch) const {
    return (tile.first_row + row) * pitch + tile.first_column + slot;
  }

  __device__ void load_residual() {
    if (tile.in.residual && has_row()) residual = tile.in.residual[at(columns)];
  }

 public:
  __device__ explicit Epilogue(const Tile &tile)
      : tile(tile),
        slot(threadIdx.x & (tile.width() - 1)),
        columns(tile.in.columns[tile.layer]),
        row(threadIdx.x >> tile.log2_width) {
    if (!has_row()) return;
    first.load(tile, slot);
    if (tile.in.gated) up.load(tile, slot + tile.width());
    load_residual();
  }

  __device__ void store() {
    const Arguments &in = tile.in;
#pragma unroll 1
    while (has_row()) {
      const Index preact_at = at(Index(columns) << in.gated);
      const Half preact = first.preact(tile, row, slot);
      if (in.preact) in.preact[preact_at] = preact;
      float y = activate_by_index<ALL_ACTIVATIONS>(widen(preact), in.activation);
      if (in.gated) {
        const Half factor = up.preact(tile, row, slot + tile.width());
        if (in.preact) in.preact[preact_at + columns] = factor;
        y *= widen(factor);
      }
      if (in.residual) y += widen(residual);
      in.layers[tile.layer].y[at(columns)] = narrow(y);
      row += THREADS >> tile.log2_width;
      load_residual();
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    decoding_gemm(const __grid_constant__ Arguments in) {
  const Tile tile(in);
  Mainloop mainloop(tile);
  grid_dependency_wait();
  mainloop.start();
  Epilogue epilogue(tile);
  mainloop.finish();
  // Any earlier, the next kernel's blocks would crowd onto the first multiprocessors with room.
  launch_dependents();
  __syncthreads();
  epilogue.store();
}

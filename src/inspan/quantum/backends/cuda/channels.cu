// One pass of a sweep of channels, by the tables of mixed/sweep.py. Dynamic shared memory holds the
// tile. A thread takes a corner, and applies all of a stage's blocks to its entries in registers.
//
// The matrices are real, so a full stage takes as long for its arithmetic as for shared memory, and
// a pass of a few stages is bound by DRAM.
//
// state       [batch][entry]
// parameters  [batch or 1][parameter], with a stride of 0 if batch elements share them
#include "tile.cuh"

// Its flips and free vectors are Slots.
struct alignas(16) Stage {
  int free[MAX_TILE_BITS];
  int flips[MAX_AXES];
  int parameters[MAX_AXES];
  int masks[MAX_AXES + 1];
  int blocks, free_bits, padding;
};

struct RealMatrix {
  Real a, b, c, d;

  __device__ void apply(Real &x0, Real &x1) const {
    const Real y0 = fma(a, x0, b * x1);
    x1 = fma(c, x0, d * x1), x0 = y0;
  }
};

// Where the corner is the second of its pair, the matrix is mirrored.
__device__ inline RealMatrix matrix_at(const Mask *masks, int count, const Real *matrices,
                                       Index base, int corner) {
  const auto reads = [&](int m) {
    return (reads_one(masks[m].mask, base) ^ __popc(int(masks[m].local) & corner)) & 1;
  };
  for (int m = 2; m < count; m++)
    if (reads(m)) return {1, 0, 0, 1};
  const int at = 3 * reads(0) | 4 * reads(1);
  return {matrices[at], matrices[at ^ 1], matrices[at ^ 2], matrices[at ^ 3]};
}

template <int BLOCKS>
__device__ inline void run_stage(const Stage &stage, const Mask *masks, const Real *parameters,
                                 Index base, Tile tile) {
  int flips[BLOCKS];
#pragma unroll
  for (int j = 0; j < BLOCKS; j++) flips[j] = stage.flips[j];
  for (int corner = thread(); corner < 1 << stage.free_bits; corner += blockDim.x) {
    const int origin = combine<MAX_TILE_BITS - BLOCKS>(0, stage.free, corner);
    Complex x[1 << BLOCKS];
#pragma unroll
    for (int k = 0; k < 1 << BLOCKS; k++) x[k] = tile[Slot{combine<BLOCKS>(origin, flips, k)}];
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
      const int first = stage.masks[j], count = stage.masks[j + 1] - first;
      const RealMatrix matrix =
          matrix_at(masks + first, count, parameters + stage.parameters[j], base, corner);
#pragma unroll
      for (int k = 0; k < 1 << BLOCKS; k++)
        if (!(k >> j & 1)) {
          matrix.apply(x[k].re, x[k | 1 << j].re);
          matrix.apply(x[k].im, x[k | 1 << j].im);
        }
    }
#pragma unroll
    for (int k = 0; k < 1 << BLOCKS; k++) tile[Slot{combine<BLOCKS>(origin, flips, k)}] = x[k];
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    channel_pass(const __grid_constant__ Pass pass, const __grid_constant__ Grid grid,
                 const Stage *stages, const Mask *masks, const Real *parameters,
                 Index parameter_stride, Complex *state) {
  await_predecessor();
  const Tile tile(0);
  TileWalk walk(pass, grid);
  parameters += walk.element() * parameter_stride;
  do {
    walk.places().load(tile, state);
    await_copies();
    __syncthreads();
    for (int s = pass.first; s < pass.end; s++) {
      const Stage &stage = stages[s];
      if (stage.blocks == 1)
        run_stage<1>(stage, masks, parameters, walk.base(), tile);
      else if (stage.blocks == 2)
        run_stage<2>(stage, masks, parameters, walk.base(), tile);
      else if (stage.blocks == 3)
        run_stage<3>(stage, masks, parameters, walk.base(), tile);
      else
        run_stage<REGISTER_BITS>(stage, masks, parameters, walk.base(), tile);
      __syncthreads();
    }
    walk.places().store(state, tile);
  } while (walk.advance());
}

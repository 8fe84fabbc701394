// The records of sparse.py, and how small kernels share out their work.
#pragma once
#include "complex.cuh"

struct Output {
  int first, end;
  Index row;
  double offset;
};

struct alignas(16) Entry {
  Index row;
  double weight;
};

// Each sum is made by `lanes` neighbouring threads, a power of two up to a warp, or else by a whole
// block. Threads past the last sum must not return early, since all of a warp shuffle together.
struct Sharing {
  Index item;
  int lane, lanes;

  __device__ explicit Sharing(int lanes)
      : item((Index(blockIdx.x) * blockDim.x + threadIdx.x) >> (__ffs(lanes) - 1)),
        lane(threadIdx.x & (lanes - 1)),
        lanes(lanes) {}

  __device__ double total(double value) const {
    for (int distance = min(lanes, WARP) / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(ALL_LANES, value, distance);
    if (lanes <= WARP) return value;
    __shared__ double of_warps[WARP];
    if (lane % WARP == 0) of_warps[lane / WARP] = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < lanes / WARP; warp++) value += of_warps[warp];
    __syncthreads();
    return value;
  }
};

__device__ inline Index thread_in_grid() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

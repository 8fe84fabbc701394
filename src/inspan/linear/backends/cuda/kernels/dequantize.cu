// An fp8 matrix times its rows' scales, in half precision. Each thread writes one vector.
#include "dependent_launch.cuh"
#include "e4m3.cuh"
#include "vectors.cuh"

struct Arguments {
  const uint2 *values;  // [row][padded column], eight to an element
  const float *scales;
  Vector *target;  // likewise
  Index vectors, row_vectors;
};

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Arguments in) {
  const Index vector = Index(blockIdx.x) * THREADS + threadIdx.x;
  grid_dependency_sync();
  if (vector >= in.vectors) return;

  const uint2 eight = in.values[vector];
  const float scale = checked_scale(in.scales[vector / in.row_vectors]);
  Vector result;
#pragma unroll
  for (int p = 0; p < VECTOR_SIZE / 2; p++) {
    const float2 values = unpack(unpack_fp8(p < 2 ? eight.x : eight.y, p % 2));
    result.pairs[p] = pack(values.x * scale, values.y * scale);
  }
  in.target[vector] = result;
}

// Copies up to MAX_COPIES batches of matrices into aligned buffers, and pads their rows and columns
// with zeros. Each thread writes one vector, and the copies take consecutive ranges of threads.
#include "dependent_launch.cuh"
#include "vectors.cuh"

struct Copy {
  const Half *source;
  Vector *target;
  Index rows, columns, batch_stride, pitch;  // of the source
  Index target_rows, row_vectors, vectors;
};

struct Copies {
  Copy of[MAX_COPIES];
};

__device__ inline void copy_vector(const Copy &copy, Index vector) {
  const Index line = vector / copy.row_vectors;
  const Index column = (vector - line * copy.row_vectors) * VECTOR_SIZE;
  const Index matrix = line / copy.target_rows, row = line - matrix * copy.target_rows;
  const Half *source = copy.source + matrix * copy.batch_stride + row * copy.pitch + column;
  copy.target[vector] = load_vector<false>(source, row < copy.rows ? copy.columns - column : 0);
}

extern "C" __global__ void pad(const __grid_constant__ Copies copies) {
  Index vector = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  grid_dependency_sync();
  for (const Copy &copy : copies.of) {
    if (vector < copy.vectors) return copy_vector(copy, vector);
    vector -= copy.vectors;
  }
}

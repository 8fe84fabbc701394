// The backward pass of a gated product, as one pass over memory. Each thread takes one vector.
#include "activations.cuh"
#include "dependent_launch.cuh"
#include "vectors.cuh"

struct Arguments {
  const Half *grad_y;  // [row][column]
  const Half *preact;  // [row][gate, then up][column]
  Half *grad_preact;   // likewise
  Index rows, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) gated_backward(const Arguments in) {
  const Index vector = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index row_vectors = (in.columns + VECTOR_SIZE - 1) / VECTOR_SIZE;
  const Index row = vector / row_vectors, column = (vector - row * row_vectors) * VECTOR_SIZE;
  const Index remaining = in.columns - column;
  const Index at_gate = 2 * row * in.columns + column, at_up = at_gate + in.columns;
  grid_dependency_sync();
  if (row >= in.rows) return;

  const Vector grad_y = load_vector<VECTORIZED>(in.grad_y + row * in.columns + column, remaining);
  Vector gate = load_vector<VECTORIZED>(in.preact + at_gate, remaining);
  Vector up = load_vector<VECTORIZED>(in.preact + at_up, remaining);
#pragma unroll
  for (int p = 0; p < VECTOR_SIZE / 2; p++) {
    const GatedGradients grads = gated_backward_pair(grad_y.pairs[p], gate.pairs[p], up.pairs[p]);
    gate.pairs[p] = grads.gate, up.pairs[p] = grads.up;
  }
  store_vector<VECTORIZED>(in.grad_preact + at_gate, remaining, gate);
  store_vector<VECTORIZED>(in.grad_preact + at_up, remaining, up);
}

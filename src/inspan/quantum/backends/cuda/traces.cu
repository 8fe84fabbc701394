// Linear readout of a density matrix, and its adjoint. The tables are those of traces.py.
//
// A trace reads few of the entries, so these kernels are bound by the latency of their loads.
#include "grid.cuh"

struct Term {
  Index offset, mask, imaginary;

  __device__ bool negates(Index index) const { return __popcll(mask & (index | CONSTANT_BIT)) & 1; }
};

struct Traces {
  const Term *terms;
  Index count;
  const Real *coefficients;  // [batch or 1][term], or null for 1
  Index coefficient_stride;
  Index batch_stride, term_stride;  // of the results

  __device__ Real coefficient(Index element, Index term) const {
    return coefficients ? coefficients[element * coefficient_stride + term] : 1;
  }

  __device__ Index place(Index element, Index outcome, Index term) const {
    return element * batch_stride + (outcome * count + term) * term_stride;
  }
};

// A few lanes take one term, for one outcome of one batch element.
extern "C" __global__ void read_traces(const __grid_constant__ Grid grid, Traces traces,
                                       const Complex *state, Real *results, Index lanes) {
  await_predecessor();
  const Sharing own(lanes);
  const Index number = own.item % traces.count, first = own.item / traces.count << grid.rest_bits;
  const Term term = traces.terms[number];
  double sum = 0;
  if (grid.has(first))
#pragma unroll 4
    for (Index at = own.lane; at < 1ll << grid.rest_bits; at += lanes) {
      const Index index = grid.index(first + at) ^ term.offset;
      const Complex x = state[index];
      const Real part = term.imaginary ? x.im : x.re;
      sum += term.negates(index) ? -part : part;
    }
  sum = own.total(sum);
  if (!grid.has(first) || own.lane != 0) return;
  const Index element = grid.element(first);
  results[traces.place(element, grid.outcome(first), number)] =
      traces.coefficient(element, number) * sum;
}

// A thread takes one position, for one group of terms. No two threads share an entry.
//
// cotangents  as the results, or null for 1
extern "C" __global__ void add_traces_adjoint(const __grid_constant__ Grid grid, Traces traces,
                                              const Index *bounds, Index groups,
                                              const Real *cotangents, Complex *adjoint) {
  await_predecessor();
  const Index positions = grid.batch_size << grid.bits;
  const Index group = thread_in_grid() / positions, position = thread_in_grid() % positions;
  if (group >= groups) return;
  const Index element = grid.element(position), outcome = grid.outcome(position);
  const Index index = grid.index(position) ^ traces.terms[bounds[group]].offset;
  double re = 0, im = 0;
  for (Index number = bounds[group]; number < bounds[group + 1]; number++) {
    const Term term = traces.terms[number];
    double weight = traces.coefficient(element, number);
    if (cotangents) weight *= cotangents[traces.place(element, outcome, number)];
    (term.imaginary ? im : re) += term.negates(index) ? -weight : weight;
  }
  adjoint[index] = adjoint[index] + Complex{Real(re / 2), Real(im / 2)};
}

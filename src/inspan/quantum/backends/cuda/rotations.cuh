// The tables of rotations.py, and the product of a run. All of this is in double precision.
#pragma once
#include "sparse.cuh"

struct alignas(16) Run {
  int first, end;
  int parameter, overlap;
};

struct Wide {
  double re, im;

  __device__ Wide operator*(Wide b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
  __device__ Complex rounded() const { return {Real(re), Real(im)}; }
};

// The matrix phase × [[a, -conj b], [b, conj a]].
struct Unitary {
  Wide phase, a, b;
};

struct Rotations {
  const Run *runs;
  const int *axes;
  const Output *thetas;
  const Entry *entries;
  Index run_count;
};

// One batch element's view of the angles [angle][batch].
struct BoundRotations {
  Rotations tables;
  const double *angles;
  Index batch_size;

  __device__ bool is_term(Run run) const {
    return run.first < run.end && tables.axes[run.first] == AXIS_OF_TERM;
  }

  __device__ double theta(int rotation) const {
    const Output output = tables.thetas[rotation];
    double sum = 0;
    for (int at = output.first; at < output.end; at++) {
      const Entry entry = tables.entries[at];
      sum += entry.weight * angles[entry.row * batch_size];
    }
    return sum + output.offset;
  }

  __device__ Unitary product(Run run) const {
    Unitary u = {{1, 0}, {1, 0}, {0, 0}};
    for (int at = run.first; at < run.end; at++) {
      const int axis = tables.axes[at];
      double c, s;
      sincos(theta(at) / 2, &s, &c);
      if (fabs(c) < RESIDUE) c = 0;
      if (fabs(s) < RESIDUE && c < 0) s = 0;
      const Wide a = u.a, b = u.b;
      if (axis == AXIS_X) {
        u.a = {c * a.re + s * b.im, c * a.im - s * b.re};
        u.b = {c * b.re + s * a.im, c * b.im - s * a.re};
      } else if (axis == AXIS_Y) {
        u.a = {c * a.re - s * b.re, c * a.im - s * b.im};
        u.b = {c * b.re + s * a.re, c * b.im + s * a.im};
      } else if (axis == AXIS_Z) {
        u.a = a * Wide{c, -s}, u.b = b * Wide{c, s};
      } else {
        u.phase = u.phase * Wide{c, -s};
      }
    }
    return u;
  }
};

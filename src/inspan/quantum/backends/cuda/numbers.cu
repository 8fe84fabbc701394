// The arithmetic around the passes: on angles, overlaps, partial sums and coefficients.
//
// These kernels are small, and bound by the latency of their loads. Each sum has a fixed order.
#include "rotations.cuh"

// source, target  [row][column]
template <typename Number>
__device__ inline void combine(const Output *outputs, const Entry *entries, Index count,
                               const Number *source, Number *target, Index columns, int lanes) {
  const Sharing own(lanes);
  const Index column = own.item % columns;
  const bool works = own.item < count * columns;
  const Output output = works ? outputs[own.item / columns] : Output{};
  double sum = 0;
  for (int at = output.first + own.lane; at < output.end; at += lanes) {
    const Entry entry = entries[at];
    sum += entry.weight * source[entry.row * columns + column];
  }
  sum = own.total(sum);
  if (works && own.lane == 0) target[output.row * columns + column] = sum + output.offset;
}

extern "C" __global__ void combine_numbers(const Output *outputs, const Entry *entries, Index count,
                                           const double *source, double *target, Index columns,
                                           Index lanes) {
  await_predecessor();
  combine(outputs, entries, count, source, target, columns, lanes);
}

extern "C" __global__ void combine_reals(const Output *outputs, const Entry *entries, Index count,
                                         const Real *source, Real *target, Index columns,
                                         Index lanes) {
  await_predecessor();
  combine(outputs, entries, count, source, target, columns, lanes);
}

// parts   [outer][part][inner]
// totals  [outer][inner], which has `count` entries
template <typename Number>
__device__ inline void add_up(const Number *parts, Index part_count, Index inner, Real *totals,
                              Index count, int lanes) {
  const Sharing own(lanes);
  parts += own.item / inner * part_count * inner + own.item % inner;
  double sum = 0;
  if (own.item < count)
#pragma unroll 16
    for (Index part = own.lane; part < part_count; part += lanes) sum += parts[part * inner];
  sum = own.total(sum);
  if (own.item < count && own.lane == 0) totals[own.item] = sum;
}

extern "C" __global__ void add_up_numbers(const double *parts, Index part_count, Index inner,
                                          Real *totals, Index count, Index lanes) {
  await_predecessor();
  add_up(parts, part_count, inner, totals, count, lanes);
}

extern "C" __global__ void add_up_reals(const Real *parts, Index part_count, Index inner,
                                        Real *totals, Index count, Index lanes) {
  await_predecessor();
  add_up(parts, part_count, inner, totals, count, lanes);
}

// A thread takes one run or term of one batch element.
//
// parameters  [element][parameter]
extern "C" __global__ void bind_rotations(Rotations tables, const double *angles, Index batch_size,
                                          Real *parameters, Index parameter_count, Index elements) {
  await_predecessor();
  const Index item = thread_in_grid(), element = item % elements;
  if (item >= tables.run_count * elements) return;
  const BoundRotations rotations{tables, angles + element, batch_size};
  const Run run = tables.runs[item / elements];
  Real *own = parameters + element * parameter_count + run.parameter;
  if (rotations.is_term(run)) {
    const double turns = rotations.theta(run.first) / (-2 * 3.141592653589793);
    *own = turns - 2 * rint(turns / 2);  // Small phases keep their sum precise.
    return;
  }
  const Unitary u = rotations.product(run);
  Complex *matrix = reinterpret_cast<Complex *>(own);
  matrix[0] = (u.phase * u.a).rounded();
  matrix[1] = (u.phase * Wide{-u.b.re, u.b.im}).rounded();
  matrix[2] = (u.phase * u.b).rounded();
  matrix[3] = (u.phase * Wide{u.a.re, -u.a.im}).rounded();
}

__device__ inline void turn_back(double &u, double &v, double c, double s) {
  const double turned = c * u + s * v;
  v = c * v - s * u, u = turned;
}

// A thread takes one run, for one row of one batch element. The run's overlaps make a vector, which
// turns back through its rotations. The derivative by each θ is the component along that axis.
//
// overlaps     [overlap][row][batch]
// weights      [batch], or null
// derivatives  [rotation][row][batch]
extern "C" __global__ void differentiate(Rotations tables, const double *angles, Index batch_size,
                                         const double *overlaps, Index rows, const Real *weights,
                                         double *derivatives) {
  await_predecessor();
  const Index columns = rows * batch_size, item = thread_in_grid();
  if (item >= tables.run_count * columns) return;
  const Index column = item % columns, element = column % batch_size;
  const BoundRotations rotations{tables, angles + element, batch_size};
  const Run run = tables.runs[item / columns];
  const double weight = weights ? weights[element] : 1;
  overlaps += run.overlap * columns + column;
  derivatives += column;
  if (rotations.is_term(run)) {
    derivatives[run.first * columns] = weight * overlaps[0];
    return;
  }
  const double upper = overlaps[0], lower = overlaps[columns];
  double x = overlaps[2 * columns], y = overlaps[3 * columns], z = upper - lower;
  for (int at = run.end - 1; at >= run.first; at--) {
    const int axis = tables.axes[at];
    const double along = axis == AXIS_X ? x : axis == AXIS_Y ? y : axis == AXIS_Z ? z : upper + lower;
    derivatives[at * columns] = weight * along;
    if (axis == AXIS_I || at == run.first) continue;
    double c, s;
    sincos(rotations.theta(at), &s, &c);
    if (axis == AXIS_X) turn_back(y, z, c, s);
    if (axis == AXIS_Y) turn_back(z, x, c, s);
    if (axis == AXIS_Z) turn_back(x, y, c, s);
  }
}

// Where the passes leave an overlap's sums. One that is not measured has a pass with no overlaps.
struct alignas(16) OverlapSource {
  int place;  // among the sweep's
  int pass_first, pass_overlaps, within;
};

// Adds up over the warps what some passes of `undo_pass` have summed.
//
// sums      for each pass, from that with the overlap `first`: [batch][warp][row][its overlap]
// overlaps  [overlap][row][batch]
extern "C" __global__ void collect_overlaps(const OverlapSource *sources, Index first, Index count,
                                            const double *sums, Index batch_size, Index warps,
                                            Index rows, double *overlaps, Index lanes) {
  await_predecessor();
  const Sharing own(lanes);
  const Index row = own.item / count % rows, element = own.item / count / rows;
  const OverlapSource source = sources[first + own.item % count];
  double sum = 0;
  if (element < batch_size && source.pass_overlaps) {
    sums += (source.pass_first - first) * batch_size * warps * rows + source.within;
#pragma unroll 16
    for (Index warp = own.lane; warp < warps; warp += lanes)
      sum += sums[((element * warps + warp) * rows + row) * source.pass_overlaps];
  }
  sum = own.total(sum);
  if (element < batch_size && own.lane == 0)
    overlaps[(source.place * rows + row) * batch_size + element] = sum;
}

// weights   [row][batch]
// weighted  [batch][term]
extern "C" __global__ void weigh_terms(const Real *coefficients, const Index *rows, Index terms,
                                       const Real *weights, Index batch_size, Real *weighted) {
  await_predecessor();
  const Index item = thread_in_grid(), term = item % terms, element = item / terms;
  if (element < batch_size)
    weighted[item] = coefficients[term] * weights[rows[term] * batch_size + element];
}

extern "C" __global__ void clear_states(Complex *states, Index count) {
  await_predecessor();
  if (thread_in_grid() < count) states[thread_in_grid()] = {};
}

extern "C" __global__ void copy_states(const Complex *source, Complex *target, Index count) {
  await_predecessor();
  if (thread_in_grid() < count) target[thread_in_grid()] = source[thread_in_grid()];
}

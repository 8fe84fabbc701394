// The initial product state, and the contraction of adjoint states with its two halves.
//
// A batch element's amplitudes are a grid: number i * width + j is upper[i] * lower[j]. Amplitudes
// past the grid are padding. The halves are [batch or 1][entry], with a stride of 0 if batch
// elements share them.
#include "rotations.cuh"

struct Halves {
  const Complex *upper, *lower;
  Index upper_stride, lower_stride;
  Index height, width_bits;
};

extern "C" __global__ void expand_product(Halves halves, Complex *state, Index state_bits,
                                          Index batch_size) {
  await_predecessor();
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < batch_size << state_bits;
       at += threads) {
    const Index element = at >> state_bits, index = at - (element << state_bits);
    const Index i = index >> halves.width_bits, j = index - (i << halves.width_bits);
    state[at] = i < halves.height ? halves.upper[element * halves.upper_stride + i] *
                                        halves.lower[element * halves.lower_stride + j]
                                  : Complex{};
  }
}

// Each warp takes a patch of one adjoint's grid, `lines` high and PATCH_WIDTH wide.
//
// adjoints  [row][batch][amplitude]
// of_upper  [row][batch][strip of columns][i]: the sum of conj(λ) lower over the strip
// of_lower  [row][batch][band of lines][j]: the sum of conj(λ) upper over the band
extern "C" __global__ void contract_product(Halves halves, const Complex *adjoints,
                                            Index state_bits, Index batch_size, Index rows,
                                            Index lines, Complex *of_upper, Complex *of_lower) {
  await_predecessor();
  constexpr int COLUMNS = PATCH_WIDTH / WARP;
  const Index width = 1ll << halves.width_bits;
  const Index strips = (width + PATCH_WIDTH - 1) / PATCH_WIDTH, bands = halves.height / lines;
  const Index warp = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
  const Index strip = warp % strips, band = warp / strips % bands, which = warp / strips / bands;
  if (which >= rows * batch_size) return;
  const Complex *upper = halves.upper + which % batch_size * halves.upper_stride;
  const Complex *lower = halves.lower + which % batch_size * halves.lower_stride;
  const Index first_column = strip * PATCH_WIDTH + lane();

  Complex others[COLUMNS], column_sums[COLUMNS] = {};
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const Index j = first_column + c * WARP;
    others[c] = j < width ? lower[j] : Complex{};
  }
  for (Index i = band * lines; i < (band + 1) * lines; i++) {
    const Complex *line = adjoints + (which << state_bits) + i * width;
    Complex weights[COLUMNS], line_sum = {};
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const Index j = first_column + c * WARP;
      weights[c] = j < width ? line[j] : Complex{};
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      line_sum = add_product(line_sum, conj(weights[c]), others[c]);
      column_sums[c] = add_product(column_sums[c], conj(weights[c]), upper[i]);
    }
    line_sum = {sum_over_lanes(line_sum.re), sum_over_lanes(line_sum.im)};
    if (lane() == 0) of_upper[(which * strips + strip) * halves.height + i] = line_sum;
  }
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const Index j = first_column + c * WARP;
    if (j < width) of_lower[(which * bands + band) * width + j] = column_sums[c];
  }
}

constexpr int MAX_RUNS = 64;

// A block multiplies out one batch element's runs, and then each thread makes one entry of a half.
// The upper half is the product of `head` and the first `split` runs, and the lower that of the rest.
//
// head  [batch or 1][entry], or null for the number 1
extern "C" __global__ void build_halves(Rotations tables, const double *angles, Index batch_size,
                                        const Complex *head, Index head_stride, Index split,
                                        Complex *upper, Index height, Complex *lower, Index chunks) {
  await_predecessor();
  __shared__ Wide factors[MAX_RUNS][2];
  const Index element = blockIdx.x / chunks, width = 1ll << (tables.run_count - split);
  if (threadIdx.x < tables.run_count) {
    const BoundRotations rotations{tables, angles + element, batch_size};
    const Unitary u = rotations.product(tables.runs[threadIdx.x]);
    factors[threadIdx.x][0] = u.phase * u.a, factors[threadIdx.x][1] = u.phase * u.b;
  }
  __syncthreads();

  const Index item = blockIdx.x % chunks * blockDim.x + threadIdx.x;
  if (item >= height + width) return;
  const bool is_upper = item < height;
  const Index entry = is_upper ? item : item - height;
  const int first = is_upper ? 0 : split, end = is_upper ? split : tables.run_count;
  Wide value = {1, 0};
  if (is_upper && head) {
    const Complex given = head[element * head_stride + (entry >> split)];
    value = {given.re, given.im};
  }
  for (int run = first; run < end; run++) value = value * factors[run][entry >> (end - 1 - run) & 1];
  (is_upper ? upper + element * height : lower + element * width)[entry] = value.rounded();
}

// A few lanes take one run, for one row of one batch element. The run's pairs are the entries of its
// half that differ in its bit, and the half's contraction stands for conj(λ).
//
// of_upper, of_lower  [row][batch][entry]
// overlaps            [overlap][row][batch]
extern "C" __global__ void factor_overlaps(Halves halves, const Complex *of_upper,
                                           const Complex *of_lower, Index split, Index runs,
                                           Index batch_size, Index columns, double *overlaps,
                                           Index lanes) {
  await_predecessor();
  const Sharing own(lanes);
  const Index run = own.item / columns, column = own.item % columns, element = column % batch_size;
  double sums[OVERLAPS_PER_RUN] = {};
  if (run < runs) {
    const bool is_upper = run < split;
    const Index size = is_upper ? halves.height : 1ll << halves.width_bits;
    const Index side = 1ll << ((is_upper ? split : runs) - 1 - run);
    const Complex *weights = (is_upper ? of_upper : of_lower) + column * size;
    const Complex *half = is_upper ? halves.upper + element * halves.upper_stride
                                   : halves.lower + element * halves.lower_stride;
#pragma unroll 2
    for (Index pair = own.lane; pair < size / 2; pair += lanes) {
      const Index entry = 2 * pair - (pair & (side - 1));
      const Complex w0 = weights[entry], w1 = weights[entry + side];
      const Complex x0 = half[entry], x1 = half[entry + side];
      const Complex m01 = w0 * x1, m10 = w1 * x0;
      sums[0] += (w0 * x0).im, sums[1] += (w1 * x1).im;
      sums[2] += m01.im + m10.im, sums[3] += m10.re - m01.re;
    }
  }
#pragma unroll
  for (int k = 0; k < OVERLAPS_PER_RUN; k++) {
    const double sum = own.total(sums[k]);
    if (run < runs && own.lane == 0) overlaps[(OVERLAPS_PER_RUN * run + k) * columns + column] = sum;
  }
}

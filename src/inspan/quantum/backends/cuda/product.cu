// The initial product state, and the contraction of adjoint states with its two halves.
//
// A batch element's amplitudes are a grid: number i * width + j is upper[i] * lower[j]. Amplitudes
// past the grid are padding. The halves are [batch or 1][entry], with a stride of 0 if batch
// elements share them.
#include "complex.cuh"

struct Halves {
  const Complex *upper, *lower;
  Index upper_stride, lower_stride;
  Index height, width_bits;
};

extern "C" __global__ void expand_product(Halves halves, Complex *state, Index state_bits,
                                          Index batch_size) {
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
extern "C" __global__ void contract_product(Halves halves, const Complex *__restrict__ adjoints,
                                            Index state_bits, Index batch_size, Index rows,
                                            Index lines, Complex *of_upper, Complex *of_lower) {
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

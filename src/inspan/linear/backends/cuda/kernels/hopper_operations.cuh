// What the Hopper GEMM's epilogue computes. The macro OPERATION names one of these.
//
// `apply` works on two adjacent columns. It gets one rounded sum, with its bias, for each of the
// WEIGHTS that share a tile. `values` holds INPUTS matrices' elements, and takes those of OUTPUTS.
#pragma once
#include "activations.cuh"

struct Defaults {
  static constexpr int WEIGHTS = 1, INPUTS = 0, OUTPUTS = 1;
  static constexpr bool ADDS_BIAS = true, SUMS_COLUMNS = false;
};

struct Activate : Defaults {
  __device__ static void apply(const Half2 *sums, Half2 *values) {
    values[0] = activate_pair(sums[0]);
  }
};

struct Gate : Defaults {
  static constexpr int WEIGHTS = 2;

  __device__ static void apply(const Half2 *sums, Half2 *values) {
    values[0] = gated_pair(sums[0], sums[1]);
  }
};

struct AddResidual : Defaults {
  static constexpr int INPUTS = 1;

  __device__ static void apply(const Half2 *sums, Half2 *values) {
    if (BFLOAT16)
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(values[0]) : "r"(sums[0]));
    else
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(values[0]) : "r"(sums[0]));
  }
};

// Turns the pre-activation into its gradient, whose column sums are the bias's.
struct ActivateBackward : Defaults {
  static constexpr int INPUTS = 1;
  static constexpr bool ADDS_BIAS = false, SUMS_COLUMNS = true;

  __device__ static void apply(const Half2 *sums, Half2 *values) {
    values[0] = activate_backward_pair(sums[0], values[0]);
  }
};

struct GateBackward : Defaults {
  static constexpr int INPUTS = 2, OUTPUTS = 2;
  static constexpr bool ADDS_BIAS = false;

  __device__ static void apply(const Half2 *sums, Half2 *values) {
    const GatedGradients gradients = gated_backward_pair(sums[0], values[0], values[1]);
    values[0] = gradients.gate, values[1] = gradients.up;
  }
};

using Operation = OPERATION;

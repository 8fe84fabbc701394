// The activation that the macro ACTIVATION names, and its backward pass, in fp32. z is the
// pre-activation. A NaN stays a NaN.
#pragma once
#include "numeric_types.cuh"

enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, QUICK_GELU, RELU_SQUARED };

constexpr float LOG2_E = 1.44269504f;
constexpr float NORMAL_PEAK = 0.39894228f;  // 1 / √(2π)
constexpr float GELU_LINEAR = 0.79788456f;  // √(2 / π)
constexpr float GELU_CUBIC = 0.044715f * GELU_LINEAR;
template <Activation KIND>
constexpr float SIGMOID_SLOPE = KIND == QUICK_GELU ? 1.702f : 1;

// Φ(z), within 1.5e-5. The polynomial is a minimax fit to log2 Φ(-a) on [0, 6], weighted by Φ(-a)
// to the power 0.35. It decreases for all a, so the tail needs no clamp. The relative error is
// under 0.2% down to z = -5.
__device__ inline float normal_cdf(float z) {
  const float a = fabsf(z);
  float exponent = fmaf(-0.000357803336f, a, 0.00626837555f);
  exponent = fmaf(exponent, a, -0.0499525815f);
  exponent = fmaf(exponent, a, -0.461532176f);
  exponent = fmaf(exponent, a, -1.15050304f);
  const float tail = fast_exp2(fmaf(exponent, a, -1));
  return z < 0 ? tail : 1 - tail;
}

__device__ inline float gelu_tanh_term(float z) {
  return fast_tanh(z * fmaf(GELU_CUBIC, z * z, GELU_LINEAR));
}

// σ(SIGMOID_SLOPE × z). Quick GELU is SiLU with a steeper sigmoid.
template <Activation KIND = ACTIVATION>
__device__ inline float sigmoid(float z) {
  return fast_reciprocal(1 + fast_exp2(-LOG2_E * SIGMOID_SLOPE<KIND> * z));
}

template <Activation KIND = ACTIVATION>
__device__ inline float activate(float z) {
  if (KIND == RELU) return z < 0 ? 0 : z;
  if (KIND == GELU) return z * normal_cdf(z);
  if (KIND == GELU_TANH) return fmaf(0.5f * z, gelu_tanh_term(z), 0.5f * z);
  if (KIND == SILU || KIND == QUICK_GELU) return z * sigmoid<KIND>(z);
  if (KIND == RELU_SQUARED) return z < 0 ? 0 : z * z;
  return z;
}

// The gradient of z, given that of activate(z).
__device__ inline float activate_backward(float grad_y, float z) {
  if (ACTIVATION == RELU) return z <= 0 ? 0 : grad_y;
  if (ACTIVATION == GELU) {
    const float gaussian = fast_exp2(-0.5f * LOG2_E * z * z);
    return grad_y * fmaf(NORMAL_PEAK * z, gaussian, normal_cdf(z));
  }
  if (ACTIVATION == GELU_TANH) {
    const float t = gelu_tanh_term(z);
    const float inner = z * fmaf(1.5f * GELU_CUBIC, z * z, 0.5f * GELU_LINEAR);
    return grad_y * fmaf(fmaf(-t, t, 1), inner, fmaf(0.5f, t, 0.5f));
  }
  if (ACTIVATION == SILU || ACTIVATION == QUICK_GELU) {
    const float s = sigmoid(z);
    return grad_y * s * fmaf(SIGMOID_SLOPE<ACTIVATION> * z, 1 - s, 1);
  }
  if (ACTIVATION == RELU_SQUARED) return z <= 0 ? 0 : grad_y * 2 * z;
  return grad_y;
}

__device__ inline Half2 activate_pair(Half2 z) {
  if (ACTIVATION == NONE) return z;
  const float2 values = unpack(z);
  return pack(activate(values.x), activate(values.y));
}

__device__ inline Half2 activate_backward_pair(Half2 grad_y, Half2 z) {
  const float2 grads = unpack(grad_y), values = unpack(z);
  return pack(activate_backward(grads.x, values.x), activate_backward(grads.y, values.y));
}

// A gated layer's output, from its two pre-activations.
__device__ inline float gated(float gate, float up) { return activate(gate) * up; }

__device__ inline Half2 gated_pair(Half2 gate, Half2 up) {
  const float2 gates = unpack(gate), ups = unpack(up);
  return pack(gated(gates.x, ups.x), gated(gates.y, ups.y));
}

struct GatedGradients {
  Half2 gate, up;
};

__device__ inline GatedGradients gated_backward_pair(Half2 grad_y, Half2 gate, Half2 up) {
  const float2 grads = unpack(grad_y), gates = unpack(gate), ups = unpack(up);
  return {pack(activate_backward(grads.x * ups.x, gates.x),
               activate_backward(grads.y * ups.y, gates.y)),
          pack(gated(gates.x, grads.x), gated(gates.y, grads.y))};
}

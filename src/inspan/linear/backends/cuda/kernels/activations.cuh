// The function that ACTIVATION names, and its derivative, in fp32. A NaN stays a NaN.
#pragma once
#include "numeric_types.cuh"

enum Activation { NONE, RELU, GELU, GELU_TANH, SILU };

constexpr float LOG2_E = 1.44269504f;
constexpr float NORMAL_PEAK = 0.39894228f;  // 1 / √(2π)
constexpr float GELU_LINEAR = 0.79788456f;  // √(2 / π)
constexpr float GELU_CUBIC = 0.044715f * GELU_LINEAR;

// Φ(z), within 1.5e-5. The polynomial is a minimax fit to log2 Φ(-a) on [0, 6], weighted by Φ(-a) to
// the power 0.35. It falls for all a, so the tail needs no clamp, and is within 0.2% as far as -5.
__device__ inline float normal_distribution(float z) {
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

__device__ inline float sigmoid(float z) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * z)); }

__device__ inline float activate(float z) {
  if (ACTIVATION == RELU) return z < 0 ? 0 : z;
  if (ACTIVATION == GELU) return z * normal_distribution(z);
  if (ACTIVATION == GELU_TANH) return fmaf(0.5f * z, gelu_tanh_term(z), 0.5f * z);
  if (ACTIVATION == SILU) return z * sigmoid(z);
  return z;
}

// The gradient before the activation, from the one after it.
__device__ inline float derive(float gradient, float z) {
  if (ACTIVATION == RELU) return z <= 0 ? 0 : gradient;
  if (ACTIVATION == GELU) {
    const float bell = fast_exp2(-0.5f * LOG2_E * z * z);
    return gradient * fmaf(NORMAL_PEAK * z, bell, normal_distribution(z));
  }
  if (ACTIVATION == GELU_TANH) {
    const float t = gelu_tanh_term(z);
    const float inner = z * fmaf(1.5f * GELU_CUBIC, z * z, 0.5f * GELU_LINEAR);
    return gradient * fmaf(fmaf(-t, t, 1), inner, fmaf(0.5f, t, 0.5f));
  }
  if (ACTIVATION == SILU) {
    const float s = sigmoid(z);
    return gradient * s * fmaf(z, 1 - s, 1);
  }
  return gradient;
}

__device__ inline Pair activate_pair(Pair z) {
  if (ACTIVATION == NONE) return z;
  const float2 values = unpack(z);
  return pack(activate(values.x), activate(values.y));
}

__device__ inline Pair derive_pair(Pair gradient, Pair z) {
  const float2 gradients = unpack(gradient), values = unpack(z);
  return pack(derive(gradients.x, values.x), derive(gradients.y, values.y));
}

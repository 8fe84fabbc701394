// Conversions to and from e4m3, for every card from Ampere on.
#pragma once
#include "numeric_types.cuh"

// Tests set this to 0, to run Ampere's code on a later card.
#ifndef FP8_INSTRUCTIONS
#define FP8_INSTRUCTIONS (__CUDA_ARCH__ >= 890)
#endif

// Rounds to the nearest e4m3 number, with ties to even, and saturates at FP8_MAX.
__device__ inline unsigned round_to_fp8(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), FP8_MAX);
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  // The last place of 2¹⁴ in fp32 is 2⁻⁹, which is the spacing of e4m3's subnormals.
  const unsigned subnormal = __float_as_uint(magnitude + 0x1p14f) & 0xf;
  return (__float_as_uint(value) >> 24 & 0x80) | (magnitude < 0x1p-6f ? subnormal : normal);
}

// Packs two e4m3 numbers, the first in the low byte.
__device__ inline unsigned pack_fp8(float first, float second) {
#if FP8_INSTRUCTIONS
  unsigned short bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
  return bytes;
#else
  return round_to_fp8(first) | round_to_fp8(second) << 8;
#endif
}

// Pair 0 or 1 of four e4m3 numbers, exactly, in half precision. The bits move to their places in
// the wider format, and a product corrects the exponent's bias, for subnormals too.
//
// A NaN becomes ±480. Multiplying by `checked_scale` restores it.
__device__ inline Half2 unpack_fp8(unsigned four, int pair) {
  Half2 bits;  // each byte, with its sign extended to 16 bits
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(four), "r"(pair ? 0xb3a2 : 0x9180));
  constexpr Half2 NEGATIVE_ZEROS = 0x80008000;
#if BFLOAT16
  asm("fma.rn.bf16x2 %0, %1, %2, %3;"
      : "=r"(bits)
      : "r"(bits << 4 & 0x87f087f0), "r"(0x7b807b80 /* 2¹²⁰ */), "r"(NEGATIVE_ZEROS));
#else
  asm("fma.rn.f16x2 %0, %1, %2, %3;"
      : "=r"(bits)
      : "r"(bits << 7 & 0xbf80bf80), "r"(0x5c005c00 /* 2⁸ */), "r"(NEGATIVE_ZEROS));
#endif
  return bits;
}

// Quantising leaves a NaN only in a row whose scale is NaN or infinite. This makes both a NaN.
__device__ inline float checked_scale(float scale) { return fmaf(0, scale, scale); }

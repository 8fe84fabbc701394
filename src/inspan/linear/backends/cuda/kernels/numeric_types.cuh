// Conversions of half precision (fp16, or bf16 if BFLOAT16), and approximate functions.
#pragma once

using Index = long long;
using Half = unsigned short;
using Half2 = unsigned;  // two packed numbers, the first in the low bits

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float FP8_MAX = 448, FLOAT16_MAX = 65504;

__device__ inline int lane() { return threadIdx.x % WARP; }

__device__ inline float2 unpack_bfloat16(Half2 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

__device__ inline float2 unpack_float16(Half2 pair) {
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

__device__ inline float2 unpack(Half2 pair) {
  return BFLOAT16 ? unpack_bfloat16(pair) : unpack_float16(pair);
}

#if __CUDA_ARCH__ >= 800
__device__ inline Half2 pack_float16(float first, float second) {
  Half2 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ inline Half2 pack(float first, float second) {
  if (!BFLOAT16) return pack_float16(first, second);
  Half2 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
#else
// Turing has no bf16 arithmetic, so those layers never come here.
static_assert(!BFLOAT16);

__device__ inline Half2 pack(float first, float second) {
  Half2 pair;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
      " mov.b32 %0, {low, high};}"
      : "=r"(pair)
      : "f"(first), "f"(second));
  return pair;
}
#endif

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

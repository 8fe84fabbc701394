// WGMMA, with both operands in shared memory: M = 64, N = TILE_N, and 32 bytes along K.
#pragma once
#include "hopper_ptx.cuh"

// Of each warp's 16 rows, lane t holds of[4j] and of[4j + 1] in row t / 4, at column 8j + 2 (t % 4)
// and the next. of[4j + 2] and of[4j + 3] are in the same columns, eight rows down.
struct Accumulators {
  float of[TILE_N / 2];
};

// WGMMA's descriptor of an operand with 128-byte rows and the 128-byte swizzle. Only its low word
// varies, so advancing it takes one addition.
#define DESCRIPTOR_HIGH "0x40000040"  // that swizzle, and 1,024 bytes between groups of eight rows
struct MatrixDescriptor {
  unsigned low;  // the address and the leading-dimension offset, in units of 16 bytes

  __device__ MatrixDescriptor after(int bytes) const { return {low + bytes / 16}; }
};

// For a transposed (MN-major) operand, `panel_bytes` is the stride between panels of 64 columns.
__device__ inline MatrixDescriptor make_descriptor(SmemAddress start, int panel_bytes = 16) {
  return {(start & 0x3ffff) >> 4 | unsigned(panel_bytes) >> 4 << 16};
}

#define NAMES_128 \
  "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18" \
  ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34" \
  ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50" \
  ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define NAMES_192 NAMES_128 \
  ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82" \
  ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define NAMES_256 NAMES_192 \
  ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114" \
  ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"

#define FOUR(i) "+f"(acc.of[i]), "+f"(acc.of[i + 1]), "+f"(acc.of[i + 2]), "+f"(acc.of[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define OPERANDS_128 SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
#define OPERANDS_192 OPERANDS_128, SIXTEEN(64), SIXTEEN(80)
#define OPERANDS_256 OPERANDS_192, SIXTEEN(96), SIXTEEN(112)

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define QUOTE(a) #a
#define TEXT(a) QUOTE(a)

#if FP8
#define K_AND_TYPES "k32.f32.e4m3.e4m3"
#define TRANSPOSES ""
#else
#if BFLOAT16
#define K_AND_TYPES "k16.f32.bf16.bf16"
#else
#define K_AND_TYPES "k16.f32.f16.f16"
#endif
#define TRANSPOSES ", 0, " TEXT(TRANSPOSED_WEIGHT)
#endif

// Each WGMMA takes 32 bytes along K. These are the steps between their descriptors.
#define X_STEP "2"
#if TRANSPOSED_WEIGHT
#define WEIGHT_STEP "128"  // 16 rows of 128 bytes
#else
#define WEIGHT_STEP "2"
#endif

#define WGMMA(k, accumulates) \
  " add.u32 low, %0, " #k " * " X_STEP "; mov.b64 x, {low, " DESCRIPTOR_HIGH "};" \
  " add.u32 low, %1, " #k " * " WEIGHT_STEP "; mov.b64 weight, {low, " DESCRIPTOR_HIGH "};" \
  " wgmma.mma_async.sync.aligned.m64n" TEXT(TILE_N) K_AND_TYPES \
  " {" JOIN(NAMES_, TILE_N) "}, x, weight, " accumulates ", 1, 1" TRANSPOSES ";"

// Issues and commits a k-tile's four WGMMAs. One statement for all of them compiles much faster.
// The inputs are listed as outputs, so that they are %0 to %2 for every TILE_N.
__device__ inline void wgmma_k_tile(Accumulators &acc, MatrixDescriptor x, MatrixDescriptor weight,
                                    int accumulates) {
  asm volatile("{.reg .pred add; .reg .u32 low; .reg .b64 x, weight; setp.ne.b32 add, %2, 0;"
               " wgmma.fence.sync.aligned;"
               WGMMA(0, "add") WGMMA(1, "1") WGMMA(2, "1") WGMMA(3, "1")
               " wgmma.commit_group.sync.aligned;}"
               : "+r"(x.low), "+r"(weight.low), "+r"(accumulates), JOIN(OPERANDS_, TILE_N)
               :: "memory");
}

__device__ inline void wgmma_wait_previous() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Listing the accumulators as operands keeps the compiler from reading them before the wait.
__device__ inline void wgmma_wait_all(Accumulators &acc) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : JOIN(OPERANDS_, TILE_N)::"memory");
}

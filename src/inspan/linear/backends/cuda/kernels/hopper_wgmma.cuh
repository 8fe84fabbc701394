// The warpgroup's matrix instruction: 64 rows of x by WIDTH rows of the weight, 32 bytes deep.
#pragma once
#include "hopper_ptx.cuh"

// In columns 8j to 8j + 7, thread t of a warp holds of[4j] and of[4j + 1] in row t / 4, at column
// 2 (t % 4) and the next, and the following two eight rows down.
struct Accumulators {
  float of[WIDTH / 2];
};

// A matrix in shared memory, in rows of 128 bytes under the 128-byte swizzle. Only the low half of its
// descriptor varies, so moving it takes one addition.
struct Operand {
  unsigned low;  // it counts in 16 bytes

  __device__ Operand after(int bytes) const { return {low + bytes / 16}; }
  __device__ unsigned long long descriptor() const {
    constexpr unsigned long long EIGHT_ROWS = 1024, SWIZZLE_128 = 1;
    return low | EIGHT_ROWS >> 4 << 32 | SWIZZLE_128 << 62;
  }
};

// If it is transposed, `panel_bytes` lie between its panels of 64 columns.
__device__ inline Operand describe(Address start, int panel_bytes = 16) {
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

#define FOUR(i) "+f"(sums.of[i]), "+f"(sums.of[i + 1]), "+f"(sums.of[i + 2]), "+f"(sums.of[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define OPERANDS_128 SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
#define OPERANDS_192 OPERANDS_128, SIXTEEN(64), SIXTEEN(80)
#define OPERANDS_256 OPERANDS_192, SIXTEEN(96), SIXTEEN(112)

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define QUOTE(a) #a
#define TEXT(a) QUOTE(a)

#if FP8
#define DEPTH_AND_TYPES "k32.f32.e4m3.e4m3"
#define TRANSPOSES ""
#else
#if BFLOAT16
#define DEPTH_AND_TYPES "k16.f32.bf16.bf16"
#else
#define DEPTH_AND_TYPES "k16.f32.f16.f16"
#endif
#define TRANSPOSES ", 0, " TEXT(TRANSPOSED_WEIGHT)
#endif

// The inputs are listed as outputs, to give them the first numbers whatever the width.
__device__ inline void multiply(Accumulators &sums, Operand left, Operand right, int add_to_sums) {
  unsigned long long x = left.descriptor(), weight = right.descriptor();
  asm volatile("{.reg .pred add; setp.ne.b32 add, %2, 0;"
               " wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) DEPTH_AND_TYPES
               " {" JOIN(NAMES_, WIDTH) "}, %0, %1, add, 1, 1" TRANSPOSES ";}"
               : "+l"(x), "+l"(weight), "+r"(add_to_sums), JOIN(OPERANDS_, WIDTH));
}

__device__ inline void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void await_all_but_last_commit() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// The operands keep the compiler from reading the sums any earlier.
__device__ inline void await_sums(Accumulators &sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : JOIN(OPERANDS_, WIDTH)::"memory");
}

// Tiles in shared memory, and the records of tables.py.
//
// A block works through the tiles chunk, chunk + chunks, ... of one batch element. With n threads,
// thread t moves the positions t, t + n, ..., t + 7n between global and shared memory. The tile's
// first basis vectors are the lowest bits, so neighbouring threads touch neighbouring amplitudes.
// Position p is stored in slot swizzle(p); the flips, free vectors and offsets in a Stage are
// already Slots.
#pragma once
#include "complex.cuh"

constexpr int PER_THREAD = 1 << MAX_AXES;
constexpr int MAX_THREAD_BITS = MAX_TILE_BITS - MAX_AXES;
constexpr Index ONE = 1ll << 62;

// A pass of tables.py, with all that does not depend on the thread worked out (see passes.py).
struct Pass {
  Index thread_basis[MAX_THREAD_BITS];
  Index strides[PER_THREAD];  // from a thread's first amplitude to each of its others
  Index pivots;
  int slots[PER_THREAD];  // the same steps in shared memory
  int first, end;
  int overlaps, thread_bits;
};

struct alignas(16) Stage {
  unsigned free[MAX_TILE_BITS / 2];  // two in each word
  short kind, free_bits;
  int blocks;
  int first, end;
  int flips[MAX_AXES], parameters[MAX_AXES], overlaps[MAX_AXES];
};

struct alignas(16) Mask {
  Index mask, local;
};

struct alignas(16) Group {
  int flip, imaginary;
  int first, end;
};

__device__ inline int reads_one(Index mask, Index index) { return __popcll(mask & (index | ONE)) & 1; }

// The thread's number, read afresh. Otherwise the compiler works out every address that depends on
// it before the loop over tiles, and spills them all.
__device__ inline int thread() {
  int number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}

__device__ inline int swizzle(int position) {
  int folded = 0;
#pragma unroll
  for (int shift = BANK_BITS; shift < MAX_TILE_BITS; shift += BANK_BITS) folded ^= position >> shift;
  return position ^ (folded & ((1 << BANK_BITS) - 1));
}

// A slot, counted in bytes, so that XOR works on addresses and needs no multiplying afterwards.
struct Slot {
  int bytes;
  __device__ static Slot at(int slot) { return {slot * int(sizeof(Complex))}; }
  __device__ Slot operator^(Slot other) const { return {bytes ^ other.bytes}; }
};

class Tile {
 public:
  // Dynamic shared memory holds the tiles one after the other.
  __device__ explicit Tile(int number) : start_(number * PER_THREAD * sizeof(Complex) * blockDim.x) {}

  __device__ Complex &operator[](Slot slot) const {
    extern __shared__ __align__(16) char shared[];
    return *reinterpret_cast<Complex *>(shared + start_ + slot.bytes);
  }

 private:
  unsigned start_;
};

// `origin` XOR the vectors that the bits of `choice` pick.
template <int COUNT, typename Number, typename Vector>
__device__ inline Number combine(Number origin, const Vector *vectors, int choice) {
#pragma unroll
  for (int bit = 0; bit < COUNT; bit++)
    if (choice >> bit & 1) origin = origin ^ vectors[bit];
  return origin;
}

// Without cp.async (Turing), the copy goes through registers.
__device__ inline void copy_to_shared(Complex *target, const Complex *source) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(target);
  if constexpr (sizeof(Complex) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(source) : "memory");
#else
  *target = *source;
#endif
}

__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Where a thread's amplitude k is, in the state and in shared memory.
struct Places {
  const Pass &pass;
  Index first_index;
  Slot first_slot;

  __device__ Index index(int k) const { return k ? first_index ^ pass.strides[k] : first_index; }
  __device__ Slot slot(int k) const { return k ? first_slot ^ Slot{pass.slots[k]} : first_slot; }
};

// One thread's view of its block's current tile.
class TileWalk {
 public:
  __device__ TileWalk(const Pass &pass, Index amplitudes, int chunks)
      : pass_(pass),
        amplitudes_(amplitudes),
        base_(spread(blockIdx.x % chunks)),
        step_(spread(chunks)),
        offset_(combine<MAX_THREAD_BITS>(0ll, pass.thread_basis, threadIdx.x)) {}

  __device__ bool done() const { return base_ >= amplitudes_; }
  // Setting the pivots lets carries pass through them.
  __device__ void advance() { base_ = ((base_ | pass_.pivots) + step_) & ~pass_.pivots; }
  __device__ Index base() const { return base_; }

  __device__ Places places() const { return {pass_, base_ ^ offset_, Slot::at(swizzle(thread()))}; }

  __device__ void load(Tile tile, const Complex *state) const {
    const Places own = places();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) copy_to_shared(&tile[own.slot(k)], state + own.index(k));
  }

  __device__ void store(Complex *state, Tile tile) const {
    Places own = places();
    asm volatile("" : "+l"(own.first_index));  // as in thread(): do not keep the load's addresses
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) state[own.index(k)] = tile[own.slot(k)];
  }

 private:
  // The bits of `number`, spread over the places that are not pivots.
  __device__ Index spread(Index number) const {
    for (Index pivots = pass_.pivots; pivots; pivots &= pivots - 1) {
      const Index below = (pivots & -pivots) - 1;
      number = (number & ~below) << 1 | (number & below);
    }
    return number;
  }

  const Pass &pass_;
  Index amplitudes_, base_, step_, offset_;
};

struct Signs {
  Real of[PER_THREAD][PER_THREAD];  // of[a][b] is -1 where a & b has odd parity

  __host__ __device__ constexpr Signs() : of{} {
    for (int a = 0; a < PER_THREAD; a++)
      for (int b = 0; b < PER_THREAD; b++) {
        of[a][b] = 1;
        for (int common = a & b; common; common &= common - 1) of[a][b] = -of[a][b];
      }
  }
};

static __constant__ constexpr Signs SIGNS{};

// The sum of ±coefficient over some terms, for each of this thread's amplitudes.
__device__ inline void signed_sums(const Places &own, const Mask *terms, const Real *coefficients,
                                   int count, Real (&sums)[PER_THREAD]) {
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) sums[k] = 0;
#pragma unroll 2
  for (int t = 0; t < count; t++) {
    const Mask term = terms[t];
    const Real value = reads_one(term.mask, own.first_index) ? -coefficients[t] : coefficients[t];
    const Real *signs = SIGNS.of[int(term.local) >> own.pass.thread_bits];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) sums[k] = fma(signs[k], value, sums[k]);
  }
}

// Tiles in shared memory, and their way there and back.
//
// A block works through the tiles chunk, chunk + chunks, ... of one batch element. With n threads,
// thread t moves the positions t, t + n, t + 2n, ... between global and shared memory. The tile's
// first basis vectors are the lowest bits, so neighbouring threads touch neighbouring amplitudes.
// Position p is stored in slot swizzle(p).
#pragma once
#include "complex.cuh"

constexpr int PER_THREAD = 1 << REGISTER_BITS;
constexpr int MAX_THREAD_BITS = MAX_TILE_BITS - REGISTER_BITS;
constexpr Index ONE = 1ll << 62;

// A pass of tables.py, with all that does not depend on the thread worked out (see passes.py).
struct Pass {
  Index basis[MAX_TILE_BITS];
  Index strides[1 << MAX_AXES];  // from a thread's first amplitude to each of its others, in bytes
  Index pivots;
  int slots[1 << MAX_AXES];  // the same steps in shared memory
  int thread_bits;
  int first, end;  // its stages, or its groups
  int overlaps;
  int first_term, terms;
  int terms_at, padding;
};

struct alignas(16) Mask {
  Index mask, local;
};

__device__ inline int reads_one(Index mask, Index index) {
  const Index common = mask & (index | ONE);
  return __popc(int(common) ^ int(common >> 32)) & 1;
}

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
    extern __shared__ __align__(128) char shared[];
    return *reinterpret_cast<Complex *>(shared + (start_ ^ slot.bytes));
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

// Where a thread's amplitude k is, in the batch of states and in shared memory.
struct Places {
  const Pass &pass;
  Index first_index;
  Slot first_slot;

  template <typename Amplitude>
  __device__ Amplitude &in(Amplitude *states, int k) const {
    const Index bytes = first_index * sizeof(Complex) ^ (k ? pass.strides[k] : 0);
    return *(Amplitude *)((const char *)states + bytes);
  }

  __device__ Slot slot(int k) const { return k ? first_slot ^ Slot{pass.slots[k]} : first_slot; }

  __device__ void load(Tile tile, const Complex *states) const {
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) copy_to_shared(&tile[slot(k)], &in(states, k));
  }

  __device__ void store(Complex *states, Tile tile) const {
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) in(states, k) = tile[slot(k)];
  }
};

// Block b works for batch element b / chunks.
struct Grid {
  int state_bits, chunks;
  Index step;  // the base of tile number `chunks`
};

// A block's current tile. Its base counts from the start of the batch, since no mask reads the
// bits that number the elements. So little has to stay in registers while the stages run.
class TileWalk {
 public:
  __device__ TileWalk(const Pass &pass, const Grid &grid)
      : pass_(pass),
        grid_(grid),
        base_(Index(blockIdx.x / grid.chunks) << grid.state_bits |
              spread(blockIdx.x % grid.chunks)) {}

  __device__ Index base() const { return base_; }
  __device__ Index element() const { return base_ >> grid_.state_bits; }

  // False after the last tile. Setting the pivots lets carries pass through them.
  __device__ bool advance() {
    const Index before = element();
    base_ = ((base_ | pass_.pivots) + grid_.step) & ~pass_.pivots;
    return element() == before;
  }

  __device__ Places places() const {
    const int own = thread();
    return {pass_, combine<MAX_THREAD_BITS>(base_, pass_.basis, own), Slot::at(swizzle(own))};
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
  const Grid &grid_;
  Index base_;
};

// A term's pattern is the part of its mask that tells a thread's amplitudes apart. This is the sign
// that it gives amplitude k: the product of those for k % 4 and for the rest of k.
__device__ inline Real sign_of(int pattern, int k) {
  int odd = 0;
#pragma unroll
  for (int bit = 0; bit < REGISTER_BITS; bit++)
    if (k >> bit & 1) odd ^= pattern >> bit;
  return negated_if(odd, Real(1));
}

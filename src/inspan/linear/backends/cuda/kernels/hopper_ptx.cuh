// Hopper's barriers, bulk tensor copies and fragment moves, one instruction to a function.
#pragma once
#include "numeric_types.cuh"

using Address = unsigned;  // in shared memory

struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ inline Address shared_start() {
  extern __shared__ __align__(1024) char shared[];
  return Address(__cvta_generic_to_shared(shared));
}

// It orders no memory but what `Barrier::create` wrote, and so need not wait for any stores.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int REGISTERS>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

struct Barrier {
  static constexpr int BYTES = 8;
  Address address;

  __device__ void create(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ void arrive_in_block(int rank) const {
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [remote];}"
                 ::"r"(address), "r"(rank) : "memory");
  }

  __device__ void wait(int parity) const {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra AGAIN;}"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

__device__ inline void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void prefetch_line(const void *global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Loads read zeros outside the tensor, and stores write nothing there.
__device__ inline void load_box(Address target, const TensorMap &map, int column, int row,
                                Barrier landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(landed.address) : "memory");
}

// The same, to both blocks of the cluster.
__device__ inline void broadcast_box(Address target, const TensorMap &map, int column, int row,
                                     Barrier landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(landed.address), "h"(short(3))
               : "memory");
}

__device__ inline void store_box(const TensorMap &map, int column, int row, Address source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(column), "r"(row), "r"(source) : "memory");
}

// Waits until all but the last PENDING of this thread's stores have read their sources.
template <int PENDING>
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's use of shared memory before that of later bulk copies.
__device__ inline void fence_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A thread's share of 16 × 16 elements: the upper and lower rows on the left, then on the right.
struct Fragment {
  Pair pairs[4];
};

// Lane l gives the address of row l % 16 in the left or right half.
__device__ inline void store_fragment(Address row, const Fragment &f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3])
               : "memory");
}

__device__ inline Fragment load_fragment(Address row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
               : "r"(row) : "memory");
  return f;
}

template <typename Value>
__device__ inline Value load_shared(Address source) {
  return *static_cast<const Value *>(__cvta_shared_to_generic(source));
}

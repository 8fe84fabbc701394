// Thin wrappers of the PTX for clusters, mbarriers, TMA, ldmatrix and stmatrix.
#pragma once
#include "numeric_types.cuh"

using SmemAddress = unsigned;

struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ inline SmemAddress smem_start() {
  extern __shared__ __align__(1024) char shared[];
  return SmemAddress(__cvta_generic_to_shared(shared));
}

// The arrival is relaxed, so it waits for no stores. `MBarrier::init` has its own fence.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int REGISTERS>
__device__ inline void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

struct MBarrier {
  static constexpr int BYTES = 8;
  SmemAddress address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ void arrive_in_cta(int rank) const {
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [remote];}"
                 ::"r"(address), "r"(rank) : "memory");
  }

  __device__ void wait(int phase) const {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra AGAIN;}"
                 ::"r"(address), "r"(phase) : "memory");
  }
};

__device__ inline void prefetch_tensor_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void prefetch_line(const void *global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Out of bounds, TMA loads read zeros and TMA stores write nothing.
__device__ inline void tma_load(SmemAddress target, const TensorMap &map, int column, int row,
                                MBarrier barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier.address) : "memory");
}

// Loads the box into both CTAs of the cluster, and signals the mbarrier in each.
__device__ inline void tma_load_multicast(SmemAddress target, const TensorMap &map, int column,
                                          int row, MBarrier barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier.address), "h"(short(3))
               : "memory");
}

__device__ inline void tma_store(const TensorMap &map, int column, int row, SmemAddress source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(column), "r"(row), "r"(source) : "memory");
}

// Waits until all but the last PENDING of this thread's TMA stores have read their sources.
template <int PENDING>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's accesses to shared memory before those of later TMA copies.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A thread's part of a 16 × 16 matrix: one pair from each 8 × 8 quarter, in column-major order.
struct Fragment {
  Half2 pairs[4];
};

// Lane l gives the address of row l % 16 in the left or right half.
__device__ inline void stmatrix(SmemAddress row, const Fragment &f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3])
               : "memory");
}

__device__ inline Fragment ldmatrix(SmemAddress row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
               : "r"(row) : "memory");
  return f;
}

template <typename Value>
__device__ inline Value load_shared(SmemAddress source) {
  return *static_cast<const Value *>(__cvta_shared_to_generic(source));
}

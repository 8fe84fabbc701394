// Stores to the distributed shared memory of a thread block cluster, from Hopper on.
#pragma once
#include "barrier.cuh"
#include "butterflies.cuh"

__device__ inline void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Another block, whose shared memory is laid out like this one's.
struct Neighbour {
  unsigned distance;

  __device__ static Neighbour at(int rank, const void *shared) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(address_of(shared)), "r"(rank));
    return {address - address_of(shared)};
  }

  // Stores asynchronously to the neighbour's `place`. The neighbour's `arrivals` counts the bytes.
  __device__ void send(Complex value, Complex &place, Barrier &arrivals) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];"
        :
        : "r"(address_of(&place) + distance), "d"(value.re), "d"(value.im),
          "r"(address_of(&arrivals) + distance)
        : "memory");
  }
};

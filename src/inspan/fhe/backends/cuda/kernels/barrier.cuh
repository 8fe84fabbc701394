// An mbarrier in shared memory, from Hopper on. A thread can arrive, do other work, and wait later.
#pragma once

__device__ inline unsigned address_of(const void *shared) {
  return __cvta_generic_to_shared(shared);
}

struct Barrier {
  unsigned long long state;

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }

  // Arrives, and makes the current phase also wait for this many bytes from other blocks.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(this)),
                 "r"(bytes)
                 : "memory");
  }

#define WAIT(scope)                                                                  \
  asm volatile("{ .reg .pred done;\n"                                                \
               "again: mbarrier.try_wait.parity" scope ".shared.b64 done, [%0], %1;\n" \
               "@!done bra again; }" ::"r"(address_of(this)),                        \
               "r"(round & 1)                                                        \
               : "memory");                                                          \
  __syncwarp()

  // A whole warp waits together.
  __device__ void wait(int round) { WAIT(""); }
  __device__ void wait_for_cluster(int round) { WAIT(".acquire.cluster"); }
#undef WAIT
};

// Programmatic dependent launch (PDL). From Hopper on, a kernel can start before the previous one
// in its stream has ended, which hides most of its launch latency. All kernels here use it.
#pragma once

// Waits for the previous kernel, and so must precede every access to global memory. No later load
// may use `__ldg` or `__restrict__`, which promise that nothing writes the memory while this kernel
// runs.
__device__ inline void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. That must come after the wait, so that at most two kernels overlap.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void grid_dependency_sync() {
  grid_dependency_wait();
  launch_dependents();
}

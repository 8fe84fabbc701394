// Programmatic dependent launch (PDL). From Hopper on, a kernel can start before the previous one
// in its stream has ended, which hides most of its launch latency. All kernels here use it.
#pragma once

// Waits for the previous kernel, and so must precede every access to global memory. No later load
// may use `__ldg` or `__restrict__`, which promise that nothing writes the memory while this kernel
// runs.
//
// It also lets the next kernel start. That comes after the wait, so at most two kernels overlap.
__device__ inline void grid_dependency_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

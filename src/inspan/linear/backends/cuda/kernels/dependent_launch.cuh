// From Hopper on, a kernel can start while the one ahead of it in the stream ends. That hides most
// of its launch.
#pragma once

// Must precede all use of global memory. No load after it may be `__ldg` or through `__restrict__`:
// those promise that nothing writes the memory while this kernel runs.
//
// It also lets the next kernel start. That comes after the wait, so at most two kernels overlap.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

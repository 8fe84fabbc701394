// The way between one warp's registers and global memory, in subtiles of 16 × 64.
//
// Two slots in shared memory alternate, each with a buffer for every output of the operation. While
// the warp works in one, TMA stores the other, and then loads the next subtile's inputs into it.
// Results overwrite the inputs. Rows that are not aligned leave by plain stores instead.
#pragma once
#include "hopper_layout.cuh"

// The slot of a subtile, whose `number` counts all those that the warp stores.
class Slot {
 public:
  __device__ Slot(const Arguments &in, int warp, unsigned number)
      : in_(in), warp_(warp), slot_(number % SLOTS), phase_(number / SLOTS % 2) {}

  // The warp's last PENDING stores are from the other slot.
  template <int PENDING>
  __device__ void load_inputs(int row, int column) const {
    const MBarrier barrier = input_barrier(warp_, slot_);
    fence_proxy_async();
    __syncwarp();
    if (lane() != 0) return;
    tma_store_wait<PENDING>();
    barrier.arrive_expect_tx(Operation::INPUTS * SUBTILE_BYTES);
#pragma unroll
    for (int i = 0; i < Operation::INPUTS; i++)
      tma_load(buffer(i), in_.inputs[i], column, row, barrier);
  }

  // Waits until the slot holds its inputs, or is free if there are none.
  __device__ void acquire() const {
    if (Operation::INPUTS) return input_barrier(warp_, slot_).wait(phase_);
    if (ALIGNED_OUTPUT && lane() == 0) tma_store_wait<Operation::OUTPUTS>();
    __syncwarp();
  }

  __device__ Fragment read(int i, int f) const { return ldmatrix(own_row(i, f)); }

  __device__ void write(int i, int f, const Fragment &fragment) const {
    stmatrix(own_row(i, f), fragment);
  }

  // Stores the slot's buffers in the outputs from `first` on.
  __device__ void store(int first, int row, int column) const {
    if (ALIGNED_OUTPUT) fence_proxy_async();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Operation::OUTPUTS; i++) {
      if (!ALIGNED_OUTPUT)
        store_unaligned(in_.unaligned_outputs[first + i], row, column, buffer(i));
      else if (lane() == 0)
        tma_store(in_.outputs[first + i], column, row, buffer(i));
    }
  }

  // Must follow `store`. Rows past M add nothing, since TMA loads x as zeros there.
  __device__ void store_column_sums(int row, int column) const {
    float2 sum{0, 0};
#pragma unroll
    for (int r = 0; r < SUBTILE_M; r++) {
      const float2 values = unpack(load_shared<Half2>(buffer(0) + swizzled(r, 2 * lane())));
      sum = {sum.x + values.x, sum.y + values.y};
    }
    const int columns = in_.columns[0], own = column + 2 * lane();
    if (row < in_.rows && own < columns)
      *reinterpret_cast<float2 *>(in_.column_sums + Index(row / SUBTILE_M) * columns + own) = sum;
  }

 private:
  static_assert(ALIGNED_OUTPUT || !Operation::INPUTS);

  __device__ static int swizzled(int row, int column) {
    return row * SWIZZLE_BYTES + (column * int(sizeof(Half)) ^ row % 8 * 16);
  }

  __device__ SmemAddress buffer(int i) const { return subtile_buffer(warp_, slot_, i); }

  // The row of fragment `f` whose address this lane gives to ldmatrix and stmatrix.
  __device__ SmemAddress own_row(int i, int f) const {
    return buffer(i) + swizzled(lane() % 16, f * 16 + lane() / 16 * 8);
  }

  __device__ void store_unaligned(Half *output, int row, int column, SmemAddress source) const {
    const int rows = in_.rows - row, remaining = in_.columns[0] - column - lane();
    Half *target = output + Index(row) * in_.columns[0] + column + lane();
#pragma unroll 8
    for (int r = 0; r < SUBTILE_M; r++, target += in_.columns[0])
#pragma unroll
      for (int offset = 0; offset < SUBTILE_N; offset += WARP) {
        const Half value = load_shared<Half>(source + swizzled(r, offset + lane()));
        if (r < rows && offset < remaining) target[offset] = value;
      }
  }

  const Arguments &in_;
  const int warp_, slot_, phase_;
};

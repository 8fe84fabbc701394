// The Hopper GEMM's epilogue, for one warp's 16 rows of a tile.
//
// It takes the sums from the stash, applies the operation, and sends the results through the
// subtile slots. That runs in slices of a few fragments, each overlapped with one k-tile of the
// next tile's mainloop. With SAVES_PREACT, each subtile is followed by a copy of its sums.
#pragma once
#include "hopper_stash.cuh"
#include "hopper_subtiles.cuh"

class Epilogue {
 public:
  __device__ Epilogue(const Arguments &in, const Stash &stash, int warp)
      : in_(in), stash_(stash), warp_(warp) {}

  // Must follow the previous tile's last slice.
  __device__ void begin(Tile tile) {
    tile_ = tile, tiles_++;
    if (Operation::INPUTS) slot_of(0, 0).load_inputs<Operation::OUTPUTS>(tile.row, tile.column);
  }

  template <int SLICE>
  __device__ void run_slice() const {
    if (tile_.row < 0) return;
    constexpr int FIRST = first_step(SLICE), END = first_step(SLICE + 1);
#pragma unroll
    for (int step = FIRST; step < END; step++)
      run_step(step / FRAGMENTS / PASSES, step / FRAGMENTS % PASSES, step % FRAGMENTS);
  }

 private:
  // A step is one fragment of one pass over a subtile. The first pass applies the operation.
  static constexpr int PASSES = 1 + SAVES_PREACT * Operation::WEIGHTS;
  static constexpr int STEPS = OUTPUT_SUBTILES * PASSES * FRAGMENTS;
  static_assert(!SAVES_PREACT || (!Operation::INPUTS && Operation::OUTPUTS == 1));

  // The cost of the steps before this one. The operation takes about three times a copy's time.
  __device__ static constexpr int cost_before(int step) {
    const int within = step % (PASSES * FRAGMENTS), subtiles = step / (PASSES * FRAGMENTS);
    return step + 2 * (subtiles * FRAGMENTS + (within < FRAGMENTS ? within : FRAGMENTS));
  }

  __device__ static constexpr int first_step(int slice) {
    int step = 0;
    while (cost_before(step) * EPILOGUE_SLICES < cost_before(STEPS) * slice) step++;
    return step;
  }

  __device__ int column_of(int subtile) const { return tile_.column + subtile * SUBTILE_N; }

  // With an even number of passes in a tile, the compiler knows which slot this is.
  __device__ Slot slot_of(int subtile, int pass) const {
    return Slot(in_, warp_, (tiles_ * OUTPUT_SUBTILES + subtile) * PASSES + pass);
  }

  __device__ void run_step(int subtile, int pass, int f) const {
    const Slot slot = slot_of(subtile, pass);
    if (f == 0) slot.acquire();
    if (pass == 0)
      apply_operation(slot, subtile, f);
    else
      slot.write(0, f, stash_.fragment(pass - 1, subtile, f));
    // By now, TMA has had time to read the other slot.
    if (Operation::INPUTS && f == 0 && subtile + 1 < OUTPUT_SUBTILES)
      slot_of(subtile + 1, 0).load_inputs<0>(tile_.row, column_of(subtile + 1));
    if (f + 1 < FRAGMENTS) return;
    slot.store(tile_.weight + pass, tile_.row, column_of(subtile));
    if (Operation::SUMS_COLUMNS) slot.store_column_sums(tile_.row, column_of(subtile));
  }

  __device__ void apply_operation(const Slot &slot, int subtile, int f) const {
    Fragment stashed[Operation::WEIGHTS], matrices[Operation::OUTPUTS] = {};
#pragma unroll
    for (int w = 0; w < Operation::WEIGHTS; w++) stashed[w] = stash_.fragment(w, subtile, f);
#pragma unroll
    for (int i = 0; i < Operation::INPUTS; i++) matrices[i] = slot.read(i, f);
#pragma unroll
    for (int p = 0; p < 4; p++) {
      Half2 sums[Operation::WEIGHTS], values[Operation::OUTPUTS];
#pragma unroll
      for (int w = 0; w < Operation::WEIGHTS; w++) sums[w] = stashed[w].pairs[p];
#pragma unroll
      for (int i = 0; i < Operation::OUTPUTS; i++) values[i] = matrices[i].pairs[p];
      Operation::apply(sums, values);
#pragma unroll
      for (int i = 0; i < Operation::OUTPUTS; i++) matrices[i].pairs[p] = values[i];
    }
#pragma unroll
    for (int i = 0; i < Operation::OUTPUTS; i++) slot.write(i, f, matrices[i]);
  }

  const Arguments &in_;
  const Stash &stash_;
  const int warp_;
  Tile tile_{-1};
  unsigned tiles_ = -1;  // before this one
};

// The decoding GEMM's mainloop. Each warp has a pipeline of its own, with STAGES k-tiles in shared
// memory, so it never waits for another warp.
//
// The weights are the MMA's A operand and x is its B operand, which has only eight rows. A lane
// reads whole vectors, and not the pairs that the MMA expects. That permutes K, for both alike.
#pragma once
#include "decoding_layout.cuh"
#include "e4m3.cuh"

constexpr int MMAS_M = TILE_M / 8, MMAS_N = TILE_N / 16;
constexpr int QUAD = 4;                               // the lanes that share a row in an MMA
constexpr int STEPS = TILE_K / (QUAD * VECTOR_K);     // each takes one vector of a row's weights
constexpr int X_PER_WEIGHT = VECTOR_K / VECTOR_SIZE;  // the vectors of x for one of those

// Copies a vector to shared memory, or writes zeros without reading the source.
__device__ inline void copy_async(Vector *target, const void *source, bool reads) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(reads ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of the warp's copies, apart from the last PENDING groups.
template <int PENDING>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}

#if BFLOAT16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#endif

__device__ inline void mma(float (&sums)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline Half2 weight_pair(const Vector &weights, int pair) {
  return FP8 ? unpack_fp8(weights.pairs[pair / 2], pair % 2) : weights.pairs[pair];
}

// One operand's k-tile in shared memory, in rows of PITCH vectors. A lane reads RUN adjacent
// vectors in each step. Odd rows are swizzled, so that two quads cover all banks.
template <int RUN>
struct Swizzled {
  static constexpr int PITCH = STEPS * QUAD * RUN, ROWS_PER_COPY = WARP / PITCH;

  __device__ static int at(int row, int vector) {
    return row * PITCH + (vector ^ (row & 1) * (RUN == 1 ? QUAD : 1));
  }

  __device__ static int copied_row(int copy) { return copy * ROWS_PER_COPY + lane() / PITCH; }
  __device__ static int copied_vector() { return lane() % PITCH; }
  __device__ static int read_vector(int step) { return (step * QUAD + lane() % QUAD) * RUN; }
};

class Mainloop {
  using Weights = Swizzled<1>;
  using X = Swizzled<X_PER_WEIGHT>;
  static constexpr int WEIGHT_VECTORS = TILE_N * Weights::PITCH;
  static constexpr int WEIGHT_COPIES = WEIGHT_VECTORS / WARP, X_COPIES = TILE_M * X::PITCH / WARP;
  static constexpr int STRIDE_K = WARPS * TILE_K;
  static_assert(STAGES * WEIGHT_VECTORS * sizeof(Vector) >= TILE_M * SUMS_PITCH * sizeof(float));

  const Tile &tile;
  Vector *stages;  // each has the weights, and then only those rows of x that exist
  const char *weight_sources[WEIGHT_COPIES];
  const Half *x_source;
  int remaining;  // of K, from the current k-tile on
  float sums[MMAS_N][MMAS_M][4] = {};

  __device__ static int stage_vectors(const Tile &tile) {
    return WEIGHT_VECTORS + tile.rows * X::PITCH;
  }

  // Starts to copy the k-tile that lies `offset` after the current one.
  __device__ void fetch(Vector *stage, int offset) const {
    const bool has_weights = Weights::copied_vector() * VECTOR_K < remaining - offset;
    const bool has_x = X::copied_vector() * VECTOR_SIZE < remaining - offset;
#pragma unroll
    for (int i = 0; i < WEIGHT_COPIES; i++)
      copy_async(stage + Weights::at(Weights::copied_row(i), Weights::copied_vector()),
                 weight_sources[i] + offset * WEIGHT_BYTES, has_weights);
#pragma unroll
    for (int i = 0; i < X_COPIES; i++) {
      if (X::copied_row(i) >= tile.rows) break;
      copy_async(stage + WEIGHT_VECTORS + X::at(X::copied_row(i), X::copied_vector()),
                 x_source + i * X::ROWS_PER_COPY * tile.in.x_pitch + offset, has_x);
    }
  }

  struct Fragments {
    Vector weights[2 * MMAS_N], x[MMAS_M][X_PER_WEIGHT];
  };

  // Rows past the last one of x repeat it, and their sums are dropped.
  __device__ Fragments read(const Vector *stage, int step) const {
    Fragments fragments;
#pragma unroll
    for (int n = 0; n < 2 * MMAS_N; n++)
      fragments.weights[n] = stage[Weights::at(8 * n + lane() / QUAD, Weights::read_vector(step))];
#pragma unroll
    for (int m = 0; m < MMAS_M; m++) {
      const int row = min(8 * m + lane() / QUAD, tile.rows - 1);
#pragma unroll
      for (int v = 0; v < X_PER_WEIGHT; v++)
        fragments.x[m][v] = stage[WEIGHT_VECTORS + X::at(row, X::read_vector(step) + v)];
    }
    return fragments;
  }

  __device__ void multiply(const Fragments &fragments) {
#pragma unroll
    for (int pair = 0; pair < VECTOR_K / 2; pair += 2)
#pragma unroll
      for (int n = 0; n < MMAS_N; n++) {
        const Vector &upper = fragments.weights[2 * n], &lower = fragments.weights[2 * n + 1];
        const Half2 a[4] = {weight_pair(upper, pair), weight_pair(lower, pair),
                            weight_pair(upper, pair + 1), weight_pair(lower, pair + 1)};
#pragma unroll
        for (int m = 0; m < MMAS_M; m++) {
          const Half2 *b = fragments.x[m][pair / 4].pairs + pair % 4;
          mma(sums[n][m], a, b[0], b[1]);
        }
      }
  }

 public:
  // A warp's shared memory. In the end it holds the warp's sums, as [row][SUMS_PITCH].
  __device__ static Vector *memory_of(const Tile &tile, int warp) {
    extern __shared__ Vector shared[];
    return shared + warp * STAGES * stage_vectors(tile);
  }

  // This touches no memory.
  __device__ explicit Mainloop(const Tile &tile) : tile(tile) {
    // The shuffle tells the compiler that the warp never diverges on this.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), k = warp * TILE_K;
    stages = memory_of(tile, warp);
    remaining = tile.in.inner - k;
    x_source = tile.in.x + (tile.first_row + X::copied_row(0)) * tile.in.x_pitch + k +
               X::copied_vector() * VECTOR_SIZE;
#pragma unroll
    for (int i = 0; i < WEIGHT_COPIES; i++)
      weight_sources[i] = tile.weights_of(Weights::copied_row(i)) +
                          (k + Weights::copied_vector() * VECTOR_K) * WEIGHT_BYTES;
  }

  __device__ void start() const {
#pragma unroll
    for (int s = 0; s < STAGES; s++) {
      if (s * STRIDE_K < remaining) fetch(stages + s * stage_vectors(tile), s * STRIDE_K);
      commit_copies();
    }
  }

  __device__ void finish() {
#pragma unroll 1
    for (int s = 0; remaining > 0; s = s + 1 < STAGES ? s + 1 : 0) {
      Vector *stage = stages + s * stage_vectors(tile);
      wait_for_copies<STAGES - 1>();
      Fragments fragments[STEPS];
#pragma unroll
      for (int step = 0; step < STEPS; step++) fragments[step] = read(stage, step);
      __syncwarp();
      if (STAGES * STRIDE_K < remaining) fetch(stage, STAGES * STRIDE_K);
      commit_copies();
#pragma unroll
      for (const Fragments &each : fragments) multiply(each);
#pragma unroll
      for (const char *&source : weight_sources) source += STRIDE_K * WEIGHT_BYTES;
      x_source += STRIDE_K;
      remaining -= STRIDE_K;
    }

    float *target = reinterpret_cast<float *>(stages);
#pragma unroll
    for (int n = 0; n < MMAS_N; n++)
#pragma unroll
      for (int m = 0; m < MMAS_M; m++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const int row = 8 * m + lane() % QUAD * 2 + i % 2;
          target[row * SUMS_PITCH + 16 * n + i / 2 * 8 + lane() / QUAD] = sums[n][m][i];
        }
  }
};

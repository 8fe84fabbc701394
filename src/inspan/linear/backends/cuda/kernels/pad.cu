// Copies up to three stacks of matrices into aligned ones, with zeros added to their rows and
// columns. Each thread writes one octet; those of the first copy come first.
#include "vectors.cuh"
#include "dependent_launch.cuh"

struct Copy {
  const Half *source;
  Octet *target;
  Index rows, columns, batch_stride, pitch;  // of the source
  Index target_rows, row_octets, octets;
};

struct Copies {
  Copy of[MAX_COPIES];
};

__device__ inline void copy_octet(const Copy &copy, Index octet) {
  const Index line = octet / copy.row_octets, column = (octet - line * copy.row_octets) * OCTET;
  const Index matrix = line / copy.target_rows, row = line - matrix * copy.target_rows;
  const Half *source = copy.source + matrix * copy.batch_stride + row * copy.pitch + column;
  copy.target[octet] = load_octet<false>(source, row < copy.rows ? copy.columns - column : 0);
}

extern "C" __global__ void pad(const __grid_constant__ Copies copies) {
  Index octet = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  await_previous_kernel();
  for (const Copy &copy : copies.of) {
    if (octet < copy.octets) return copy_octet(copy, octet);
    octet -= copy.octets;
  }
}

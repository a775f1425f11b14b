// Copies the rows that an index names, for a product that does not gather them itself.
#include "common.cuh"

constexpr int kThreads = 256, kInFlight = 4;

// Threads run along the target's contiguous axis: its rows, if `down`. With kScatters, the index is
// a permutation that names the target's rows.
template <class Unit, bool kScatters>
__global__ void __launch_bounds__(kThreads)
    gather_rows(Matrix<Unit> source, const i32* index, Matrix<Unit> target, i64 rows, i64 columns,
                i64 down) {
  join_chain();
  Unit values[kInFlight], *to[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    // Threads past the end repeat the last element.
    const i64 n =
        min((i64(blockIdx.x) * kInFlight + i) * kThreads + threadIdx.x, rows * columns - 1);
    const i64 inner = down ? rows : columns, slow = n / inner, fast = n - slow * inner;
    const i64 row = down ? fast : slow, column = down ? slow : fast;
    values[i] = *source.at(0, kScatters ? row : index[row], column);
    to[i] = target.at(0, kScatters ? min(u32(index[row]), u32(rows - 1)) : row, column);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) *to[i] = values[i];
}

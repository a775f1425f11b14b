// From sorted rows back to their tokens. Every sum is float32, in an order that shapes alone fix.
#include "common.cuh"

constexpr int kThreads = 256;

// The experts' biases, with each sorted row's expert. Null `matrix.data` stands for none.
template <class T>
struct Biases {
  Matrix<T> matrix;
  const i32* groups;

  __device__ __forceinline__ Pack<T> load(int row, i64 column, i64 count) const {
    return matrix.load(0, groups[row], column, count);
  }
};

// A thread makes one pack of a token, and has the packs of kInFlight choices on their way.
template <class T, class Bias, class Out, bool kPacked>
__global__ void __launch_bounds__(kThreads)
    combine(Matrix<T> rows, const i32* places, Biases<Bias> biases, const float* weights,
            Matrix<Out> out, i64 tokens, i64 top_k, i64 columns) {
  constexpr int kInFlight = 8 / sizeof(T);
  const i64 packs = ceil_div<i64>(columns, kPack), n = i64(blockIdx.x) * kThreads + threadIdx.x;
  const i64 token = n / packs, column = (n - token * packs) * kPack, count = columns - column;
  wait_for_previous_kernel();
  if (token >= tokens) return;
  float sums[kPack] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kInFlight) {
    int row[kInFlight];
    Pack<T> loaded[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      row[j] = first + j < top_k ? places[token * top_k + first + j] : -1;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      if (row[j] >= 0) loaded[j] = rows.template read<kPacked>(0, row[j], column, count);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
      for (int e = 0; e < kPack; ++e) sums[e] += loaded[j].get(e);
      if (row[j] < 0 || !biases.matrix.data) continue;
      const Pack<Bias> bias = biases.load(row[j], column, count);
#pragma unroll
      for (int e = 0; e < kPack; ++e) sums[e] = fmaf(weights[row[j]], bias.get(e), sums[e]);
    }
  }
  out.template write<kPacked>(0, token, column, count, Pack<Out>::round(sums));
}

// A choice gets its row's value. With biases, a warp takes each choice, and adds the product of
// the token's gradient and the expert's bias.
template <class T, class Bias, bool kBiased>
__global__ void __launch_bounds__(kThreads)
    unsort(const float* values, const i32* places, Biases<Bias> biases, Matrix<T> grad, float* out,
           i64 choices, i64 top_k, i64 columns) {
  constexpr int kLanes = kBiased ? 32 : 1;
  const i64 n = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
  if (n >= choices) return;
  const int row = places[n], lane = threadIdx.x % kLanes;
  float sum = 0.0f;
  if constexpr (kBiased) {
    for (i64 column = lane * kPack; row >= 0 && column < columns; column += kLanes * kPack) {
      const Pack<T> dy = grad.load(0, n / top_k, column, columns - column);
      const Pack<Bias> bias = biases.load(row, column, columns - column);
#pragma unroll
      for (int e = 0; e < kPack; ++e) sum = fmaf(dy.get(e), bias.get(e), sum);
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (lane == 0) out[n] = row < 0 ? 0.0f : values[row] + sum;
}

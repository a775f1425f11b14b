// Largest magnitudes and sums over packs, warps, tiles and blocks.
#pragma once
#include "tile.cuh"

constexpr float kLargestFloat = 3.402823466e+38f;

// Magnitudes order as their bits do, with NaN above infinity. So an integer maximum keeps NaN.
__device__ __forceinline__ u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }

// The larger magnitude of each element of two words, with any sign. NaN wins.
template <class T>
__device__ __forceinline__ u32 larger_magnitudes(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (is_same<T, bf16>) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (is_same<T, f16>) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (sizeof(T) == 2) return a;
#endif
  return sizeof(T) == 4 ? max(a & 0x7fffffffu, b & 0x7fffffffu)
                        : __vmaxu2(a & 0x7fff7fffu, b & 0x7fff7fffu);
}

template <class T>
__device__ __forceinline__ u32 largest_magnitude(const Pack<T>* packs, int count = 1) {
  constexpr int kWords = kPack / Pack<T>::kPerWord;
  u32 largest = packs[0].words[0];
#pragma unroll
  for (int i = 1; i < count * kWords; ++i)
    largest = larger_magnitudes<T>(largest, packs[i / kWords].words[i % kWords]);
  if constexpr (sizeof(T) == 2) {
    largest = magnitude_bits(to_float(T{u16(larger_magnitudes<T>(largest, largest >> 16))}));
  }
  return largest;
}

// The maximum over each aligned run of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ u32 lanes_max(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum over each aligned run of kLanes lanes, in a fixed order.
template <int kLanes>
__device__ __forceinline__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A patch's eight rows, dealt out among a run of kLanes lanes. Whatever is done once for each row
// is then done by one lane, not by all.
template <int kLanes>
struct RowShares {
  static constexpr int kOwners = kLanes < kPack ? kLanes : kPack, kEach = kPack / kOwners;

  __device__ __forceinline__ static int first_row() { return threadIdx.x % kOwners * kEach; }
  __device__ __forceinline__ static bool is_owner() { return threadIdx.x % kLanes < kOwners; }

  // Leaves in values[0 .. kEach) the maxima, over the run, of this lane's rows.
  __device__ __forceinline__ static void gather_max(u32 (&values)[kPack]) {
#pragma unroll
    for (int distance = kOwners / 2; distance; distance /= 2) {
      const bool upper = threadIdx.x & distance;
#pragma unroll
      for (int i = 0; i < distance * kEach; ++i) {
        const u32 low = values[i], high = values[i + distance * kEach];
        values[i] =
            max(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, distance));
      }
    }
    if (kLanes > kOwners)
      values[0] = max(values[0], __shfl_xor_sync(kAllLanes, values[0], kOwners));
  }

  __device__ __forceinline__ static float of_row(const float (&own)[kEach], int row) {
    return __shfl_sync(kAllLanes, own[row % kEach], row / kEach, kOwners);
  }
};

// The maximum over the block, for every thread. Calls that no barrier separates need their own
// kUse.
template <int kUse = 0>
__device__ __forceinline__ u32 block_max(u32 value) {
  __shared__ u32 of_warp[32];
  value = __reduce_max_sync(kAllLanes, value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes,
                           threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0);
}

__device__ __forceinline__ void raise(float* amax, u32 bits) {
  atomicMax(reinterpret_cast<u32*>(amax), bits);
}

// Raises `*amax`, which started at zero, to the largest magnitude in the block's patches.
template <int kUse = 0, class T>
__device__ __forceinline__ void raise_to_tile(float* amax, const Patch<T>& patch) {
  const u32 largest = block_max<kUse>(largest_magnitude(patch, kPack));
  if (threadIdx.x == 0) raise(amax, largest);
}

// Combines a tile's rows in a fixed order, and calls finish(column, value) for each column.
template <class T, class Combine, class Finish>
__device__ __forceinline__ void reduce_columns(const Tile& tile, const Patch<T>& patch,
                                               Combine combine, Finish finish) {
  __shared__ float of_warp[kTileThreads / 32][kPack][kPatches];
#pragma unroll
  for (int e = 0; e < kPack; ++e) {
    float value = patch[0].get(e);
#pragma unroll
    for (int i = 1; i < kPack; ++i) value = combine(value, patch[i].get(e));
    value = combine(value, __shfl_xor_sync(kAllLanes, value, kPatches));
    if (Tile::y() % 2 == 0) of_warp[Tile::y() / 2][e][Tile::x()] = value;
  }
  __syncthreads();
  const int e = Tile::y(), column = Tile::x() * kPack + e;
  if (e >= kPack || column >= tile.columns) return;
  float value = of_warp[0][e][Tile::x()];
#pragma unroll
  for (int warp = 1; warp < kTileThreads / 32; ++warp)
    value = combine(value, of_warp[warp][e][Tile::x()]);
  finish(tile.first_column + column, value);
}

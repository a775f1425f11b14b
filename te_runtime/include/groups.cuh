// The table that says where each group lies. ops/groups/schedule.cu fills it.
#pragma once

#include "common.cuh"

constexpr int kSpare = -1;  // in place of a group, for rows that belong to none

// A range of the ragged axis, and the number of its first row tile.
struct alignas(16) Span {
  i32 group, start, size, first_tile;
};

// One span for each group, then two for the spare rows before and after them, then one whose
// `first_tile` is the number of tiles. With no `spans`, each group is a matrix of `rows` rows.
struct GroupTable {
  Span* spans;
  i64 count;  // without that last one
  i64 rows;
  i64 tiles_each;  // 0 where a group's size decides

  __device__ __forceinline__ Span operator[](int index) const {
    return spans ? spans[index] : Span{index, 0, i32(rows), index * i32(tiles_each)};
  }

  __device__ __forceinline__ int tiles() const { return (*this)[count].first_tile; }

  // The index of the span that holds a row tile.
  __device__ __forceinline__ int find(int tile) const {
    if (!spans) return u32(tile) / u32(tiles_each);
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (spans[middle].first_tile <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The same by a whole warp, which waits for a fifth as many loads.
  __device__ __forceinline__ int find_as_warp(int tile) const {
    if (!spans) return find(tile);
    int low = 0;
    for (int length = count; length > 1;) {
      const int step = ceil_div(length, 32), offset = threadIdx.x % 32 * step;
      const bool is_reached = offset < length && spans[low + offset].first_tile <= tile;
      const int passed = (__popc(__ballot_sync(kAllLanes, is_reached)) - 1) * step;
      low += passed, length = min(step, length - passed);
    }
    return low;
  }
};

// A constant, one float on the device, or one for each group.
struct Factor {
  const float* pointer;
  i64 stride, count;
  double constant;

  __device__ __forceinline__ float get(int group) const {
    return pointer ? pointer[group * stride] : float(constant);
  }

  __device__ __forceinline__ bool is_all_zeros() const {
#pragma unroll 1
    for (int group = 0; group < int(count); ++group) {
      if (get(group) != 0.0f) return false;
    }
    return true;
  }
};

// A vector of i32 or i64.
struct Integers {
  const void* data;
  i64 stride, wide;

  __device__ i64 operator[](i64 i) const {
    return wide ? static_cast<const i64*>(data)[i * stride]
                : static_cast<const i32*>(data)[i * stride];
  }
};

// The sum of the values of this lane and those before it.
template <class T>
__device__ __forceinline__ T running_sum_in_warp(T value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// Where a generated epilogue's results go. Each output's State lasts for one tile: start() makes
// it, put() takes each pack, and finish() ends it. Whole warps call them, also beyond the edges.
#pragma once

#include "gemm/epilogue.cuh"

struct Stateless {
  struct State {};

  __device__ __forceinline__ State start(const Place&) const { return {}; }

  template <int kPacks>
  __device__ __forceinline__ void finish(const Place&, i64, State&) const {}
};

template <class T, Access kAccess, int kLane>
struct Output : Stateless {
  Matrix<T> matrix;

  __device__ __forceinline__ void put(const Place& at, const Lanes& lanes, State&) const {
    float values[kPack];
#pragma unroll
    for (int e = 0; e < kPack; ++e) values[e] = keep_nonfinite<T>(lanes[kLane][e]);
    if constexpr (kAccess == Access::kPacked) {
      store_if(at.count > 0, at.pack_in(matrix), Pack<T>::round(values));
    } else {
      matrix.store(at.batch, at.row, at.column, at.count, Pack<T>::round(values));
    }
  }
};

template <class T>
struct InterleavedOutput : Stateless {
  Matrix<T> matrix;

  __device__ __forceinline__ void put(const Place& at, const Lanes& lanes, State&) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[kPack];
#pragma unroll
      for (int e = 0; e < kPack; ++e)
        values[e] = keep_nonfinite<T>(lanes[e % 2][half * kPack / 2 + e / 2]);
      store_if(at.count > 0, at.pack_in<2>(matrix) + half, Pack<T>::round(values));
    }
  }
};

// ---- Reductions, whose partial results ops/gemm/reductions.py finishes -------------------------

constexpr int kRunPacks = 8, kRun = kRunPacks * kPack;  // the columns of one partial result

// Over the threads whose lanes differ only in the bits from kFirst up to kEnd.
template <class Reduction, int kFirst, int kEnd>
__device__ __forceinline__ float across_lanes(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2)
    value = Reduction::of(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Over the first `count` values of each of the threads that hold a run.
template <class Reduction>
__device__ __forceinline__ float across_run(const float (&values)[kPack], int count) {
  float value = Reduction::identity();
#pragma unroll
  for (int e = 0; e < kPack; ++e) value = e < count ? Reduction::of(value, values[e]) : value;
  return across_lanes<Reduction, 1, kRunPacks>(value);
}

// One value for each row. `partials` goes by batch, row and run.
template <class Reduction>
struct OverColumns : Stateless {
  Matrix<f32> partials;

  __device__ __forceinline__ void put(const Place& at, const Lanes& lanes, State&) const {
    const float value = across_run<Reduction>(lanes[0], at.count);
    const u32 run = u32(at.column) / kRun;
    store_if(at.count > 0 && run * kRun == at.column, partials.at(u32(at.batch), u32(at.row), run),
             value);
  }
};

// One value for each column or, with kColumnsToo, each run. Each warp of each tile has its own
// row of `partials`, its slot.
template <class Reduction, int kLane, bool kColumnsToo>
struct OverRows {
  using State = Pack<f32>;
  Matrix<f32> partials;

  __device__ __forceinline__ State start(const Place&) const {
    State state;
#pragma unroll
    for (u32& word : state.words) word = __float_as_uint(Reduction::identity());
    return state;
  }

  __device__ __forceinline__ void put(const Place& at, const Lanes& lanes, State& state) const {
    if (at.count <= 0) return;
#pragma unroll
    for (int e = 0; e < kPack; ++e)
      state.words[e] = __float_as_uint(Reduction::of(state.get(e), lanes[kLane][e]));
  }

  template <int kPacks>
  __device__ __forceinline__ void finish(const Place& at, i64 slot, State& state) const {
    float values[kPack];
#pragma unroll
    for (int e = 0; e < kPack; ++e) values[e] = across_lanes<Reduction, kPacks, 32>(state.get(e));
    const bool speaks = threadIdx.x % 32 < kPacks && at.count > 0;
    if constexpr (kColumnsToo) {
      const float value = across_run<Reduction>(values, at.count);
      if (speaks && at.column % kRun == 0) *partials.at(0, slot, at.column / kRun) = value;
    } else if (speaks) {
      partials.store(0, slot, at.column, at.count, Pack<f32>::round(values));
    }
  }
};

// The outputs that quantize, as those of quantize/sinks.cuh do. Their packs are whole and aligned,
// and they leave spare rows alone. `At` is the Place of sm90/fused_store.cuh.
#pragma once

#include "gemm/outputs.cuh"
#include "quantize/rules.cuh"

// What both casts share: the codes of each lane, and the amax of each group or of all.
template <class Q, int kLanes>
struct Cast {
  struct State {
    Largest largest;
    float multiplier;
  };
  Matrix<Q> codes[kLanes];
  Amax amax;
  i64 by_group;

  template <int kPacks>
  __device__ __forceinline__ void finish(const Place& at, i64, State& state) const {
    if (!amax.is_wanted()) return;
    const u32 all = __reduce_max_sync(kAllLanes, state.largest.all);
    const u32 finite = __reduce_max_sync(kAllLanes, state.largest.finite);
    if (threadIdx.x % 32 == 0 && amax.all) raise(amax.all + group(at), all);
    if (threadIdx.x % 32 == 0 && amax.finite) raise(amax.finite + group(at), finite);
  }

  __device__ __forceinline__ int group(const Place& at) const { return by_group ? at.batch : 0; }

  __device__ __forceinline__ static bool is_wanted(const Place& at) {
    return at.count > 0 && !at.spare;
  }

  // Gives the pack's largest finite magnitude. See screen().
  __device__ __forceinline__ static u32 measure(const Place& at, Pack<f32>& pack, State& state) {
    const Largest own = is_wanted(at) ? screen(&pack) : Largest{};
    state.largest = {max(state.largest.all, own.all), max(state.largest.finite, own.finite)};
    return own.finite;
  }

  __device__ __forceinline__ Pack<Q> store(const Place& at, int lane, const Pack<f32>& pack,
                                           float multiplier) const {
    float values[kPack];
#pragma unroll
    for (int e = 0; e < kPack; ++e) values[e] = pack.get(e) * multiplier;
    const Pack<Q> rounded = Pack<Q>::round(values);
    store_if(is_wanted(at), at.pack_in(codes[lane]), rounded);
    return rounded;
  }
};

// A given scale for the tensor, or for each group.
template <class Q, int kLanes, bool kTransposes>
struct TensorCast : Cast<Q, kLanes> {
  using typename Cast<Q, kLanes>::State;
  static constexpr int kTransposedLanes = kLanes * kTransposes;
  Matrix<Q> transposed[kLanes];
  TensorScale<Q> scale;
  i64 groups;

  // A second run, which knows the amax, has nothing to do unless a scale was badly off.
  __device__ __forceinline__ bool is_needed() const {
    return scale.settle(groups) || !scale.measured;
  }

  __device__ __forceinline__ State start(const Place& at) const {
    return {{}, scale.of(this->group(at))};
  }

  template <class At>
  __device__ __forceinline__ void put(const At& at, const Lanes& lanes, State& state) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      Pack<f32> pack = Pack<f32>::round(lanes[lane]);
      this->measure(at, pack, state);
      const Pack<Q> rounded = this->store(at, lane, pack, state.multiplier);
      if constexpr (kTransposes) at.kept[lane] = {rounded.words[0], rounded.words[1]};
    }
  }
};

// A scale for each 128 columns of a row or, with kTall, of a tile's 128 rows. The store then goes
// over the tile twice, and first only measures.
template <class Q, int kLanes, bool kTall>
struct BlockCast : Cast<Q, kLanes> {
  struct State : Cast<Q, kLanes>::State {
    u32 of_tile[kLanes];
  };
  static constexpr int kTransposedLanes = 0;
  Matrix<f32> scales[kLanes];
  i64 row_shift;  // from a row to its scales'
  ScaleRule rule;

  __device__ __forceinline__ bool is_needed() const { return true; }
  __device__ __forceinline__ State start(const Place&) const { return {}; }

  template <class At>
  __device__ __forceinline__ void put(const At& at, const Lanes& lanes, State& state) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      Pack<f32> pack = Pack<f32>::round(lanes[lane]);
      const u32 own = this->measure(at, pack, state);
      if (kTall && at.only_measures) {
        state.of_tile[lane] = max(state.of_tile[lane], own);
        continue;
      }
      const u32 largest = kTall ? state.of_tile[lane] : at.max_over_block(own);
      const auto scale = FloatScale{rule}.of(__uint_as_float(largest));
      this->store(at, lane, pack, scale.multiplier);
      const int row = kTall ? at.row >> row_shift : at.row;
      if (this->is_wanted(at) && at.column % kTile == 0 && (!kTall || row << row_shift == at.row))
        *scales[lane].at(at.batch, row, at.column / kTile) = scale.stored;
    }
  }
};

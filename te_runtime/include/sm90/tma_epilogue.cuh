// The stores of a LinearEpilogue with no c, whose 16-bit results leave by TMA.
#pragma once
#include "sm90/tma_store.cuh"

// For Mainloop. take() only rounds the accumulator into spare registers, which leave subtile by
// subtile while the tensor cores work on the next tile. DecodingMainloop has none to spare, so
// there they leave at once.
template <class Config>
class DeferredStore {
  using Writer = SubtileWriter<Config>;
  using Out = typename Config::Epilogue::Output;
  static constexpr int kTileRows = Config::kTileRows;
  static constexpr int kSubtiles = kTileRows / kSubtileSide, kSubtileWords = kSubtileSide / 4;

 public:
  static constexpr bool kReusesAccumulator = false;

  __device__ __forceinline__ DeferredStore(const typename Config::Epilogue& epilogue,
                                           const TensorMap& out, const Extents& extents,
                                           Shared<Config>& shared, int id)
      : writer_{epilogue, out, int(extents.n)},
        staging_(reinterpret_cast<Staging&>(shared.staging[id])),
        id_(id) {}

  __device__ __forceinline__ void prepare(const WorkTile& work, Part part) {
    const auto group = writer_.epilogue.of(work.group);
    alpha_ = group.alpha;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int column = work.column + part.column + Accumulator::m(h);
      bias_[h] = group.bias(0, min(column, writer_.columns - 1));
    }
  }

  template <class ValuesOf>
  __device__ __forceinline__ void take(ValuesOf values_of, const WorkTile& work, Part part) {
    const auto accumulator = values_of(Constant<0>{});
    if constexpr (!Config::kDecodes) flush();
    if constexpr (Config::kFp8) {  // it has scales, which alpha can join
      round(scaled(accumulator.accumulator, accumulator.scales.times(alpha_)),
            [&](float sum, int h) { return sum + bias_[h]; });
    } else if (alpha_ == 1.0f && !writer_.epilogue.bias.data) {
      round(accumulator, [](float sum, int) { return sum; });
    } else {
      round(accumulator, [&](float sum, int h) { return alpha_ * sum + bias_[h]; });
    }
    group_ = work.group, row_ = work.row, column_ = work.column + part.column;
    rows_left_ = work.rows, subtile_ = 0;
    if constexpr (Config::kDecodes) flush();
  }

  __device__ __forceinline__ void advance() {
    if (rows_left_ <= 0) return;
    unrolled<kSubtiles>([&](auto subtile) {
      if (subtile_ == decltype(subtile)::value) stage<decltype(subtile)::value>();
    });
    // One barrier is enough: it also tells that the other buffer, which is filled next, is free.
    TensorMap::wait_for_stores();
    TensorMap::publish_shared();
    sync_warpgroup(id_);
    const int down = warp_ * kWarpSubtileRows;
    writer_.write(staging_[buffer_][warp_], group_, row_ + down, column_, rows_left_ - down);
    ++subtile_, buffer_ ^= 1;
    row_ += kSubtileSide, rows_left_ -= kSubtileSide;
  }

  __device__ __forceinline__ void finish() {
    if constexpr (!Config::kDecodes) flush();
    TensorMap::wait_for_stores();
  }

 private:
  __device__ __forceinline__ void flush() {
    while (rows_left_ > 0) advance();
  }

  template <class Values, class Adjust>
  __device__ __forceinline__ void round(const Values& accumulator, Adjust adjust) {
    unrolled<kTileRows / 4>([&](auto word) {
      constexpr int i = decltype(word)::value;
      words_[i] = round_pair<Out>(adjust(accumulator.template value<2 * i>(), i % 2),
                                  adjust(accumulator.template value<2 * i + 1>(), i % 2));
    });
  }

  template <int kSubtile>
  __device__ __forceinline__ void stage() {
    const int lane = threadIdx.x % 32, row = lane / 16 * 8 + lane % 8;
    const int slot = (warp_ * 2 + lane / 8 % 2) ^ lane % 8;
#pragma unroll
    for (int i = 0; i < kSubtileSide / kWarpSubtileRows; ++i)
      store_matrices<true, kSubtile>(staging_[buffer_][i].rows[row][slot],
                                     words_ + kSubtile * kSubtileWords + 4 * i);
  }

  const Writer writer_;
  Staging& staging_;
  const int warp_ = uniform(warp_in_group());
  const int id_;
  float alpha_, bias_[2];     // of the tile being multiplied
  u32 words_[kTileRows / 4];  // the tile before it, rounded
  int group_, row_, column_, rows_left_ = 0, subtile_ = 0, buffer_ = 0;
};

// For PromotingMainloop, where each warp holds whole subtiles and so needs no other. It takes few
// registers, and so can take a tile's first part while the last is being multiplied.
template <class Config>
class ImmediateStore {
  using Writer = SubtileWriter<Config>;
  using Out = typename Config::Epilogue::Output;

 public:
  static constexpr bool kTakesEarly = true;

  __device__ __forceinline__ ImmediateStore(const typename Config::Epilogue& epilogue,
                                            const TensorMap& out, const Extents& extents,
                                            Shared<Config>& shared, int id)
      : writer_{epilogue, out, int(extents.n)},
        staging_(reinterpret_cast<Staging&>(shared.staging[id])) {}

  __device__ __forceinline__ void prepare(const WorkTile& work, Part) {
    alpha_ = writer_.epilogue.of(work.group).alpha;
  }
  __device__ __forceinline__ void finish() { TensorMap::wait_for_stores(); }

  template <class Values>
  __device__ __forceinline__ void take(const Values& accumulator, const WorkTile& work, Part part) {
    const int column = work.column + part.column;
    TensorMap::wait_for_stores();
    __syncwarp();
    if (alpha_ == 1.0f && !writer_.epilogue.bias.data) {
      stage(accumulator, part.extent, [](float sum, int, int) { return sum; });
    } else {
      const auto group = writer_.epilogue.of(work.group);
      float biases[kBlockColumns / 32];  // the warp holds each once
#pragma unroll
      for (int i = 0; i < kBlockColumns / 32; ++i)
        biases[i] =
            group.bias(0, min(column + i * 32 + int(threadIdx.x % 32), writer_.columns - 1));
      stage(accumulator, part.extent, [&](float sum, int j, int e) {
        return alpha_ * sum + __shfl_sync(kAllLanes, biases[j / 4], Accumulator::n(j % 4, e));
      });
    }
    TensorMap::publish_shared();
    __syncwarp();
    const int down = part.row + warp_ * kWarpSubtileRows;
#pragma unroll 1
    for (int across = 0; across < part.extent; across += kSubtileSide) {
      writer_.write(staging_[across / kSubtileSide][warp_], work.group, work.row + down,
                    column + across, work.rows - down);
    }
  }

 private:
  template <class Values, class Adjust>
  __device__ __forceinline__ void stage(const Values& accumulator, int columns, Adjust adjust) {
    const int lane = threadIdx.x % 32;
    unrolled<kBlockColumns / 16>([&](auto sixteen) {
      constexpr int kAt = decltype(sixteen)::value;
      if (kAt * 16 >= kSubtileSide && columns == kSubtileSide) return;
      u32 words[4];
      unrolled<4>([&](auto word) {
        constexpr int i = 4 * kAt + decltype(word)::value;
        words[i % 4] = round_pair<Out>(adjust(accumulator.template value<2 * i>(), i / 2, 0),
                                       adjust(accumulator.template value<2 * i + 1>(), i / 2, 1));
      });
      WarpSubtile& subtile = staging_[kAt / 4][warp_];
      store_matrices<false>(subtile.rows[lane % 16][(kAt % 4 * 2 + lane / 16) ^ lane % 8], words);
    });
  }

  const Writer writer_;
  Staging& staging_;
  const int warp_ = uniform(warp_in_group());
  float alpha_;
};

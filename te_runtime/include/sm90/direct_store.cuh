// The store of a LinearEpilogue for DecodingMainloop, straight from the accumulator. It suits short
// tiles, and the float32 partial sums of a split K, whose matrices lie one after another.
#pragma once
#include "gemm/linear.cuh"
#include "sm90/config.cuh"

template <class Config>
class DirectStore {
 public:
  static constexpr bool kReusesAccumulator = false;

  __device__ __forceinline__ DirectStore(const typename Config::Epilogue& epilogue,
                                         const TensorMap&, const Extents& extents, Shared<Config>&,
                                         int)
      : epilogue_(epilogue), extents_(extents) {}

  __device__ __forceinline__ void prepare(const WorkTile&, Part) {}
  __device__ __forceinline__ void finish() {}

  template <class ValuesOf>
  __device__ __forceinline__ void take(ValuesOf values_of, const WorkTile& work, Part part) {
    const auto values = values_of(Constant<0>{});
    const auto group = epilogue_.of(work.group);
    const auto& out = epilogue_.out;
    const int row = work.row + Accumulator::n(0, 0), end = work.row + work.rows;
    const int column = work.column + part.column + Accumulator::m(0);
    Out* first = out.at(max(work.group, 0), row, column) + work.split * extents_.split_stride;
    unrolled<Config::kTileRows / 8>([&](auto eight) {
      constexpr int j = decltype(eight)::value;
      if (8 * j >= work.rows) return;
      unrolled<4>([&](auto index) {
        constexpr int i = decltype(index)::value, kDown = 8 * j + i % 2, kAcross = i / 2 * 8;
        const bool exists = row + kDown < end && column + kAcross < int(extents_.n);
        const float product = values.template value<4 * j + i>();
        const float value = Config::kAddsTerms && exists
                                ? group.value(row + kDown, column + kAcross, product)
                                : group.alpha * product;
        store_if(exists, first + kDown * out.row_stride + kAcross * out.column_stride,
                 rounded(value));
      });
    });
    __syncwarp();  // or the main loop would lose its uniform registers
  }

 private:
  using Out = typename Config::Epilogue::Output;

  __device__ __forceinline__ static Out rounded(float value) {
    if constexpr (sizeof(Out) == 2) {
      return {u16(round_pair<Out>(value, 0.0f))};
    } else {
      return value;
    }
  }

  const typename Config::Epilogue& epilogue_;
  const Extents& extents_;
};

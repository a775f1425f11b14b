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
    const i64 split = u32(work.first_k) / u32(extents_.split_k) * extents_.split_stride;
    const int row = Accumulator::n(0, 0), column = work.column + part.column + Accumulator::m(0);
    auto* first = epilogue_.out.at(max(work.group, 0), work.row + row, column) + split;
    unrolled<Config::kTileRows / 2>([&](auto index) {
      constexpr int i = decltype(index)::value, kDown = i / 4 * 8 + i % 2, kAcross = i / 2 % 2 * 8;
      float value = values.template value<i>();
      if (row + kDown >= work.rows || column + kAcross >= extents_.n) return;
      value = Config::kAddsTerms ? group.value(work.row + row + kDown, column + kAcross, value)
                                 : group.alpha * value;
      first[kDown * epilogue_.out.row_stride + kAcross * epilogue_.out.column_stride] =
          from_float<typename Config::Epilogue::Output>(value);
    });
    __syncwarp();  // or the main loop would lose its uniform registers
  }

 private:
  const typename Config::Epilogue& epilogue_;
  const Extents& extents_;
};

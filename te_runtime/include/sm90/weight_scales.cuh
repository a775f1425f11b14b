// The scales and zero points of narrow weights, on their way to the lanes that decode them.
#pragma once
#include "sm90/decoders.cuh"
#include "sm90/scales.cuh"

// A lane decodes two of a tile's lines, eight apart. Such pairs are numbered through the tile.
constexpr int kLinePairs = kBlockColumns / 2;

__device__ __forceinline__ int first_line_of(int pair) { return pair / 8 * 16 + pair % 8; }

// The row of rhs in one of a tile's lines. Beyond the last one any will do.
template <class Config>
__device__ __forceinline__ int weight_row(const WorkTile& work, int line, int columns) {
  return min(first_column<Config>(work, line / kMmaWidth, columns) + line % kMmaWidth, columns - 1);
}

// Each goes by group, block of lines, and block of K.
template <class Scale, class Zero>
struct WeightScales {
  Matrix<Scale> scales;
  Matrix<Zero> zero_points;
  i64 block_length;
  OperandScales factors;  // those that hold for the whole of K

  // By a warpgroup: brings a tile's first scales into the L2 cache.
  template <class Config>
  __device__ __forceinline__ void prefetch(const WorkTile& work, const Extents& extents) const {
    const int row =
        weight_row<Config>(work, threadIdx.x % 128, extents.n) >> Config::kScaleRowShift;
    const Scale* first = scales.at(work.group, row, extents.first_k(work) / u32(block_length));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(first));
  }
};

// One stage's, for each pair of lines and each Config::kScaleK of the sum. A word has both lines'
// values in 16 bits, and a scale that is too wide for that leaves its remainder in a second word.
// Scales that multiply an accumulator have a word each.
template <class Config>
struct alignas(16) StageScales {
  using Decode = Decoder<typename Config::Lhs, typename Config::Rhs, typename Config::Scale>;
  static constexpr int kCount = Config::kBlockK / Config::kScaleK;
  static constexpr int kZeros = 1 + Config::kWideScales;
  u32 words[kZeros + Config::kZeroPoints][kLinePairs][kCount < 8 ? kCount : kCount + 4];

  // By one warp, whose lanes go along K first and read Config::kScaleRun neighbours at once. The
  // values travel while `acquire` waits for a stage.
  template <class Acquire>
  __device__ __forceinline__ static void load(const typename Config::RhsScales& from,
                                              const WorkTile& work, const Extents& extents, int k,
                                              Acquire acquire) {
    constexpr int kLanes = kCount / kRun, kPairsAtOnce = 32 / kLanes;
    constexpr int kEach = kLinePairs / kPairsAtOnce;
    const int index = threadIdx.x % kLanes * kRun, first_pair = threadIdx.x % 32 / kLanes;
    k += index * Config::kScaleK;
    const auto fetch = [&](const auto& matrix, auto& runs) {
      const u32 block = (extents.first_k(work) + k) / u32(from.block_length);
      const auto* first = matrix.at(work.group, 0, block);
#pragma unroll
      for (int i = 0; i < 2 * kEach; ++i) {
        const int line = first_line_of(first_pair + i / 2 * kPairsAtOnce) + i % 2 * 8;
        const u32 row = weight_row<Config>(work, line, extents.n) >> Config::kScaleRowShift;
        runs[i / 2][i % 2] = read_run(first + row * matrix.row_stride);
      }
    };
    u32 scales[kEach][2] = {}, zeros[kEach][2] = {};
    if (work.origin >= 0 && k < work.k) {
      fetch(from.scales, scales);
      if constexpr (Config::kZeroPoints) fetch(from.zero_points, zeros);
    }
    StageScales& to = acquire();
#pragma unroll
    for (int i = 0; i < kEach * kRun; ++i)
      to.put(first_pair + i / kRun * kPairsAtOnce, index, i % kRun, scales[i / kRun],
             zeros[i / kRun]);
  }

 private:
  static constexpr int kRun = Config::kScaleRun;

  // The rest of the row is wanted soon.
  template <class T>
  __device__ __forceinline__ static u32 read_run(const T* from) {
    u32 bits;
    asm volatile("ld.global.nc.L2::256B.u%2 %0, [%1];"
                 : "=r"(bits)
                 : "l"(from), "n"(8 * kRun * sizeof(T)));
    return bits;
  }

  // Element e of a pair's runs.
  __device__ __forceinline__ void put(int pair, int index, int e, const u32 (&scales)[2],
                                      const u32 (&zeros)[2]) {
    const auto scale = [&](int h) {
      return Pack<typename Config::Scale>{scales[h]}.get(e) * Decode::kScaleFactor;
    };
    const auto zero = [&](int h) { return typename Config::Zero(zeros[h] >> 8 * e); };
    if constexpr (Config::kScalesAccumulator) {
      words[0][pair][index + e] = __float_as_uint(scale(0));
      words[1][pair][index + e] = __float_as_uint(scale(1));
    } else {
      using Lhs = typename Config::Lhs;
      const Pack<Lhs> rounded = {round_pair<Lhs>(scale(0), scale(1))};
      words[0][pair][index + e] = rounded.words[0];
      if constexpr (Config::kWideScales)
        words[1][pair][index + e] =
            round_pair<Lhs>(scale(0) - rounded.get(0), scale(1) - rounded.get(1));
    }
    if constexpr (Config::kZeroPoints)
      words[kZeros][pair][index + e] = Decode::zeros_of(zero(0), zero(1));
  }
};

template <class Config>
struct SharedWeights {
  using Scales = StageScales<Config>;
  Choose<Config::kBlockScales, Scales, NoScales> scales[Config::kStages];
  Choose<(Config::kLookUps > 0), PairTable<typename Scales::Decode>, NoScales> table;
};

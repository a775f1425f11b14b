// What is compiled into one variant of the Hopper kernel, and its shared memory.
#pragma once
#include "hopper_epilogue.cuh"
#include "hopper_scales.cuh"
#include "hopper_tma.cuh"

constexpr int kThreads = (kConsumers + 1) * 128;
constexpr int kLoadGrain = 32;  // rows of lhs are loaded in multiples of this

// Groups divide the rows or, with kRaggedDepth, the depth. lhs is [rows, depth] in memory, and rhs
// either way. Only a ragged depth of 16-bit operands is kAcrossLines: both are [depth, lines].
// FP8 cannot be read so. Its ragged depth is kPadded: one matrix holds all groups, each filled up
// to whole steps with zeros. Those are taken backwards, so that the partial step comes first, as it
// does across lines. Consumer skips that step's empty slices.
template <class Element, int kRows, int kBlocksInCluster, int kStageCount, bool kRagged,
          bool kRhsDepth, bool kStage, class OperandFormat>
struct Config {
  using T = Element;
  using Format = OperandFormat;
  using Rhs = typename Format::template Rhs<T>;
  static constexpr int kTileRows = kRows, kBlocks = kBlocksInCluster, kStages = kStageCount;
  static constexpr bool kRaggedDepth = kRagged, kRhsDepthMajor = kRhsDepth, kStaged = kStage;
  static constexpr bool kFp8 = sizeof(T) == 1;
  static constexpr bool kAcrossLines = kRaggedDepth && !kFp8, kPadded = kRaggedDepth && kFp8;
  static constexpr bool kUpright = Format::kUpright;
  static constexpr int kGrain = kUpright ? kMmaWidth : kMmaGrain;
  static constexpr bool kBlockScales = Format::kSumming == Summing::kBlocks;
  static constexpr int kScaleWarps = kFp8 + kBlockScales;
  static constexpr int kStepDepth = kLineBytes / sizeof(T);
  using Scales = ScaleRing<Format, kTileRows>;
  using LhsMaps = TensorMaps<kAcrossLines ? 1 : kTileRows / kLoadGrain>;

  __device__ __forceinline__ static int steps(const Work& work) {
    return ceil_div<u32>(work.depth, kStepDepth);
  }
};

template <class Config>
struct alignas(1024) Shared {
  struct Stage {
    u8 rhs[kBlockColumns * kLineBytes];
    u8 lhs[Config::kTileRows * kLineBytes];
  } stages[Config::kStages];
  Staging staging[kConsumers];
  Ring<Config::kStages> ring;
  WorkQueue<Config::kBlocks> queue;
  Choose<Config::kFp8, typename Config::Scales, Wide> scales;
};

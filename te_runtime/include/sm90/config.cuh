// What is compiled into one variant of the Hopper kernel, and its shared memory.
#pragma once

#include "sm90/mailboxes.cuh"
#include "sm90/tma.cuh"
#include "sm90/weight_scales.cuh"

constexpr int kThreads = (kConsumers + 1) * 128;

// ops/gemm/hopper/kernel.py generates the Parameters, and says what each means.
//
// A ragged K of 16-bit operands is kShiftedK: their tensor maps have an axis that moves the origin
// to a group's start. That of FP8 operands is kPaddedK: one matrix holds all groups, each filled up
// to whole k-blocks with zeros. Either way the partial k-block comes first.
template <class Parameters>
struct Config : Parameters {
  using P = Parameters;
  static constexpr bool kFp8 = sizeof(typename P::Lhs) == 1;
  static constexpr bool kShiftedK = P::kRaggedK && !kFp8, kPaddedK = P::kRaggedK && kFp8;
  static constexpr int kLineK = kLineBytes / sizeof(typename P::Lhs);
  static constexpr int kLhsBoxes = P::kBlockK / kLineK;  // more than one only beside narrow weights
  static constexpr int kRhsBytes = kBlockColumns * P::kRhsLineBytes;
  static constexpr bool kGathers = P::kGathersLhs || P::kGathersRhs;
  static constexpr bool kHasWeightScales = P::kDecodes && P::kBlockScales;
  static constexpr int kScaleWarps = kHasWeightScales ? 2 : kFp8 + P::kBlockScales;
  static constexpr int kGatherWarps = P::kGathersLhs ? 1 : 2 * P::kGathersRhs;  // and lhs's relay
  static_assert(!(kFp8 && kGathers), "scales and gathered rows need the same two warps");
  // Registers are shared out as among kBoundThreads, so that a small kernel's block may fit beside.
  static constexpr int kBoundThreads = P::kLeavesRoom ? 512 : kThreads;
  static constexpr int kRegisters = (1 << 16) / kBoundThreads / 8 * 8;
  static constexpr int kConsumerRegisters = kRegisters + (kRegisters - P::kProducerRegisters) / 2;
  static constexpr int kAtoms = P::kPingPong ? 2 : 1;  // accumulators in a warpgroup
  static constexpr int kWarpsPerTile = kConsumers / kAtoms * 4;
  using Queue = WorkQueue<P::kClusterSize, P::kQueueSlots>;
  using Scales = ScalePipeline<P>;
  using LhsMaps = TensorMaps<P::kLhsKMajor ? P::kTileRows / P::kLoadGranularity : 1>;

  __device__ __forceinline__ static int k_blocks(const WorkTile& work) {
    return ceil_div<u32>(work.k, P::kBlockK);
  }

  // How many of a stage's lines are loaded.
  __device__ __forceinline__ static int lhs_lines(const WorkTile& work) {
    constexpr int kUnit = P::kLoadGranularity;
    return P::kLhsKMajor ? ceil_div(work.rows, kUnit) * kUnit : P::kTileRows;
  }
};

template <class Config>
struct alignas(1024) Shared {
  struct Stage {
    u8 rhs[Config::kRhsBytes];
    u8 lhs[Config::kLhsBoxes * Config::kTileRows * kLineBytes];
  } stages[Config::kStages];
  uint4 staging[kConsumers][Config::kStagingBytes / sizeof(uint4)];  // for each one's store
  Pipeline<Config::kStages> pipeline;
  typename Config::Queue queue;
  Barrier turns[kConsumers];  // in ping-pong, whose main loop may start
  Barrier gathered[Config::kGathersLhs ? Config::kStages : 1];  // this block's half has landed
  Choose<Config::kFp8, typename Config::Scales, NoScales> scales;
  Choose<Config::kDecodes, SharedWeights<Config>, NoScales> weights;
  Choose<Config::kExchanges, Mailboxes, NoScales> mailboxes;
  u32 largest_of_warps[Config::kMeasuresTiles ? kConsumers * 4 : 1];
};

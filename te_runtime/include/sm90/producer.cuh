// The Hopper kernel's producers: of the operands, and of their scales.
#pragma once
#include "sm90/config.cuh"

template <class Config>
class Producer {
 public:
  __device__ __forceinline__ Producer(Shared<Config>& shared, const typename Config::LhsMaps& lhs,
                                      const TensorMap& rhs, const Extents& extents)
      : shared_(shared), lhs_(lhs), rhs_(rhs), extents_(extents), rank_(rank_in_cluster()) {}

  __device__ __forceinline__ void run() {
    typename Config::Queue::State in_queue;
    PipelineState<Config::kStages> at;
    for (WorkTile work; (work = shared_.queue.pop(in_queue, 1)).rows;) {
      const int rows = Config::lhs_lines(work), k_blocks = Config::k_blocks(work);
      // A shifted K's blocks line up with the group's end. What the first has too much lies below
      // zero, where TMA gives zeros in place of the previous group.
      int k = Config::kShiftedK ? work.k - k_blocks * Config::kBlockK : 0;
      if constexpr (Config::kDecodes) k = extents_.first_k(work);
      if constexpr (Config::kPaddedK) {
        k = max(work.origin, 0) + (k_blocks - 1) * Config::kBlockK;
        work.group = work.origin = min(work.origin, 0);
      }
      constexpr int kStride = Config::kPaddedK ? -Config::kBlockK : Config::kBlockK;
      for (int k_block = 0; k_block < k_blocks; ++k_block, k += kStride, at.advance()) {
        shared_.pipeline.wait_empty(at);
        Barrier& arrived = shared_.pipeline.full[at.slot];
        arrived.arrive_expecting(!Config::kGathersRhs * Config::kRhsBytes +
                                 !Config::kGathersLhs * Config::kLhsBoxes * rows * kLineBytes);
        auto& stage = shared_.stages[at.slot];
        if constexpr (!Config::kGathersRhs) load_rhs(stage.rhs, arrived, work, k);
        if constexpr (!Config::kGathersLhs) load_lhs(stage.lhs, arrived, work, rows, k);
      }
    }
    shared_.pipeline.drain(at);
  }

  // Brings the start of a tile's rhs into the L2 cache, which is safe while it is still written.
  __device__ __forceinline__ void prefetch(const WorkTile& work) const {
    constexpr int kBytes = 512, kLength = kBytes / Config::kRhsLineBytes * Config::kBlockK;
    for (int k = 0; k < min(work.k, kLength); k += Config::kBlockK)
      for_each_rhs_box(work, extents_.first_k(work) + k, [&](int, int3 at) { rhs_.prefetch(at); });
  }

 private:
  static constexpr int kUnit = Config::kLoadGranularity;

  __device__ __forceinline__ void load_rhs(u8* to, Barrier& arrived, const WorkTile& work, int k) {
    for_each_rhs_box(work, k, [&](int box, int3 at) {
      rhs_.load(to + box * Config::kRhsBytes / 2, arrived, at);
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_rhs_box(const WorkTile& work, int k, Visit visit) const {
    constexpr int kBoxes = Config::kRhsKMajor && Config::kPairing != Pairing::kHalves ? 1 : 2;
    if constexpr (Config::kDecodes) k /= Config::kBlockK / Config::kRhsLineBytes;  // in bytes
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = first_column<Config>(work, box, extents_.n);
      const int3 at = Config::kRhsKMajor
                          ? int3{k, column, work.group}
                          : int3{column, k, Config::kShiftedK ? work.origin : work.group};
      visit(box, at);
    }
  }

  // This block's share of the rows. Rows past a group's end do no harm: they are never stored.
  __device__ __forceinline__ void load_lhs(u8* to, Barrier& arrived, const WorkTile& work, int rows,
                                           int k) {
    constexpr int kBlocks = Config::kClusterSize;
    if constexpr (Config::kLhsKMajor) {
      const TensorMap& map = lhs_.maps[rows / kUnit - 1];
      const int first = rank_ * (rows / kBlocks);
#pragma unroll
      for (int box = 0; box < Config::kLhsBoxes; ++box) {
        map.load<kBlocks>(to + (box * Config::kTileRows + first) * kLineBytes, arrived,
                          {k + box * Config::kLineK, work.row + first, work.origin});
      }
    } else {
#pragma unroll
      for (int down = 0; down < Config::kTileRows; down += kBlocks * kPanelSide) {
        const int row = down + rank_ * kPanelSide;
        if (row >= Config::kTileRows) break;
        lhs_.maps[0].template load<kBlocks>(to + row * kLineBytes, arrived,
                                            {work.row + row, k, work.origin});
      }
    }
  }

  Shared<Config>& shared_;
  const typename Config::LhsMaps& lhs_;
  const TensorMap& rhs_;
  const Extents& extents_;
  const int rank_;
};

// By each of two warps, which take the stages in turn.
template <class Config>
__device__ __forceinline__ void load_weight_scales(Shared<Config>& shared,
                                                   const typename Config::RhsScales& scales,
                                                   const Extents& extents, u32 turn) {
  typename Config::Queue::State in_queue;
  PipelineState<Config::kStages> at;
  for (WorkTile work; (work = shared.queue.pop_in_warp(in_queue)).rows;) {
#pragma unroll 1
    for (int k = 0; k < work.k; k += Config::kBlockK, at.advance()) {
      if (turn++ % 2) continue;
      StageScales<Config>::load(scales, work, extents, k, [&]() -> StageScales<Config>& {
        shared.pipeline.wait_empty(at);
        return shared.weights.scales[at.slot];
      });
      shared.pipeline.full[at.slot].arrive_as_warp();
    }
  }
}

// By each of Config::kScaleWarps warps, which fill the slots in turn.
template <class Config>
__device__ __forceinline__ void load_scales(Shared<Config>& shared, const OperandScales& lhs,
                                            const OperandScales& rhs, int columns, int index) {
  static_assert(Config::kScaleSlots % Config::kScaleWarps == 0, "a slot has one writer");
  typename Config::Queue::State in_queue;
  typename Config::Scales::State at;
  for (WorkTile work; (work = shared.queue.pop_in_warp(in_queue)).rows;) {
    const int k_blocks = Config::kBlockScales ? Config::k_blocks(work) : 1;
#pragma unroll 1
    for (int done = 0; done < k_blocks; ++done, at.advance()) {
      if (at.slot % Config::kScaleWarps != index) continue;
      const int k_block =
          Config::kPaddedK ? work.origin / Config::kBlockK + k_blocks - 1 - done : done;
      shared.scales.push(at, lhs, rhs, work, columns, k_block);
    }
  }
}

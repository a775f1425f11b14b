// The Hopper kernel's producers: of the operands, and of their scales.
#pragma once
#include "hopper_config.cuh"

template <class Config>
class Loader {
 public:
  __device__ __forceinline__ Loader(Shared<Config>& shared, const typename Config::LhsMaps& lhs,
                                    const TensorMap& rhs)
      : shared_(shared), lhs_(lhs), rhs_(rhs), rank_(rank_in_cluster()) {}

  __device__ __forceinline__ void run() {
    Cursor<WorkQueue<Config::kBlocks>::kSlots> in_queue;
    Cursor<Config::kStages> at;
    for (Work work; (work = shared_.queue.pop(in_queue, 1)).rows;) {
      const int rows =
          Config::kAcrossLines ? Config::kTileRows : ceil_div(work.rows, kLoadGrain) * kLoadGrain;
      const int steps = Config::steps(work);
      // The maps of a ragged depth have an axis that moves their origin to the group's start.
      // Steps line up with the group's end, so what the first has too much lies below zero,
      // where the copy engine gives zeros in place of the previous group.
      int k = Config::kAcrossLines ? work.depth - steps * Config::kStepDepth : 0;
      if constexpr (Config::kPadded) {
        k = max(work.origin, 0) + (steps - 1) * Config::kStepDepth;
        work.group = work.origin = min(work.origin, 0);
      }
      constexpr int kStride = Config::kPadded ? -Config::kStepDepth : Config::kStepDepth;
      for (int step = 0; step < steps; ++step, k += kStride, at.advance()) {
        shared_.ring.wait_empty(at);
        Barrier& arrived = shared_.ring.full[at.slot];
        arrived.arrive_expecting((kBlockColumns + rows) * kLineBytes);
        load_rhs(shared_.stages[at.slot].rhs, arrived, work, k);
        load_lhs(shared_.stages[at.slot].lhs, arrived, work, rows, k);
      }
    }
    shared_.ring.drain(at);
  }

 private:
  __device__ __forceinline__ void load_rhs(u8* to, Barrier& arrived, const Work& work, int k) {
    if constexpr (Config::kRhsDepthMajor) {
      rhs_.load(to, arrived, {k, work.column, work.group});
    } else {
      const int outer = Config::kAcrossLines ? work.origin : work.group;
#pragma unroll
      for (int panel = 0; panel < kBlockColumns / kPanelSide; ++panel) {
        rhs_.load(to + panel * kPanelBytes, arrived, {work.column + panel * kPanelSide, k, outer});
      }
    }
  }

  // This block's share of the rows. Rows past a group's end do no harm: they are never stored.
  __device__ __forceinline__ void load_lhs(u8* to, Barrier& arrived, const Work& work, int rows,
                                           int k) {
    const int share = rows / Config::kBlocks, first = rank_ * share;
    if constexpr (Config::kAcrossLines) {
#pragma unroll
      for (int down = 0; down < Config::kTileRows / Config::kBlocks; down += kPanelSide) {
        const int row = first + down;
        lhs_.maps[0].template load<Config::kBlocks>(to + row * kLineBytes, arrived,
                                                    {work.row + row, k, work.origin});
      }
    } else {
      const TensorMap& map = lhs_.maps[rows / kLoadGrain - 1];
      map.load<Config::kBlocks>(to + first * kLineBytes, arrived,
                                {k, work.row + first, work.origin});
    }
  }

  Shared<Config>& shared_;
  const typename Config::LhsMaps& lhs_;
  const TensorMap& rhs_;
  const int rank_;
};

// By each of Config::kScaleWarps warps, which fill the slots in turn.
template <class Config, class Terms>
__device__ __forceinline__ void load_scales(Shared<Config>& shared, const Terms& terms, int columns,
                                            int index) {
  static_assert(Config::Format::kSlots % Config::kScaleWarps == 0, "a slot has one writer");
  Cursor<WorkQueue<Config::kBlocks>::kSlots> in_queue;
  typename Config::Scales::At at;
  for (Work work; (work = shared.queue.pop_in_warp(in_queue)).rows;) {
    const int steps = Config::kBlockScales ? Config::steps(work) : 1;
#pragma unroll 1
    for (int done = 0; done < steps; ++done, at.advance()) {
      if (at.slot % Config::kScaleWarps != index) continue;
      const int step = Config::kPadded ? work.origin / Config::kStepDepth + steps - 1 - done : done;
      shared.scales.push(at, terms.lhs, terms.rhs, work, columns, step);
    }
  }
}

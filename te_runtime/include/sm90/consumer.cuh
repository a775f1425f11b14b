// A multiplying warpgroup's end of the pipelines of tiles, stages and scales.
#pragma once

#include "sm90/config.cuh"

template <class Config>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(Shared<Config>& shared)
      : shared_(shared), stages_(shared.stages) {}

  __device__ __forceinline__ WorkTile next_tile() { return shared_.queue.pop_in_warp(in_queue_); }

  // Passes over what belongs to a tile of the other warpgroup.
  __device__ __forceinline__ void skip(const WorkTile& work) {
    in_stages_.skip(Config::k_blocks(work));
    in_scales_.advance();
  }

  __device__ __forceinline__ u32 next_stage() { return shared_.pipeline.next_full(in_stages_); }

  // Every block's producer writes into this stage, so each is told.
  __device__ __forceinline__ void release(u32 stage) {
    const u32 lane = threadIdx.x % 32;
    if (lane < Config::kClusterSize) shared_.pipeline.empty[stage].arrive_in(lane);
  }

  __device__ __forceinline__ u32 next_scales() { return shared_.scales.next(in_scales_); }

  __device__ __forceinline__ auto scales(u32 slot, Part part) const {
    return shared_.scales[slot].of(part);
  }

  __device__ __forceinline__ void release_scales(u32 slot) { shared_.scales.release(slot); }

  // Starts to multiply kCount slices of a stage into the accumulators.
  template <int kN, int kCount = kSlices>
  __device__ __forceinline__ void start_batch(u32 stage, Part part, bool add, int first_slice = 0) {
    using Lhs = typename Config::Lhs;
    using Rhs = typename Config::Rhs;
    const u32 line = stage * (kBlockColumns + Config::kTileRows);
    const SharedOperand<Config::kRhsKMajor> rhs(stages_, line + part.column);
    const SharedOperand<Config::kRhsKMajor> second_rhs(stages_, line + kMmaWidth);
    const SharedOperand<Config::kLhsKMajor> lhs(stages_, line + kBlockColumns + part.row);
    Accumulator::begin_batch();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (Config::kSwapAb) {
        Accumulator::multiply<Rhs, Lhs, kN>(rhs, lhs, first_slice + i, add || i > 0);
      } else {
        Accumulator::multiply<Lhs, Rhs, kN>(lhs, rhs, first_slice + i, add || i > 0);
      }
      if constexpr (Config::kAtoms == 2)
        AccumulatorAtom<1>::multiply<Rhs, Lhs, kN>(second_rhs, lhs, first_slice + i, add || i > 0);
    }
    Accumulator::end_batch();
  }

 private:
  Shared<Config>& shared_;
  const SharedLines stages_;
  typename Config::Queue::State in_queue_;
  PipelineState<Config::kStages> in_stages_;
  typename Config::Scales::State in_scales_;
};

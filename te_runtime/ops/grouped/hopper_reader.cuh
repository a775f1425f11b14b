// A multiplying warpgroup's end of the rings of tiles, stages and scales.
#pragma once
#include "hopper_config.cuh"

template <class Config>
class Reader {
 public:
  __device__ __forceinline__ explicit Reader(Shared<Config>& shared)
      : shared_(shared), stages_(shared.stages) {}

  __device__ __forceinline__ Work next_tile() { return shared_.queue.pop_in_warp(in_queue_); }

  __device__ __forceinline__ u32 next_stage() { return shared_.ring.next_full(in_stages_); }

  // Every block's loader writes into this stage, so each is told.
  __device__ __forceinline__ void release(u32 stage) {
    const u32 lane = threadIdx.x % 32;
    if (lane < Config::kBlocks) shared_.ring.empty[stage].arrive_in(lane);
  }

  __device__ __forceinline__ u32 next_scales() { return shared_.scales.next(in_scales_); }
  __device__ __forceinline__ auto scales(u32 slot, Part part) const {
    return shared_.scales[slot].of(part);
  }
  __device__ __forceinline__ void release_scales(u32 slot) { shared_.scales.release(slot); }

  // Starts to multiply kCount slices of a stage into the Accumulator.
  template <int kN, int kCount = kSlices>
  __device__ __forceinline__ void start_batch(u32 stage, Part part, bool add, int first_slice = 0) {
    using Lhs = typename Config::T;
    using Rhs = typename Config::Rhs;
    const u32 line = stage * (kBlockColumns + Config::kTileRows);
    const SharedOperand<Config::kRhsDepthMajor> rhs(stages_, line + part.column);
    const SharedOperand<!Config::kAcrossLines> lhs(stages_, line + kBlockColumns + part.row);
    Accumulator::begin_batch();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (Config::kUpright) {
        Accumulator::multiply<Lhs, Rhs, kN>(lhs, rhs, first_slice + i, add || i > 0);
      } else {
        Accumulator::multiply<Rhs, Lhs, kN>(rhs, lhs, first_slice + i, add || i > 0);
      }
    }
    Accumulator::end_batch();
  }

 private:
  Shared<Config>& shared_;
  const SharedLines stages_;
  Cursor<WorkQueue<Config::kBlocks>::kSlots> in_queue_;
  Cursor<Config::kStages> in_stages_;
  typename Config::Scales::At in_scales_;
};

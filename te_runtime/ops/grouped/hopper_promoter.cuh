// The main loop for FP8 sums that are added to float32 totals after every step.
#pragma once
#include "hopper_reader.cuh"

// Float32 sums in ordinary registers, laid out as an Accumulator's.
struct Totals {
  float values[kBlockColumns / 2] = {};

  template <int kIndex>
  __device__ __forceinline__ float value() const {
    return values[kIndex];
  }

  template <int kN, class Scales>
  __device__ __forceinline__ void add_accumulator(const Scales& scales) {
    unrolled<kN / 2>([&](auto index) {
      constexpr int i = decltype(index)::value;
      Accumulator::add_to<i>(values[i], scales.template of<i>());
    });
  }
};

// Sums are upright: rows lie along the instruction's M, so a thread needs the scales of only two.
// The warpgroups take a tile's slabs of 64 rows in pairs, and share an odd one by columns. So each
// has a last part of every tile, and in a tall tile a first part before it.
template <class Config, class Epilogue>
class Promoter {
  static constexpr int kPairRows = kConsumers * kMmaWidth;
  static constexpr int kHalf = kBlockColumns / kConsumers;

 public:
  __device__ __forceinline__ Promoter(Shared<Config>& shared, Epilogue& epilogue, int index)
      : reader_(shared), epilogue_(epilogue), index_(index) {}

  __device__ __forceinline__ void run() {
    for (Work work; (work = reader_.next_tile()).rows;) {
      epilogue_.prepare(work, {});
      Totals first, last;
      with_multiple<kMmaWidth, Config::kTileRows>(
          work.rows, [&](auto rows) { multiply<decltype(rows)::value>(work, first, last); });
      const bool tall = Config::kTileRows > kPairRows && work.rows > kPairRows;
      if (tall && !Epilogue::kTakesEarly) hand_over(first, work, part(0, kPairRows));
      hand_over(last, work, part(tall ? kPairRows : 0, work.rows));
      if constexpr (!Config::kBlockScales) reader_.release_scales(tile_scales_);
      if constexpr (!Epilogue::kTakesEarly) Accumulator::discard<kBlockColumns>();
    }
    epilogue_.finish();
  }

 private:
  using Scales = Choose<Config::kBlockScales, typename Config::Scales::Slot::OfSums, NoScales>;

  struct Step {
    u32 stage, scale_slot;
    Scales first, last;
  };

  // This warpgroup's share of the rows from `begin` to `end`.
  __device__ __forceinline__ Part part(int begin, int end) const {
    if (end - begin > kMmaWidth) return {begin + index_ * kMmaWidth, 0, kBlockColumns};
    return {begin, index_ * kHalf, kHalf};
  }

  // Each batch is waited for, and added to the totals while the other warpgroup multiplies. All
  // else happens while a batch of its own is in flight.
  template <int kRows>
  __device__ __forceinline__ void multiply(const Work& work, Totals& first, Totals& last) {
    constexpr bool kTall = kRows > kPairRows;
    constexpr int kLastN = kRows % kPairRows ? kHalf : kBlockColumns;
    constexpr bool kScalesFitRegisters = !Config::Format::kByColumn;
    const Part last_part = part(kTall ? kPairRows : 0, kRows);
    const Part first_part = kTall ? part(0, kPairRows) : last_part;
    // ptxas must not see that a batch starts from zero. It would give each width's sums registers
    // of their own, find no room, and serialise the instructions.
    const bool never = work.row < 0;
    const auto start = [&](const Step& step) {
      reader_.template start_batch<(kTall ? kBlockColumns : kLastN)>(step.stage, first_part, never);
      if constexpr (Config::kBlockScales && kScalesFitRegisters)
        reader_.release_scales(step.scale_slot);
    };
    const auto finish = [&](const Step& step) {
      Accumulator::wait_for_all_batches();
      reader_.release(step.stage);
      last.add_accumulator<kLastN>(step.last);
      if constexpr (Config::kBlockScales && !kScalesFitRegisters)
        reader_.release_scales(step.scale_slot);
    };

    Step step = next_step(first_part, last_part);
    start(step);
#pragma unroll 1
    for (int steps = Config::steps(work);;) {
      if constexpr (kTall) {
        Accumulator::wait_for_all_batches();
        first.add_accumulator<kBlockColumns>(step.first);
        reader_.template start_batch<kLastN>(step.stage, last_part, never);
      }
      if (--steps == 0) break;
      const Step next = next_step(first_part, last_part);
      finish(step);
      start(step = next);
    }
    if constexpr (!Config::kBlockScales) tile_scales_ = reader_.next_scales();
    if constexpr (kTall && Epilogue::kTakesEarly) hand_over(first, work, first_part);
    finish(step);
  }

  __device__ __forceinline__ Step next_step(Part first, Part last) {
    const u32 stage = reader_.next_stage();
    if constexpr (Config::kBlockScales) {
      const u32 slot = reader_.next_scales();
      return {stage, slot, reader_.scales(slot, first), reader_.scales(slot, last)};
    } else {
      return {stage};
    }
  }

  // Scales that hold for the whole depth are applied last.
  __device__ __forceinline__ void hand_over(const Totals& totals, const Work& work, Part part) {
    if constexpr (Config::kBlockScales) {
      epilogue_.take(totals, work, part);
    } else {
      epilogue_.take(scaled(totals, reader_.scales(tile_scales_, part)), work, part);
    }
  }

  Reader<Config> reader_;
  Epilogue& epilogue_;
  const int index_;
  u32 tile_scales_;  // their slot
};

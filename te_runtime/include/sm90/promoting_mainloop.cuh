// The main loop for FP8 products whose accumulator is added to a float32 one after every k-block.
#pragma once
#include "sm90/consumer.cuh"

// In ordinary registers, laid out as an Accumulator.
struct PromotedAccumulator {
  float values[kBlockColumns / 2] = {};

  template <int kIndex>
  __device__ __forceinline__ float value() const {
    return values[kIndex];
  }

  template <int kN, int kAtom = 0, class Scales>
  __device__ __forceinline__ void add_accumulator(const Scales& scales) {
    unrolled<kN / 2>([&](auto index) {
      constexpr int i = decltype(index)::value;
      AccumulatorAtom<kAtom>::template add_to<i>(values[i], scales.template of<i>());
    });
  }
};

// Rows lie along the instruction's M, so a thread needs the scales of only two.
// The warpgroups take a tile's runs of 64 rows in pairs, and share an odd one by columns. So each
// has a last part of every tile, and in a tall tile a first part before it.
template <class Config, class Store>
class PromotingMainloop {
  static constexpr int kPairRows = kConsumers * kMmaWidth;
  static constexpr int kHalf = kBlockColumns / kConsumers;

 public:
  __device__ __forceinline__ PromotingMainloop(Shared<Config>& shared, Store& store, int index)
      : consumer_(shared), store_(store), index_(index) {}

  __device__ __forceinline__ void run() {
    for (WorkTile work; (work = consumer_.next_tile()).rows;) {
      store_.prepare(work, {});
      PromotedAccumulator first, last;
      with_multiple<Config::kGranularity, Config::kTileRows>(
          work.rows, [&](auto rows) { multiply<decltype(rows)::value>(work, first, last); });
      const bool tall = Config::kTileRows > kPairRows && work.rows > kPairRows;
      if constexpr (Store::kTakesEarly) {
        const Part rest = part(tall ? kPairRows : 0, work.rows);
        store_.take(values(last, rest), work, rest);
      } else {
        if (!tall) first = last;
        const auto values_of = [&](auto second) {
          constexpr int kRow = decltype(second)::value * kPairRows;
          return values(kRow ? last : first, part(kRow, kRow + kPairRows));
        };
        store_.take(values_of, work, part(0, kPairRows));
        Accumulator::discard<kBlockColumns>();
      }
      if constexpr (!Config::kBlockScales) consumer_.release_scales(tile_scales_);
    }
    store_.finish();
  }

 private:
  using Scales =
      Choose<Config::kBlockScales, typename Config::Scales::Slot::OfAccumulator, NoScales>;

  struct KBlock {
    u32 stage, scale_slot;
    Scales first, last;
  };

  // This warpgroup's share of the rows from `begin` to `end`.
  __device__ __forceinline__ Part part(int begin, int end) const {
    if (end - begin > kMmaWidth) return {begin + index_ * kMmaWidth, 0, kBlockColumns};
    return {begin, index_ * kHalf, kHalf};
  }

  // Each batch is waited for, and promoted while the other warpgroup multiplies. All
  // else happens while a batch of its own is in flight.
  template <int kRows>
  __device__ __forceinline__ void multiply(const WorkTile& work, PromotedAccumulator& first,
                                           PromotedAccumulator& last) {
    constexpr bool kTall = kRows > kPairRows;
    constexpr int kLastN = kRows % kPairRows ? kHalf : kBlockColumns;
    constexpr bool kScalesFitRegisters = !Config::kColumnScales;
    const Part last_part = part(kTall ? kPairRows : 0, kRows);
    const Part first_part = kTall ? part(0, kPairRows) : last_part;
    // ptxas must not see that a batch starts from zero. It would give each width's accumulator
    // registers of their own, find no room, and serialise the instructions.
    const bool never = work.row < 0;
    const auto start = [&](const KBlock& k_block) {
      consumer_.template start_batch<(kTall ? kBlockColumns : kLastN)>(k_block.stage, first_part,
                                                                       never);
      if constexpr (Config::kBlockScales && kScalesFitRegisters)
        consumer_.release_scales(k_block.scale_slot);
    };
    const auto finish = [&](const KBlock& k_block) {
      Accumulator::wait_for_all_batches();
      consumer_.release(k_block.stage);
      last.add_accumulator<kLastN>(k_block.last);
      if constexpr (Config::kBlockScales && !kScalesFitRegisters)
        consumer_.release_scales(k_block.scale_slot);
    };

    KBlock k_block = next_k_block(first_part, last_part);
    start(k_block);
#pragma unroll 1
    for (int k_blocks = Config::k_blocks(work);;) {
      if constexpr (kTall) {
        Accumulator::wait_for_all_batches();
        first.add_accumulator<kBlockColumns>(k_block.first);
        consumer_.template start_batch<kLastN>(k_block.stage, last_part, never);
      }
      if (--k_blocks == 0) break;
      const KBlock next = next_k_block(first_part, last_part);
      finish(k_block);
      start(k_block = next);
    }
    if constexpr (!Config::kBlockScales) tile_scales_ = consumer_.next_scales();
    if constexpr (kTall && Store::kTakesEarly)
      store_.take(values(first, first_part), work, first_part);
    finish(k_block);
  }

  __device__ __forceinline__ KBlock next_k_block(Part first, Part last) {
    const u32 stage = consumer_.next_stage();
    if constexpr (Config::kBlockScales) {
      const u32 slot = consumer_.next_scales();
      return {stage, slot, consumer_.scales(slot, first), consumer_.scales(slot, last)};
    } else {
      return {stage};
    }
  }

  // Scales that hold for the whole of K are applied last.
  __device__ __forceinline__ auto values(const PromotedAccumulator& promoted, Part part) const {
    if constexpr (Config::kBlockScales) {
      return scaled(promoted, NoScales{});
    } else {
      return scaled(promoted, consumer_.scales(tile_scales_, part));
    }
  }

  Consumer<Config> consumer_;
  Store& store_;
  const int index_;
  u32 tile_scales_;  // their slot
};

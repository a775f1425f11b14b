// The main loop for narrow weights by 16-bit activations.
#pragma once
#include "sm90/promoting_mainloop.cuh"

// wgmma takes only A from registers, so as in Mainloop the tile's columns lie along its M. A
// warpgroup decodes one batch of slices while the batch before is multiplied.
//
// A block's scale multiplies the decoded values, or the block's accumulator on its way into a
// promoted one. That takes fewer instructions with few rows, and cannot leave f16's range.
template <class Config, class Store>
class DecodingMainloop {
  using Lhs = typename Config::Lhs;
  using P = Pairs<Lhs>;
  using Scales = StageScales<Config>;
  using Decode = typename Scales::Decode;
  static constexpr int kSliceK = kSliceBytes / sizeof(Lhs), kBatchK = Config::kBatchK;
  static constexpr int kBatchSlices = kBatchK / kSliceK, kBatches = Config::kBlockK / kBatchK;
  static constexpr int kWords = kBatchSlices * 2 * Decode::kWords;  // of one line, in a batch
  static constexpr bool kPromotes = Config::kScalesAccumulator;
  // Each of a batch's blocks has an accumulator of its own.
  static constexpr int kAccumulators = kPromotes ? ceil_div(kBatchK, Config::kScaleK) : 1;
  static constexpr int kLeastN = 8;  // of the instruction, which only the shortest tiles use
  static constexpr bool kHasLeastN = Config::kTileRows <= 32;
  // Whether a batch's bytes are read before the one ahead of it starts. In taller tiles that loses.
  static constexpr bool kReadsEarly = Config::kTileRows <= 128;
  static_assert(kBatches % 2 == 0, "two sets of registers take turns");
  using Words = u32[2][kWords];
  using Fragments = u32[kBatchSlices][4];

  // For each of a lane's two lines.
  struct LineScales {
    float values[2];

    template <int kIndex>
    __device__ __forceinline__ float of() const {
      return values[kIndex / 2 % 2];
    }
  };

 public:
  __device__ __forceinline__ DecodingMainloop(Shared<Config>& shared, Store& store, int index)
      : consumer_(shared), shared_(shared), store_(store), index_(index) {}

  __device__ __forceinline__ void run(const OperandScales& factors, int columns) {
    for (WorkTile work; (work = consumer_.next_tile()).rows;) {
      const Part part = {0, index_ * kMmaWidth >> (Config::kPairing != Pairing::kNone), work.rows};
      store_.prepare(work, part);
      LineScales last = {{1.0f, 1.0f}};
      for (int h = 0; h < 2 && Config::kHasFactors && work.origin >= 0; ++h) {
        const int row = weight_row<Config>(work, line() + 8 * h, columns);
        last.values[h] = factors.values.at(work.group, 0, 0)[factors.offset(row)];
      }
      PromotedAccumulator promoted;
      if (kHasLeastN && work.rows <= kLeastN) {
        multiply<kLeastN>(work, promoted);
      } else {
        with_multiple<Config::kGranularity, Config::kTileRows>(
            work.rows, [&](auto n) { multiply<decltype(n)::value>(work, promoted); });
      }
      for (float& factor : last.values) factor *= Decode::kResultFactor;
      const auto values_of = [&](auto) {
        if constexpr (kPromotes) {
          return scaled(promoted, last);
        } else {
          return scaled(Accumulator{}, last);
        }
      };
      store_.take(values_of, work, part);
    }
    store_.finish();
  }

 private:
  // This lane's first. Under kHalves, each warpgroup takes 32 lines of each half.
  __device__ __forceinline__ int line() const {
    const int m = Accumulator::m(0);
    if constexpr (Config::kPairing == Pairing::kHalves) return m / 32 * 64 + index_ * 32 + m % 32;
    return index_ * kMmaWidth + m;
  }

  // TMA's swizzle is as wide as a line.
  __device__ __forceinline__ static u32 swizzled(u32 offset) {
    return offset ^ offset >> 3 & (Config::kRhsLineBytes - 16);
  }

  __device__ __forceinline__ u32 scale_word(u32 stage, int kind, int k) const {
    const int pair = line() / 16 * 8 + line() % 8;
    if constexpr (Config::kBlockScales)
      return shared_.weights.scales[stage].words[kind][pair][k / Config::kScaleK];
    return 0;
  }

  __device__ __forceinline__ LineScales line_scales(u32 stage, int k) const {
    return {{__uint_as_float(scale_word(stage, 0, k)), __uint_as_float(scale_word(stage, 1, k))}};
  }

  template <int kN>
  __device__ __forceinline__ void multiply(const WorkTile& work, PromotedAccumulator& promoted) {
    const bool never = work.row < 0;  // see PromotingMainloop
    if constexpr (Store::kReusesAccumulator || kPromotes) Accumulator::discard<Config::kTileRows>();
    if constexpr (kAccumulators == 2) AccumulatorAtom<1>::discard<Config::kTileRows>();
    Fragments fragments[2];
    u32 stage = consumer_.next_stage();
    Words words;
    read<0>(stage, words);
    decode<0>(stage, words, fragments[0]);
#pragma unroll 1
    for (int k_block = 0, k_blocks = Config::k_blocks(work); k_block < k_blocks; ++k_block) {
      const u32 busy = stage;
      unrolled<kBatches>([&](auto batch) {
        constexpr int kBatch = decltype(batch)::value, k = kBatch * kBatchK;
        const bool add = kPromotes ? k % Config::kScaleK || never : k || k_block;
        const auto read_next = [&] {
          if (kBatch == kBatches - 1 && k_block + 1 < k_blocks) stage = consumer_.next_stage();
          read<(kBatch + 1) % kBatches>(stage, words);
        };
        if constexpr (kReadsEarly) read_next();
        start<kN, kBatch>(busy, fragments[kBatch % 2], add);
        // The batch before must let go of its fragments, unless it has been waited for already.
        if constexpr (kPromotes ? k % Config::kScaleK > 0 : kBatch > 0)
          Accumulator::wait_for_all_but_last_batch();
        if constexpr (!kReadsEarly) read_next();
        decode<(kBatch + 1) % kBatches>(stage, words, fragments[1 - kBatch % 2]);
        if constexpr (kPromotes && (k + kBatchK) % Config::kScaleK == 0) {
          LineScales scales[kAccumulators];
#pragma unroll
          for (int i = 0; i < kAccumulators; ++i)
            scales[i] = line_scales(busy, k + i * Config::kScaleK);
          Accumulator::wait_for_all_batches();
          unrolled<kAccumulators>([&](auto atom) {
            constexpr int kAtom = decltype(atom)::value;
            promoted.add_accumulator<kN, kAtom>(scales[kAtom]);
          });
        }
      });
      // With a batch in flight here, ptxas would give each width's loop registers of its own.
      Accumulator::wait_for_all_batches();
      __syncwarp();
      consumer_.release(busy);
    }
  }

  template <int kN, int kBatch>
  __device__ __forceinline__ void start(u32 stage, const Fragments& fragments, bool add) const {
    constexpr u32 kStageLines = sizeof(shared_.stages[0]) / kLineBytes;
    const SharedOperand<true> lhs(stages_, stage * kStageLines + Config::kRhsBytes / kLineBytes);
    Accumulator::begin_batch();
    unrolled<kBatchSlices>([&](auto index) {
      // Added to the whole descriptor, an offset takes one instruction and not three.
      constexpr int i = decltype(index)::value, kEach = kBatchSlices / kAccumulators;
      constexpr int kSlice = kBatch * kBatchSlices + i;
      constexpr int kOffset =
          kSlice / kSlices * Config::kTileRows * kLineBytes + kSlice % kSlices * kSliceBytes;
      AccumulatorAtom<i / kEach>::template multiply<Lhs, kN>(
          fragments[i], lhs.descriptor(0) + (kOffset >> 4), add || i % kEach > 0);
    });
    Accumulator::end_batch();
  }

  template <int kBatch>
  __device__ __forceinline__ void read(u32 stage, Words& words) const {
    constexpr int kAtOnce = kWords < 4 ? kWords : 4;
    using Vector = Bits<4 * kAtOnce>;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u8* line = shared_.stages[stage].rhs + h * 8 * Config::kRhsLineBytes;
#pragma unroll
      for (int i = 0; i < kWords; i += kAtOnce) {
        *reinterpret_cast<Vector*>(words[h] + i) =
            *reinterpret_cast<const Vector*>(line + (4 * (kBatch * kWords + i) ^ first_chunk_));
      }
    }
  }

  // A fragment has a slice's first eight codes for both lines, and then its second eight.
  template <int kBatch>
  __device__ __forceinline__ void decode(u32 stage, const Words& both, Fragments& fragments) const {
    unrolled<2>([&](auto which) {
      constexpr int h = decltype(which)::value;
      const u32* words = both[h];
#pragma unroll
      for (int i = 0; i < 2 * kBatchSlices; ++i) {
        [[maybe_unused]] const int k = kBatch * kBatchK + i * kSliceK / 2;
        const auto own = [&](int kind) { return P::template twice<h>(scale_word(stage, kind, k)); };
        u32 zeros = Decode::default_zeros();
        if constexpr (Config::kZeroPoints) zeros = own(Scales::kZeros);
        u32 pair = Decode::pair(words + i * Decode::kWords, zeros);
        if constexpr (Config::kLookUps > 0) {
          if (i % 4 < Config::kLookUps) pair = shared_.weights.table.pair(words[i], lane_);
        }
        if constexpr (Config::kBlockScales && !kPromotes)
          pair = Config::kWideScales ? P::fma(pair, own(0), P::mul(pair, own(1)))
                                     : P::mul(pair, own(0));
        asm volatile("" : "+r"(pair));  // or the compiler would decode after the wait
        fragments[i / 2][i % 2 * 2 + h] = pair;
      }
    });
  }

  Consumer<Config> consumer_;
  Shared<Config>& shared_;
  const SharedLines stages_{shared_.stages};
  Store& store_;
  const int index_;
  const u32 first_chunk_ = held(swizzled(line() * Config::kRhsLineBytes));
  const typename PairTable<Decode>::Lane lane_;
};

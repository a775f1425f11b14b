// The store of a generated epilogue. The accumulator passes through shared memory in float32, a
// subtile at a time, after which each thread has runs of eight columns as in a kernel of its own.
#pragma once

#include "gemm/casts.cuh"
#include "sm90/config.cuh"

template <class Config>
class FusedStore {
  using Epilogue = typename Config::Epilogue;
  static constexpr bool kPaired = Config::kPairing != Pairing::kNone;
  static constexpr int kColumns = Config::kSwapAb ? Config::kAtoms * kMmaWidth : kBlockColumns;
  static constexpr int kRows = Config::kStagingBytes / sizeof(float) / kColumns;
  static constexpr int kPacks = kColumns / kPack / (1 + kPaired);  // across the base shape
  static constexpr int kSubtiles = Config::kTileRows / (Config::kSwapAb ? 1 : kConsumers) / kRows;

  // Beside 1-D block scales on both operands, NVRTC 13.1 and later spill with more than two rows in
  // flight, and 13.5 does so inside the main loop.
  static constexpr bool kIsCrowded =
      Config::kBlockScales && Config::kRowScales && Config::kColumnScales;
  static constexpr int kRowsInFlight =
      kIsCrowded && Epilogue::kRowsInFlight > 2 ? 2 : Epilogue::kRowsInFlight;

  // A Place, with what a cast needs from the store.
  struct At : Place {
    FusedStore* store;
    uint2* kept;  // room for a pack of codes from each lane, which are then stored transposed

    // Over the 128 columns of a block of scales. A paired tile has only half of them.
    __device__ __forceinline__ u32 max_over_block(u32 magnitude) const {
      return store->max_over_cluster(lanes_max<kPacks>(magnitude));
    }
  };

 public:
  static constexpr bool kTakesEarly = false;
  static constexpr bool kReusesAccumulator = true;  // its registers, so the main loop discards it

  __device__ __forceinline__ FusedStore(const Epilogue& epilogue, const TensorMap&,
                                        const Extents& extents, Shared<Config>& shared, int id)
      : epilogue_(epilogue),
        shared_(shared),
        staging_(reinterpret_cast<float*>(shared.staging[id])),
        columns_(int(extents.n) >> kPaired),
        id_(id) {}

  // The epilogue's inputs travel to the L2 cache while the tile is multiplied.
  __device__ __forceinline__ void prepare(const WorkTile& work, Part part) {
    constexpr int kSharing = Config::kSwapAb ? 128 : 128 * kConsumers;  // threads, of these columns
    const int column = (work.column >> kPaired) + part.column;
#pragma unroll 1
    for (int row = threadIdx.x % kSharing; row < work.rows; row += kSharing)
      epilogue_.template prefetch<kPacks * kPack>(
          {max(work.group, 0), work.row + row, column, columns_ - column});
  }

  __device__ __forceinline__ void advance() {}
  __device__ __forceinline__ void finish() {}

  // values_of(Constant<i>) is Mainloop's atom i, or PromotingMainloop's part i.
  template <class ValuesOf>
  __device__ __forceinline__ void take(ValuesOf values_of, const WorkTile& work, Part part) {
    const int column = (work.column >> kPaired) + part.column + threadIdx.x % kPacks * kPack;
    At corner = {{max(work.group, 0), 0, column, columns_ - column, work.group == kSpare}, this};
    stage<0>(values_of);
    typename Epilogue::State state = epilogue_.start(corner);
    if constexpr (Config::kMeasuresTiles) {
      corner.only_measures = true;
      apply(values_of, work, part, corner, state);
      for (u32& largest : state.out0.of_tile) largest = max_over_cluster(max_over_tile(largest));
      corner.only_measures = false;
      stage<0>(values_of);
    }
    apply(values_of, work, part, corner, state);
    constexpr int kWarps = Config::kSwapAb ? 4 : 4 * kConsumers;  // that share a column
    const i64 slot = i64(work.number) * kWarps + threadIdx.x / 32 % kWarps;
    epilogue_.template finish<kPacks>(corner, slot, state);
  }

 private:
  // The first subtile is staged before the loop, so that its registers are free inside.
  template <class ValuesOf>
  __device__ __forceinline__ void apply(ValuesOf values_of, const WorkTile& work, Part part,
                                        At& corner, typename Epilogue::State& state) {
    corner.row = work.row + part.row;
    RowLoop<kPacks, kRows, Epilogue, Epilogue::kMayLoadAhead, kRowsInFlight> loop(
        epilogue_, corner, work.rows - part.row);
#pragma unroll 1
    for (int index = 0;;) {
      const int row = part.row + first_row(index);
      corner.row = work.row + row;
      sync_warpgroup(id_);
      loop.run(state, corner, work.rows - row, first_row(index + 1) - first_row(index),
               [&](int r, At& at, Lanes& product) {
                 read(r, product);
                 at.kept = kept(r, threadIdx.x % kPacks);
               });
      sync_warpgroup(id_);
      if constexpr (Epilogue::kTransposedLanes > 0) {
        store_transposed(corner, work.rows - row);
        sync_warpgroup(id_);
      }
      if (++index == kSubtiles || part.row + first_row(index) >= work.rows) break;
      unrolled<kSubtiles - 1, 1>([&](auto i) {
        if (index == decltype(i)::value) stage<decltype(i)::value>(values_of);
      });
    }
  }

  __device__ __forceinline__ u32 max_over_tile(u32 magnitude) const {
    constexpr int kWarps = Config::kWarpsPerTile;
    const int warp = threadIdx.x / 32, first = warp / kWarps * kWarps;
    const auto sync = [&] {
      asm volatile("bar.sync %0, %1;" ::"r"(kConsumers + 1 + first), "n"(32 * kWarps) : "memory");
    };
    magnitude = __reduce_max_sync(kAllLanes, magnitude);
    if (threadIdx.x % 32 == 0) shared_.largest_of_warps[warp] = magnitude;
    sync();
    magnitude = shared_.largest_of_warps[first + threadIdx.x % kWarps];
    sync();
    return __reduce_max_sync(kAllLanes, magnitude);
  }

  __device__ __forceinline__ u32 max_over_cluster(u32 magnitude) {
    if constexpr (Config::kExchanges)
      magnitude = max(magnitude, shared_.mailboxes.trade(magnitude, trades_++));
    return magnitude;
  }

  // Each of PromotingMainloop's parts is two subtiles, and the other warpgroup's rows lie between.
  __device__ __forceinline__ static int first_row(int subtile) {
    return subtile * kRows + (Config::kSwapAb ? 0 : subtile / 2 * kMmaWidth);
  }

  // Where a column lies in its row. The swizzle keeps stage() and read() free of bank conflicts.
  __device__ __forceinline__ static int swizzled(int row, int column) {
    return column ^ (column / 32 ^ (Config::kSwapAb ? row & 6 : row % 4 * 2)) * 4;
  }

  template <int kSubtile, class ValuesOf>
  __device__ __forceinline__ void stage(ValuesOf values_of) {
    if constexpr (Config::kSwapAb) {
      const int row = Accumulator::n(0, 0);
      unrolled<Config::kAtoms>([&](auto atom) {
        const auto values = values_of(atom);
        const int column = decltype(atom)::value * kMmaWidth;
        unrolled<kRows / 2>([&](auto index) {
          constexpr int i = decltype(index)::value;
          float* first =
              staging_ + row * kColumns + swizzled(row, column + Accumulator::m(i / 2 % 2));
          first[(i / 4 * 8 + i % 2) * kColumns] = values.template value<kSubtile * kRows / 2 + i>();
        });
      });
    } else if (warp_in_group() / 2 == kSubtile % 2) {
      const auto values = values_of(Constant<kSubtile / 2>{});
      unrolled<kColumns / 4>([&](auto pair) {
        constexpr int i = decltype(pair)::value;
        const int row = Accumulator::m(i % 2) % kRows;
        *reinterpret_cast<float2*>(staging_ + row * kColumns +
                                   swizzled(row, Accumulator::n(i / 2, 0))) = {
            values.template value<2 * i>(), values.template value<2 * i + 1>()};
      });
    }
  }

  __device__ __forceinline__ void read(int row, Lanes& product) const {
    constexpr bool kInterleaved = Config::kPairing == Pairing::kInterleaved;
    const int first = threadIdx.x % kPacks * (kPack << kInterleaved);
#pragma unroll
    for (int n = 0; n < kPack << kPaired; n += 4) {
      const int column = first + (kInterleaved ? n : n / kPack * (kColumns / 2) + n % kPack);
      const float4 four =
          *reinterpret_cast<const float4*>(staging_ + row * kColumns + swizzled(row, column));
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = n; i < n + 4; ++i)
        (kInterleaved ? product[i % 2][i / 2] : product[i / kPack][i % kPack]) = values[i - n];
    }
  }

  // The first 16 bytes that read() took for a pack are free afterwards.
  __device__ __forceinline__ uint2* kept(int row, int pack) const {
    const int column = pack * (kPack << (Config::kPairing == Pairing::kInterleaved));
    return reinterpret_cast<uint2*>(staging_ + row * kColumns + swizzled(row, column));
  }

  // A thread takes 8 x 8 of the kept codes, and its neighbours the rows below them.
  __device__ __forceinline__ void store_transposed(const Place& corner, int rows) const {
    constexpr int kDown = kRows / kPack, kEach = kDown * kPacks;
#pragma unroll 1
    for (int index = threadIdx.x % 128; index < kEach * Epilogue::kTransposedLanes; index += 128) {
      const int row = index % kDown * kPack, pack = index / kDown % kPacks, lane = index / kEach;
      const int column = corner.column + (pack - int(threadIdx.x % kPacks)) * kPack;
      if (row >= rows || column >= columns_) continue;
      const auto& to = epilogue_.out0.transposed[lane];
      decltype(to.load(0, 0, 0, 0)) patch[kPack], transposed[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const uint2 codes = kept(row + i, pack)[lane];
        patch[i] = {{codes.x, codes.y}};
      }
      transpose_patch(patch, transposed);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        to.store(corner.batch, column + i, corner.row + row, rows - row, transposed[i]);
    }
  }

  const Epilogue& epilogue_;
  Shared<Config>& shared_;
  float* const staging_;
  const int columns_, id_;
  u32 trades_ = 0;
};

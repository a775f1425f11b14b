// The producer of an operand whose rows an index names. TMA cannot gather, so warps copy by
// cp.async, and swizzle as TMA would.
//
// Nor can cp.async multicast, and the L2 cache cannot give every block all of lhs. So each of the
// cluster's two blocks gathers half of it, and relays that half to the other.
#pragma once
#include "sm90/config.cuh"

// `width` and `stride` count chunks of 16 bytes. The data has fewer than 2^31 of them.
struct GatheredRows {
  const uint4* data;
  i64 width, stride;
  const i32* index;
};

// One instruction copies a quad: four lines, by eight lanes each. A lane holds the source row of
// its line in every quad, since a shuffle before each copy would take longer than the product.
template <class Config>
class Gatherer {
  static constexpr int kQuad = 4, kChunks = kLineBytes / sizeof(uint4);

 public:
  __device__ __forceinline__ Gatherer(Shared<Config>& shared, const GatheredRows& source, int warp)
      : shared_(shared), source_(source), warp_(warp), rank_(rank_in_cluster()) {}

  __device__ __forceinline__ void run() {
    typename Config::Queue::State in_queue;
    for (WorkTile work; (work = shared_.queue.pop_in_warp(in_queue)).rows;) {
      if constexpr (Config::kRaggedK) {
        along_k(work);
      } else {
        along_rows(work);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  // A line is a k-block of one of the tile's rows. Lines past the last row repeat it.
  __device__ __forceinline__ void along_rows(const WorkTile& work) {
    constexpr int kQuads = Config::kTileRows / 2 / kQuad;
    const int half = Config::lhs_lines(work) / 2, first = rank_ * half;
    u32 starts[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      starts[quad] = start(work.row + min(first + line(quad), work.rows - 1));
    const u32 width = work.origin < 0 ? 0 : source_.width;
    if (Config::kPrefetchesRows && width) prefetch(work.row + first, min(half, work.rows - first));
#pragma unroll 1
    for (int k_block = 0; k_block < Config::k_blocks(work); ++k_block) {
      const u32 column = k_block * kChunks + chunk();
      const u32 to = acquire() + first * kLineBytes;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        if (quad * kQuad % (Config::kLoadGranularity / 2) == 0 && quad * kQuad >= half) break;
        copy(to + place(quad), source_.data + (starts[quad] + column), column < width);
      }
      commit();
    }
  }

  // A line is 64 elements of one source row. As in Producer, k-blocks line up with the group's
  // end, and the lines before its start are zeros.
  __device__ __forceinline__ void along_k(const WorkTile& work) {
    constexpr int kLines = kPanelSide / Config::kGatherWarps, kQuads = kLines / kQuad;
    constexpr int kPanels =
        (Config::kGathersLhs ? Config::kTileRows / 2 : kBlockColumns) / kPanelSide;
    const int first_panel = Config::kGathersLhs * rank_ * kPanels;
    const u32 first = Config::kGathersLhs ? work.row : work.column;
    const u32 column = first / kPack + first_panel * kChunks + chunk();
    const u32 width = work.origin < 0 ? 0 : source_.width;
    u32 ahead[kLines / 32];  // the next k-block's rows, one for each lane
    const auto fetch = [&](int k) {
#pragma unroll
      for (int i = 0; i < kLines / 32; ++i)
        ahead[i] = source_.index[max(work.origin + min(k + 32 * i + lane(), work.k - 1), 0)];
    };
    int k = work.k - Config::k_blocks(work) * kPanelSide + warp_ * kLines;
    fetch(k);
#pragma unroll 1
    for (; k < work.k; k += kPanelSide) {
      u32 rows[kQuads];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        rows[quad] = __shfl_sync(kAllLanes, ahead[quad * kQuad / 32], line(quad) % 32);
      fetch(k + kPanelSide);
      const u32 to = acquire() + first_panel * kPanelBytes + warp_ * kLines * kLineBytes;
      const int zeros = -k - line(0);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const uint4* from = source_.data + (rows[quad] * u32(source_.stride) + column);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy(to + panel * kPanelBytes + place(quad), from + panel * kChunks,
               column + panel * kChunks < width && quad * kQuad >= zeros);
        }
      }
      commit();
    }
  }

  // Brings the rows' first 8 KiB into the L2 cache.
  __device__ __forceinline__ void prefetch(int first, int rows) const {
#pragma unroll 1
    for (int row = lane(); row < rows; row += 32) {
      asm volatile(
          "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source_.data + start(first + row)),
          "r"(min(u32(source_.width), 512u) * 16));
    }
    __syncwarp();
  }

  // What does not exist becomes zeros, and is not read.
  __device__ __forceinline__ static void copy(u32 to, const uint4* from, bool exists) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0;\n"
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(to),
        "l"(from), "r"(u32(exists))
        : "memory");
  }

  __device__ __forceinline__ u32 start(int row) const {
    return source_.index[row] * u32(source_.stride);
  }

  __device__ __forceinline__ u32 acquire() const {
    shared_.pipeline.wait_empty(at_);
    auto& stage = shared_.stages[at_.slot];
    return shared_address(Config::kGathersLhs ? stage.lhs : stage.rhs);
  }

  __device__ __forceinline__ void commit() {
    (Config::kGathersLhs ? shared_.gathered : shared_.pipeline.full)[at_.slot]
        .arrive_after_copies();
    at_.advance();
  }

  // This lane's part of a quad, and where that lies among swizzled lines.
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ static u32 chunk() { return lane() % 8; }
  __device__ __forceinline__ static int line(int quad) { return quad * kQuad + lane() / 8; }
  __device__ __forceinline__ static u32 place(int quad) {
    const int within = line(quad % 2);
    return (quad / 2 * 8 + within) * kLineBytes + (chunk() ^ within) * sizeof(uint4);
  }

  Shared<Config>& shared_;
  const GatheredRows& source_;
  const int warp_, rank_;
  PipelineState<Config::kStages> at_;
};

// By one thread: copies each gathered half of lhs to the other block, once it has landed. The
// gatherer took the stage only after both blocks had released it.
template <class Config>
__device__ __forceinline__ void relay_gathered(Shared<Config>& shared) {
  static_assert(Config::kClusterSize == 2);
  typename Config::Queue::State in_queue;
  PipelineState<Config::kStages> at;
  const u32 rank = rank_in_cluster();
  for (WorkTile work; (work = shared.queue.pop(in_queue, 1)).rows;) {
    const u32 bytes = Config::lhs_lines(work) / 2 * kLineBytes;
#pragma unroll 1
    for (int k_block = 0; k_block < Config::k_blocks(work); ++k_block, at.advance()) {
      const u8* half = shared.stages[at.slot].lhs + rank * bytes;
      Barrier& full = shared.pipeline.full[at.slot];
      shared.gathered[at.slot].wait(at.parity);
      TensorMap::publish_shared();
      asm volatile(
          "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
          " [%0], [%1], %2, [%3];" ::"r"(address_in_block(half, rank ^ 1)),
          "r"(shared_address(half)), "r"(bytes), "r"(address_in_block(&full, rank ^ 1))
          : "memory");
      full.arrive_expecting(bytes);  // the other block's half
    }
  }
}

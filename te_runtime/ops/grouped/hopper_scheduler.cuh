// Handing out tiles. Their costs differ, so each cluster draws the next from a global counter.
#pragma once
#include "groups.cuh"
#include "hopper_wgmma.cuh"

struct Extents {
  i64 rows, columns, depth;
  i64 band;  // how many row tiles are visited together, column by column
};

// A cluster's tile. One with no rows ends the kernel.
struct alignas(16) Work {
  i32 group, row, rows, column;
  i32 origin, depth;  // the range that is summed
};

// A group's tiles have a multiple of kGrain rows, except for the last.
template <int kTileRows, int kTileColumns, int kGrain, bool kRaggedDepth>
struct Scheduler {
  const SpanTable& table;
  const Extents& extents;

  __device__ __forceinline__ Work tile(u32 number) const {
    const u32 across = ceil_div<u32>(extents.columns, kTileColumns);
    if (number / across >= table.tiles()) return {};
    const int index = table.find(number / across);
    const Span span = table.spans[index];
    const u32 down = table.spans[index + 1].first_tile - span.first_tile;
    const uint2 at = in_bands(number - span.first_tile * across, down, across);

    Work work = {span.group, 0, 0, i32(at.x * kTileColumns), 0, i32(extents.depth)};
    if constexpr (kRaggedDepth) {
      work.row = at.y * kTileRows;
      work.rows = min(kTileRows, i32(extents.rows) - work.row);
      work.origin = span.start;
      work.depth = span.size;
    } else {
      // Tiles of nearly equal height, since a low one would wait for its weights.
      const u32 grains = ceil_div<u32>(span.size, kGrain), each = grains / down,
                taller = grains % down;
      const i32 first = (at.y * each + min(at.y, taller)) * kGrain;
      work.row = span.start + first;
      work.rows = min(i32(each + (at.y < taller)) * kGrain, span.size - first);
    }
    // An empty sum is one step outside the tensors, which loads as zeros.
    if (span.group == kSpare || work.depth == 0) work.origin = -1, work.depth = 1;
    return work;
  }

  // The column and row of a group's tile number `n`. Tiles that run together then share their
  // operands in the L2 cache.
  __device__ __forceinline__ uint2 in_bands(u32 n, u32 down, u32 across) const {
    const u32 tallest = ceil_div(down, ceil_div<u32>(down, extents.band));
    const u32 band = n / (tallest * across), within = n % (tallest * across);
    const u32 height = min(tallest, down - band * tallest), column = within / height;
    return {band % 2 ? across - 1 - column : column, band * tallest + within % height};
  }
};

// Carries Work from one thread of the cluster's first block to the warps of every block.
template <int kBlocks>
class WorkQueue {
 public:
  static constexpr int kSlots = 2;

  __device__ __forceinline__ void init(u32 reading_warps) { ring_.init(reading_warps * kBlocks); }

  // Calls `draw` only once there is room, so that a cluster hoards no tiles.
  template <class Draw>
  __device__ __forceinline__ Work push(Cursor<kSlots>& at, Draw draw) {
    ring_.wait_empty(at);
    const Work work = draw();
    for (u32 block = 0; block < kBlocks; ++block) {
      ring_.full[at.slot].arrive_expecting_in(block, 6 * sizeof(i32));
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, "
          "%5}, [%1];\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0 + 16], {%6, %7}, "
          "[%1];" ::"r"(address_in_block(&slots_[at.slot], block)),
          "r"(address_in_block(&ring_.full[at.slot], block)), "r"(work.group), "r"(work.row),
          "r"(work.rows), "r"(work.column), "r"(work.origin), "r"(work.depth)
          : "memory");
    }
    at.advance();
    return work;
  }

  __device__ __forceinline__ void drain(Cursor<kSlots> at) const { ring_.drain(at); }

  // This block's share of the next tile. Called by the given lanes of a warp, lane 0 among them.
  __device__ __forceinline__ Work pop(Cursor<kSlots>& at, u32 lanes) {
    ring_.wait_full(at);
    Work work = slots_[at.slot];
    // An arrival in another block can overtake reads that queue behind global loads, and the slot
    // would be refilled under them. This is always true, but makes it wait for every word.
    const bool has_arrived = ((work.group + 1) | work.row | work.rows | work.column |
                              (work.origin + 1) | work.depth) >= 0;
    __syncwarp(lanes);
    if (threadIdx.x % 32 == 0 && has_arrived) ring_.empty[at.slot].arrive_in(0);
    work.column += rank_in_cluster() * kBlockColumns;
    at.advance();
    return work;
  }

  __device__ __forceinline__ Work pop_in_warp(Cursor<kSlots>& at) {
    const Work w = pop(at, kAllLanes);
    return {uniform(w.group),  uniform(w.row),    uniform(w.rows),
            uniform(w.column), uniform(w.origin), uniform(w.depth)};
  }

 private:
  Work slots_[kSlots];
  Ring<kSlots> ring_;
};

// Handing out tiles, from one thread of each cluster.
#pragma once

#include "groups.cuh"
#include "sm90/wgmma.cuh"

// A cluster's tile. One with no rows ends the kernel.
struct alignas(16) WorkTile {
  i32 group, row, rows, column;
  i32 origin, k;  // where lhs's matrix or a ragged K starts, and how much is summed
  i32 number;     // among all groups' row tiles
  i32 split;      // which of K's parts
};

struct Extents {
  i64 m, n, k;
  i64 raster_group;                   // how many row tiles are visited together, column by column
  i64 splits, split_k, split_stride;  // K's parts, their length, and that of their partial sums

  __device__ __forceinline__ int first_k(const WorkTile& work) const {
    return work.split * int(split_k);
  }
};

// A group's tiles have a multiple of Config::kGranularity rows, except for the last.
template <class Config>
struct Scheduler {
  const GroupTable& table;
  const Extents& extents;
  u32* counter;

  // The tiles of ragged groups differ in cost, so clusters draw them from a counter. With none,
  // they take turns.
  __device__ __forceinline__ WorkTile next(u32 turn) const {
    const u32 number =
        counter ? atomicAdd(counter, 1) : (turn * gridDim.x + blockIdx.x) / Config::kClusterSize;
    if constexpr (!Config::kDecodes) return tile(number);
    WorkTile work = tile(number / u32(extents.splits));
    work.split = number % u32(extents.splits);
    if (work.origin >= 0) work.k = min(extents.split_k, extents.k - extents.first_k(work));
    return work;
  }

  __device__ __forceinline__ WorkTile tile(u32 number) const {
    constexpr int kColumns = Config::kClusterSize * kBlockColumns, kUnit = Config::kGranularity;
    const u32 across = ceil_div<u32>(extents.n, kColumns);
    if (number / across >= table.tiles()) return {};
    const int index = table.find(number / across);
    const Span span = table[index];
    const u32 down = table[index + 1].first_tile - span.first_tile;
    const uint2 at = rasterized(number - span.first_tile * across, down, across);
    WorkTile work = {span.group,    0, 0, i32(at.x * kColumns), Config::kBatched * span.group,
                     i32(extents.k)};
    work.number = span.first_tile + at.y;
    if constexpr (Config::kRaggedK) {
      work.row = at.y * Config::kTileRows;
      work.rows = min(Config::kTileRows, i32(extents.m) - work.row);
      work.origin = span.start;
      work.k = span.size;
    } else {
      // Tiles of nearly equal height, since a short one has too little math to hide its loads.
      const u32 units = ceil_div<u32>(span.size, kUnit), each = units / down, taller = units % down;
      const i32 first = (at.y * each + min(at.y, taller)) * kUnit;
      work.row = span.start + first;
      work.rows = min(i32(each + (at.y < taller)) * kUnit, span.size - first);
    }
    // An empty sum is one k-block outside the tensors, which loads as zeros.
    if (span.group == kSpare || work.k == 0) work.origin = -1, work.k = 1;
    return work;
  }

  // The column and row of a group's tile number `n`. Tiles that run together then share their
  // operands in the L2 cache.
  __device__ __forceinline__ uint2 rasterized(u32 n, u32 down, u32 across) const {
    const u32 tallest = ceil_div(down, ceil_div<u32>(down, extents.raster_group));
    const u32 pass = n / (tallest * across), within = n % (tallest * across);
    const u32 height = min(tallest, down - pass * tallest), column = within / height;
    return {pass % 2 ? across - 1 - column : column, pass * tallest + within % height};
  }
};

// Carries tiles from one thread of the cluster's first block to the warps of every block.
template <int kClusterSize, int kSlots>
class WorkQueue {
 public:
  using State = PipelineState<kSlots>;

  __device__ __forceinline__ void init(u32 reading_warps) {
    pipeline_.init(reading_warps * kClusterSize);
  }

  // Draws a tile only once there is room, so that a cluster hoards none.
  template <class Scheduler>
  __device__ __forceinline__ void feed(const Scheduler& scheduler) {
    State at;
    WorkTile work;
    u32 turn = 0;
    do {
      pipeline_.wait_empty(at);
      work = scheduler.next(turn++);
      for (u32 block = 0; block < kClusterSize; ++block) send(work, at.slot, block);
      at.advance();
    } while (work.rows);
    pipeline_.drain(at);
  }

  // This block's share of the next tile. Called by the given lanes of a warp, lane 0 among them.
  __device__ __forceinline__ WorkTile pop(State& at, u32 lanes) {
    pipeline_.wait_full(at);
    WorkTile work = slots_[at.slot];
    // An arrival in another block can overtake reads that queue behind global loads, and the slot
    // would be refilled under them. This is always true, but makes it wait for every word.
    const bool has_arrived = ((work.group + 1) | work.row | work.rows | work.column |
                              (work.origin + 1) | work.k | work.number | work.split) >= 0;
    __syncwarp(lanes);
    if (threadIdx.x % 32 == 0 && has_arrived) pipeline_.empty[at.slot].arrive_in(0);
    work.column += rank_in_cluster() * kBlockColumns;
    at.advance();
    return work;
  }

  __device__ __forceinline__ WorkTile pop_in_warp(State& at) {
    const WorkTile w = pop(at, kAllLanes);
    return {uniform(w.group),  uniform(w.row), uniform(w.rows), uniform(w.column),
            uniform(w.origin), uniform(w.k),   w.number,        w.split};
  }

 private:
  __device__ __forceinline__ void send(const WorkTile& work, u32 slot, u32 block) {
    if constexpr (kClusterSize == 1) {  // st.async is only for a cluster of several blocks
      slots_[slot] = work;
      pipeline_.full[slot].arrive_expecting(0);
      return;
    }
    pipeline_.full[slot].arrive_expecting_in(block, sizeof(WorkTile));
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, "
        "%5}, [%1];\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0 + 16], {%6, %7, %8, "
        "%9}, "
        "[%1];" ::"r"(address_in_block(&slots_[slot], block)),
        "r"(address_in_block(&pipeline_.full[slot], block)), "r"(work.group), "r"(work.row),
        "r"(work.rows), "r"(work.column), "r"(work.origin), "r"(work.k), "r"(work.number),
        "r"(work.split)
        : "memory");
  }

  WorkTile slots_[kSlots];
  Pipeline<kSlots> pipeline_;
};

// Turns group sizes into a GroupTable, in one block.
#include "groups.cuh"

constexpr int kThreads = 256;

// Running sums over the block, which go on from one call to the next.
class RunningSum {
 public:
  // The sum of everything added before this thread's `value`.
  __device__ i64 add(i64 value) {
    __shared__ i64 warp_sums[kThreads / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 sum = running_sum_in_warp(value);
    __syncthreads();
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    i64 before = total_ + sum - value;
    for (int w = 0; w < kThreads / 32; ++w) {
      if (w < warp) before += warp_sums[w];
      total_ += warp_sums[w];
    }
    return before;
  }

  __device__ i64 total() const { return total_; }

 private:
  i64 total_ = 0;
};

__device__ i64 clamp(i64 value, i64 most) { return min(max(value, 0ll), most); }

// The table covers the experts from an offset on. Sizes are clamped so that groups end within
// the table's rows.
__global__ void __launch_bounds__(kThreads)
    schedule(Integers sizes, i64 experts, Integers device_offset, i64 host_offset, i64 tile_rows,
             GroupTable table, u32* next_tile) {
  join_chain();
  const i64 groups = table.count - 2, extent = table.rows, tiles_per_group = table.tiles_each;
  const i64 offset = device_offset.data ? clamp(device_offset[0], experts - groups) : host_offset;
  const auto ragged_tiles = [&](i32 size) {
    return tiles_per_group ? 0 : ceil_div<u32>(size, tile_rows);
  };

  RunningSum rows, tiles;
  for (i64 first = 0; first < offset + groups; first += kThreads) {
    const i64 expert = first + threadIdx.x, group = expert - offset;
    const i64 asked = group < groups ? clamp(sizes[expert], extent) : 0;
    const i32 start = min(rows.add(asked), extent), size = min(asked, extent - start);
    const bool local = group >= 0 && group < groups;
    const i32 first_tile = tiles.add(local ? tiles_per_group + ragged_tiles(size) : 0);
    if (local) table.spans[group] = {i32(group), start, size, first_tile};
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  const i32 end = min(rows.total(), extent), begin = groups ? table.spans[0].start : end;
  const i32 before = tiles.total(), after = before + ragged_tiles(begin);
  table.spans[groups] = {kSpare, 0, begin, before};
  table.spans[groups + 1] = {kSpare, end, i32(extent - end), after};
  table.spans[groups + 2] = {kSpare, 0, 0, i32(after + ragged_tiles(extent - end))};
  if (next_tile) *next_tile = 0;
}

// `first` and `last` are the spans that the operands were quantized for. A group that they place
// elsewhere than `table` does would get the wrong scales, so its alpha becomes NaN. With `padding`,
// the product reads their padded copies, and takes each group's range there.
__global__ void __launch_bounds__(kThreads)
    match_groups(GroupTable table, const Span* first, const Span* last, i64 padding, Factor alpha,
                 float* checked_alpha) {
  let_next_kernel_start();
  const int group = blockIdx.x * kThreads + threadIdx.x;
  if (group >= table.count - 2) return;
  Span& own = table.spans[group];
  const Span a = first[group], b = last[group];
  const bool same_place =
      own.start == a.start && a.start == b.start && a.first_tile == b.first_tile;
  const bool same = own.size == a.size && a.size == b.size && (own.size == 0 || same_place);
  checked_alpha[group] = same ? alpha.get(group) : __uint_as_float(0x7fffffffu);
  if (padding) own.start = a.first_tile * padding, own.size = a.size;
}

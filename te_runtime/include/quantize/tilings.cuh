// How a pass finds its tiles: in one matrix, or in groups of which each is a matrix of its own.
//
// A Matrix finds a group by its batch index. That is the group's number in a stack, its first row
// where groups divide the rows, and its first tile where those rows are transposed and padded.
#pragma once

#include "groups.cuh"
#include "quantize/sources.cuh"
#include "tile.cuh"

struct OneMatrix {
  i64 rows, columns;

  __device__ __forceinline__ static int count() { return 1; }
  __device__ __forceinline__ Tile tile(u32 index) const { return Tile(index, rows, columns); }
};

class GroupTile;

struct Groups {
  GroupTable table;  // with no spans for a stack
  i64 columns;
  i64 line_scales;  // whether a transposed row has one scale in each group, not one in each block

  __device__ __forceinline__ int count() const { return table.count - (table.spans ? 2 : 0); }
  __device__ __forceinline__ GroupTile tile(u32 index) const;
};

// A tile of one group. Its rows and columns count from the group's own corner.
class GroupTile : public Tile {
 public:
  // The first `groups.count()` tiles are empty, and lead a group each. Even an empty group has one.
  __device__ __forceinline__ GroupTile(u32 index, const Groups& groups) : groups_(&groups) {
    leads_ = index < groups.count();
    if (leads_) {
      static_cast<Tile&>(*this) = {};
      group_ = index;
      return;
    }
    const u32 across = max(ceil_div<i64>(groups.columns, kTile), 1ll);
    const u32 number = (index - groups.count()) / across;
    first_column = i64((index - groups.count()) % across) * kTile;
    columns = min(groups.columns - first_column, i64(kTile));
    const Span span = groups.table[groups.table.find_as_warp(number)];
    group_ = span.group, first_tile_ = span.first_tile;
    batch = is_stack() ? span.group : span.start;
    first_row = i64(number - span.first_tile) * kTile;
    rows = min(span.size - first_row, i64(kTile));
  }

  __device__ __forceinline__ bool exists() const { return group_ != kSpare; }
  __device__ __forceinline__ i64 number() const { return first_tile_ + first_row / kTile; }

  __device__ __forceinline__ int group() const { return group_; }
  __device__ __forceinline__ bool leads_group() const { return leads_; }
  __device__ __forceinline__ bool repeats_scales() const { return !is_stack() && !transposed_; }
  __device__ __forceinline__ i64 scale_batch() const {
    return transposed_ && groups_->line_scales ? group_ : batch;
  }
  __device__ __forceinline__ i64 first_line() const {
    return transposed_  ? group_ * groups_->columns
           : is_stack() ? group_ * groups_->table.rows
                        : batch;
  }

  // Divided rows are padded when they are transposed, with the zeros that a source gives outside.
  __device__ __forceinline__ GroupTile transposed() const {
    GroupTile other = *this;
    static_cast<Tile&>(other) = Tile::transposed();
    other.transposed_ = true;
    if (!is_stack()) other.batch = first_tile_, other.columns = leads_ ? 0 : kTile;
    return other;
  }

 private:
  __device__ __forceinline__ bool is_stack() const { return !groups_->table.spans; }

  const Groups* groups_;
  int group_, first_tile_ = 0;
  bool leads_, transposed_ = false;
};

__device__ __forceinline__ GroupTile Groups::tile(u32 index) const { return {index, *this}; }

// One copy of a grouped tensor as a source, in the tensor's own orientation.
template <class Codes, bool kTransposed>
struct OfGroups {
  using Element = typename Codes::Element;
  static constexpr int kInputs = 2;
  Codes all;
  i64 scales_by_group;

  __device__ __forceinline__ void make(const GroupTile& tile, Patch<Element>& patch) const {
    const GroupTile stored = kTransposed ? tile.transposed() : tile;
    Codes own = all;
    own.go_to(tile.group(), scales_by_group ? tile.group() : stored.batch);
    own.make(stored, patch);
    if constexpr (kTransposed) Tile::transpose(patch);
  }
};

// The rows of x that `index` names, each times its factor if there are any.
template <class T>
struct Gathered {
  using Element = T;
  static constexpr int kInputs = 2;
  Matrix<T> x;
  Matrix<i32> index;
  Matrix<f32> factors;

  __device__ __forceinline__ void make(const GroupTile& tile, Patch<T>& patch) const {
    i32 rows[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      rows[i] = tile.has_row(i) ? *index.at(tile.batch, tile.row(i), 0) : 0;
    tile.by_wholeness(x.packed, [&](auto whole) {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        patch[i] =
            x.template read<decltype(whole)::value>(0, rows[i], tile.column(), tile.count(i));
    });
    if (!factors.data) return;
    const RowFactors of_row(tile, factors);
    compute(patch, [&](int i, int e) { return patch[i].get(e) * of_row.values[i]; });
  }
};

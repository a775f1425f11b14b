// Sources make a tile's values, rounded to their `Element` type and zero outside the matrix.
// So a fused kernel gives the very codes of the two kernels that it replaces.
#pragma once
#include "functions.cuh"
#include "quantize/fp4.cuh"
#include "quantize/nibbles.cuh"

// Fills a patch from value_of(i, e), for element e of pack i. Sources load whole patches first:
// mixed with the arithmetic, the compiler would delay most loads until they are needed.
template <class T, class ValueOf>
__device__ __forceinline__ void compute(Patch<T>& patch, ValueOf value_of) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    float values[kPack];
#pragma unroll
    for (int e = 0; e < kPack; ++e) values[e] = value_of(i, e);
    patch[i] = Pack<T>::round(values);
  }
}

template <class T>
__device__ __forceinline__ void clear_outside(const Tile& tile, Patch<T>& patch) {
  if (tile.is_whole()) return;
  compute(patch, [&](int i, int e) { return e < tile.count(i) ? patch[i].get(e) : 0.0f; });
}

template <class T>
struct Plain {
  using Element = T;
  static constexpr int kInputs = 1;
  Matrix<T> x;

  __device__ __forceinline__ void make(const Tile& tile, Patch<T>& patch) const {
    tile.load(x, patch);
  }
};

// A norm's learned scale and shift, each a matrix of one row.
template <class G>
struct Affine {
  Matrix<G> gamma, beta;
  double gamma_offset;  // 1 for a zero-centred gamma

  struct Columns {
    Pack<G> gamma, beta;
    float offset;

    __device__ __forceinline__ float scale(int e) const { return gamma.get(e) + offset; }
    __device__ __forceinline__ float apply(int e, float x, float mu, float rsigma) const {
      return fmaf(__fmul_rn(x - mu, rsigma), scale(e), beta.get(e));
    }
  };

  template <bool kWhole>
  __device__ __forceinline__ Columns columns(i64 first, i64 count) const {
    Columns result = {gamma.template read<kWhole>(0, 0, first, count), {}, float(gamma_offset)};
    if (beta.data) result.beta = beta.template read<kWhole>(0, 0, first, count);
    return result;
  }
};

template <class T, class G>
struct Normalized {
  using Element = T;
  static constexpr int kInputs = 2;
  Matrix<T> x;
  const float *mu, *rsigma;
  Affine<G> affine;

  __device__ __forceinline__ void make(const Tile& tile, Patch<T>& patch) const {
    float means[kPack], factors[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      means[i] = mu && tile.has_row(i) ? mu[tile.row(i)] : 0.0f;
      factors[i] = tile.has_row(i) ? rsigma[tile.row(i)] : 0.0f;
    }
    const auto columns = affine.template columns<false>(tile.column(), tile.count(0));
    tile.load(x, patch);
    apply(tile, columns, means, factors, patch);
  }

  // Turns a patch of x into its norm, given the mu and rsigma of its rows.
  __device__ __forceinline__ static void apply(const Tile& tile,
                                               const typename Affine<G>::Columns& columns,
                                               const float (&means)[kPack],
                                               const float (&factors)[kPack], Patch<T>& patch) {
    compute(patch,
            [&](int i, int e) { return columns.apply(e, patch[i].get(e), means[i], factors[i]); });
    clear_outside(tile, patch);
  }
};

// 1 / sigma. A variance that has overflowed gives NaN, where 0 would pass for a result.
__device__ __forceinline__ float inverse_deviation(float variance, float epsilon) {
  return rsqrtf(fmaf(variance, 0.0f, variance + epsilon));
}

// A value for each of a patch's rows, from a matrix of one column.
struct RowFactors {
  float values[kPack];

  __device__ __forceinline__ RowFactors(const Tile& tile, const Matrix<f32>& column) {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      values[i] = tile.has_row(i) ? *column.at(tile.batch, tile.row(i), 0) : 0.0f;
  }
};

// A generated Function of some matrices, such as an activation or its gradient, perhaps times a
// factor for each row. A second lane of the result starts at column `boundary`, a multiple of 8,
// and finds its inputs in the L2 cache.
template <class T, class Function>
struct Mapped {
  using Element = T;
  static constexpr int kInputs = Function::kInputs + Function::kHasFactors;
  Matrix<T> inputs[Function::kInputs];
  Matrix<f32> factors;
  i64 boundary;

  __device__ __forceinline__ void make(const Tile& tile, Patch<T>& patch) const {
    if (Function::kLanes == 1 || tile.column() < boundary) {
      make_lane<0>(tile, patch);
    } else {
      Tile shifted = tile;
      shifted.first_column -= boundary;
      make_lane<Function::kLanes - 1>(shifted, patch);
    }
    if constexpr (!Function::kKeepsZeros) clear_outside(tile, patch);
  }

  // The compiler drops the loads that a lane has no use for.
  template <int kLane>
  __device__ __forceinline__ void make_lane(const Tile& tile, Patch<T>& patch) const {
    Patch<T> loaded[Function::kInputs];
#pragma unroll
    for (int n = 0; n < Function::kInputs; ++n) tile.load(inputs[n], loaded[n]);
    const auto value_of = [&](int i, int e) {
      return Function::template at<kLane>([&](int n) { return loaded[n][i].get(e); });
    };
    if constexpr (Function::kHasFactors) {
      const RowFactors of_row(tile, factors);
      compute(patch, [&](int i, int e) { return of_row.values[i] * value_of(i, e); });
    } else {
      compute(patch, value_of);
    }
  }
};

// Codes times their block's scale. A block has 2^row_shift rows and 2^column_shift columns, at
// least 8 of those.
template <class T, class Q, class Stored, bool kHadamard, bool kNibbles>
struct Dequantized {
  using Element = T;
  static constexpr int kInputs = 1;
  Matrix<Q> codes;
  Matrix<Stored> scales;
  i64 row_shift, column_shift;
  Scalar tensor_scale;

  __device__ __forceinline__ void go_to(int group, i64 scale_batch) {
    scales.data = scales.at(scale_batch, 0, 0);
    if (tensor_scale.pointer) tensor_scale.pointer += group;
  }

  __device__ __forceinline__ void make(const Tile& tile, Patch<T>& patch) const {
    const Stored* column = scales.at(0, 0, tile.column() >> column_shift);
    Stored stored[kPack] = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (tile.count(i) > 0) stored[i] = column[(tile.row(i) >> row_shift) * scales.row_stride];
    }
    const float factor = tensor_scale.get();
    Patch<Q> packs;
    load_codes<kNibbles>(tile, codes, packs);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      float values[kPack];
#pragma unroll
      for (int e = 0; e < kPack; ++e)
        values[e] = packs[i].get(e) * to_float(stored[i]) * (is_same<Q, e2m1> ? factor : 1.0f);
      if constexpr (kHadamard) hadamard<true>(tile, values);
      patch[i] = Pack<T>::round(values);
    }
  }
};

// (code - zero point) * scale, for integer codes. A block is `group_size` columns of one row, or
// those to which `group_index` gives its number. With `positions`, each column's code lies there.
// kByElement: a pack may span blocks.
template <class T, class Q, class Stored, class Zero, bool kNibbles, bool kByElement>
struct Groupwise {
  using Element = T;
  static constexpr int kInputs = 1 + kByElement;
  Matrix<Q> codes;
  Matrix<Stored> scales;
  Matrix<Zero> zero_points;
  const i32 *group_index, *positions;
  i64 position_count, group_size, blocks, default_zero;

  __device__ __forceinline__ void go_to(int, i64 scale_batch) {
    scales.data = scales.at(scale_batch, 0, 0);
    if (zero_points.data) zero_points.data = zero_points.at(scale_batch, 0, 0);
  }

  __device__ __forceinline__ void make(const Tile& tile, Patch<T>& patch) const {
    u32 place[kPack], block[kPack];
#pragma unroll
    for (int e = 0; e < (kByElement ? kPack : 1); ++e) {
      const i64 column = tile.column() + e;
      const bool exists = kByElement && e < tile.count(0), is_moved = exists && positions;
      if (is_moved) place[e] = min(u32(positions[column]), u32(position_count - 1));
      block[e] =
          exists && group_index ? group_index[column] : (is_moved ? place[e] : column) / group_size;
    }
    Stored scale[kPack] = {};
    Zero zero[kPack] = {};
    const auto look_up = [&](int i, u32 block) {
      scale[i] = *scales.at(0, tile.row(i), block);
      if (zero_points.data) zero[i] = *zero_points.at(0, tile.row(i), block);
    };
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (!kByElement && tile.count(i) > 0) look_up(i, block[0]);
    Patch<Q> packs;
    load_codes<kNibbles>(tile, codes, packs);
    compute(patch, [&](int i, int e) {
      Q code = packs[i].words[e / 4] >> e % 4 * 8;
      if constexpr (kByElement) {
        if (e >= tile.count(i)) return 0.0f;
        if (block[e] >= blocks) return __uint_as_float(0x7fffffffu);  // the index names no block
        look_up(i, block[e]);
        if (positions) code = *codes.at(0, tile.row(i), place[e] >> kNibbles);
        if (positions && kNibbles) code = code >> place[e] % 2 * 4 & 15;
      }
      const float middle = zero_points.data ? to_float(zero[i]) : float(default_zero);
      return (float(code) - middle) * to_float(scale[i]);
    });
  }
};

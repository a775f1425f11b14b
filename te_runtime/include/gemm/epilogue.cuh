// The inputs that ops/gemm/generate.py makes an epilogue of, and the loop that runs one.
//
// A thread evaluates it on packs of eight columns. Null `data` never occurs here.
#pragma once

#include "functions.cuh"
#include "groups.cuh"

constexpr int kEpilogueThreads = 128;

using Lanes = float[2][kPack];  // a pack of each lane; see core/expression.py

// Where a pack lies, and how many of its columns exist.
struct Place {
  int batch, row, column, count;
  bool spare;          // the row belongs to no group
  bool only_measures;  // for the first result's scales, so the others wait
};

enum class Access {
  kAny,
  kPacked,    // every pack is whole and aligned
  kRepeated,  // a row has one value
  kEven,      // the lanes of a packed matrix that interleaves them
  kOdd,
};

struct Repeated {
  float value;

  __device__ __forceinline__ float get(int) const { return value; }
};

// The first of the two packs that hold a pack of each interleaved lane.
template <class T>
__device__ __forceinline__ Pack<T>* both_lanes(const Matrix<T>& matrix, const Place& at) {
  return reinterpret_cast<Pack<T>*>(matrix.at(at.batch, at.row, 0) + 2 * i64(at.column));
}

template <class T, Access kAccess>
struct Input {
  struct Lane {
    Pack<T> packs[2];

    __device__ __forceinline__ float get(int e) const {
      const int index = 2 * e + (kAccess == Access::kOdd);
      return packs[index / kPack].get(index % kPack);
    }
  };
  using Loaded = Choose<kAccess == Access::kRepeated, Repeated,
                        Choose<kAccess >= Access::kEven, Lane, Pack<T>>>;
  Matrix<T> matrix;

  // Brings kColumns of a row into the L2 cache.
  template <int kColumns>
  __device__ __forceinline__ void prefetch(const Place& at) const {
    if constexpr (kAccess == Access::kPacked || kAccess == Access::kEven) {
      constexpr int kPerLine = 128 / sizeof(T) / (kAccess == Access::kEven ? 2 : 1);
#pragma unroll
      for (int i = 0; i < kColumns; i += kPerLine) {
        if (matrix.row_stride && i < at.count)
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(matrix.at(at.batch, at.row, at.column + i)));
      }
    }
  }

  __device__ __forceinline__ Loaded load(const Place& at) const {
    if (at.count <= 0) return {};
    if constexpr (kAccess == Access::kRepeated) {
      return {to_float(*matrix.at(at.batch, at.row, 0))};
    } else if constexpr (kAccess >= Access::kEven) {
      return {{both_lanes(matrix, at)[0], both_lanes(matrix, at)[1]}};
    } else {
      return matrix.template read<kAccess == Access::kPacked>(at.batch, at.row, at.column,
                                                              at.count);
    }
  }
};

struct Number {
  using Loaded = Repeated;
  double value;

  __device__ __forceinline__ Loaded load(const Place&) const { return {float(value)}; }
};

// For a spare row, whether any group reads c.
struct ReadsC {
  using Loaded = Repeated;
  Factor beta;

  __device__ __forceinline__ Loaded load(const Place& at) const {
    return {at.spare && !beta.is_all_zeros() ? 1.0f : 0.0f};
  }
};

// Runs an epilogue on the first `rows` of kRows rows of kPacks packs, by 128 threads. `corner` is
// this thread's pack in the first row. read(row, place, product) gives a pack's accumulators.
template <int kPacks, int kRows, class Epilogue, class At, class Read>
__device__ __forceinline__ void apply_to_rows(const Epilogue& epilogue,
                                              typename Epilogue::State& state, const At& corner,
                                              int rows, Read read) {
  constexpr int kRowsAtOnce = kEpilogueThreads / kPacks;
  constexpr int kInFlight =
      Epilogue::kRowsInFlight * kRowsAtOnce < kRows ? Epilogue::kRowsInFlight : kRows / kRowsAtOnce;
  const int own_row = threadIdx.x % kEpilogueThreads / kPacks;
#pragma unroll 1
  for (int first = 0; first < min(rows, kRows); first += kInFlight * kRowsAtOnce) {
    const auto row_of = [&](int i) { return first + i * kRowsAtOnce + own_row; };
    const auto place_of = [&](int i) {
      At at = corner;
      at.row += row_of(i);
      if (row_of(i) >= rows) at.count = 0;
      return at;
    };
    // An input may be an output too, so the compiler would not move these loads up by itself.
    typename Epilogue::Loaded loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = epilogue.load(place_of(i));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      At at = place_of(i);
      Lanes product;
      read(row_of(i), at, product);
      epilogue.apply(at, product, loaded[i], state);
    }
  }
}

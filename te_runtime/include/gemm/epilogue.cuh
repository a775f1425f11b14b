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

  // In a matrix with dense rows. An unsigned index takes two instructions, and a signed one five.
  template <class T>
  __device__ __forceinline__ T* in_row(const Matrix<T>& matrix, u32 element) const {
    return matrix.at(u32(batch), 0, 0) + element + u32(row) * matrix.row_stride;
  }

  // In a packed matrix. With kLanes of 2, the first of the two that hold its interleaved lanes.
  template <int kLanes = 1, class T>
  __device__ __forceinline__ Pack<T>* pack_in(const Matrix<T>& matrix) const {
    return reinterpret_cast<Pack<T>*>(in_row(matrix, kLanes * u32(column)));
  }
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

  // The place lies in the matrix, whatever its count.
  __device__ __forceinline__ Loaded load(const Place& at) const {
    if constexpr (kAccess == Access::kRepeated) {
      return {to_float(*at.in_row(matrix, 0))};
    } else if constexpr (kAccess >= Access::kEven) {
      return {{at.pack_in<2>(matrix)[0], at.pack_in<2>(matrix)[1]}};
    } else if constexpr (kAccess == Access::kPacked) {
      return *at.pack_in(matrix);
    } else {
      return matrix.load(at.batch, at.row, at.column, at.count);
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

// Runs an epilogue on subtiles of kRows rows of kPacks packs, by 128 threads. In each call,
// `corner` is this thread's pack in the subtile's first row, and `rows` is how many exist from
// there.
//
// With kLoadsAhead, each round's inputs travel during the round before it.
template <int kPacks, int kRows, class Epilogue, bool kLoadsAhead,
          int kMostInFlight = Epilogue::kRowsInFlight>
class RowLoop {
  static constexpr int kRowsAtOnce = kEpilogueThreads / kPacks;
  static constexpr int kInFlight =
      kMostInFlight * kRowsAtOnce < kRows ? kMostInFlight : kRows / kRowsAtOnce;
  static constexpr int kRound = kInFlight * kRowsAtOnce;

 public:
  __device__ __forceinline__ RowLoop(const Epilogue& epilogue, const Place& corner, int rows)
      : epilogue_(epilogue) {
    if (kLoadsAhead && rows > 0) ahead_ = load(corner, 0, rows);
  }

  // The next subtile starts `next` rows below. read(row, place, product) gives a pack's
  // accumulators. Spare rows have a loop of their own, so that no result needs a choice.
  template <class At, class Read>
  __device__ __forceinline__ void run(typename Epilogue::State& state, At corner, int rows,
                                      int next, Read read) {
    if (Epilogue::kHasSpareRows && corner.spare) {
      corner.spare = true;  // which makes it a constant
      run_rounds(state, corner, rows, next, read);
    } else {
      if constexpr (Epilogue::kHasSpareRows) corner.spare = false;
      run_rounds(state, corner, rows, next, read);
    }
  }

 private:
  struct Inputs {
    typename Epilogue::Loaded of_row[kInFlight];
  };

  __device__ __forceinline__ static int row_of(int first, int i) {
    return first + i * kRowsAtOnce + threadIdx.x % kEpilogueThreads / kPacks;
  }

  // Beyond the edges it reads a pack that exists, which needs no branch.
  __device__ __forceinline__ Inputs load(const Place& corner, int first, int rows) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Place at = corner;
      at.row += min(row_of(first, i), rows - 1);
      if (at.count <= 0) at.column = 0;
      inputs.of_row[i] = epilogue_.load(at);
    }
    return inputs;
  }

  template <class At, class Read>
  __device__ __forceinline__ void run_rounds(typename Epilogue::State& state, const At& corner,
                                             int rows, int next, Read read) {
#pragma unroll 1
    for (int first = 0; first < min(rows, kRows); first += kRound) {
      // An input may be an output too, so the compiler would not move these loads up by itself.
      const Inputs inputs = kLoadsAhead ? ahead_ : load(corner, first, rows);
      const int following = first + kRound < kRows ? first + kRound : next;
      if (kLoadsAhead && following < rows) ahead_ = load(corner, following, rows);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = row_of(first, i);
        At at = corner;
        at.row += row;
        if (row >= rows) at.count = 0;
        Lanes product;
        read(row, at, product);
        epilogue_.apply(at, product, inputs.of_row[i], state);
      }
    }
  }

  const Epilogue& epilogue_;
  Inputs ahead_ = {};
};

// Element types and memory access for every kernel. It includes no CUDA header, which keeps
// compilation short and needs nothing installed but NVRTC.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

struct e2m1 {  // one code, in the low half of a byte
  u8 bits;
};
struct e8m0 {
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::type;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

constexpr u32 kAllLanes = 0xffffffffu;

template <class T>
__device__ __forceinline__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// ---- Conversions -------------------------------------------------------------------------------

__device__ __forceinline__ float to_float(float x) { return x; }
__device__ __forceinline__ float to_float(i32 x) { return x; }
__device__ __forceinline__ float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ __forceinline__ float to_float(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
__device__ __forceinline__ float to_float(e5m2 x) { return to_float(f16{u16(x.bits << 8)}); }
__device__ __forceinline__ u32 e4m3_to_f16_pair(u16 pair) {
  u32 halves = 0;
#if __CUDA_ARCH__ >= 890  // planners refuse FP8 on older GPUs
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#endif
  return halves;
}
__device__ __forceinline__ float to_float(e4m3 x) {
  return to_float(f16{u16(e4m3_to_f16_pair(x.bits))});
}

__device__ __forceinline__ float to_float(e2m1 x) {
  // As the top bits of a float its subnormals stay subnormal, and one product fixes the bias.
  return __uint_as_float((x.bits & 8u) << 28 | (x.bits & 7u) << 22) * 0x1p126f;
}
__device__ __forceinline__ float to_float(e8m0 x) {
  return __uint_as_float(x.bits == 255 ? 0x7fffffffu : max(u32(x.bits) << 23, 0x00400000u));
}

// Two values rounded to nearest even, `low` in the low bits. FP8 saturates and keeps NaN.
template <class T>
__device__ __forceinline__ u32 round_pair(float low, float high) {
  u32 wide = 0;
  u16 narrow = 0;
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(high), "f"(low));
  } else if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(high), "f"(low));
  } else if constexpr (is_same<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(high), "f"(low));
  } else {
    static_assert(is_same<T, e5m2>);
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(narrow) : "f"(high), "f"(low));
  }
  return sizeof(T) == 2 ? wide : narrow;
}

template <class T>
__device__ __forceinline__ T from_float(float x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return T{static_cast<decltype(T::bits)>(round_pair<T>(x, 0.0f))};
  }
}

// A value on its way to T. FP8 would saturate an infinity and so hide it, so that becomes NaN.
template <class T>
__device__ __forceinline__ float keep_nonfinite(float x) {
  return sizeof(T) == 1 ? fmaf(x, 0.0f, x) : x;
}

// For a kernel that may start before the one ahead of it ends.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel set itself up meanwhile.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Both, at the start of a short kernel in a chain of them.
__device__ __forceinline__ void join_chain() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// ---- Packs of eight elements, the unit of vector access ----------------------------------------

constexpr int kPack = 8;

// Held as whole words, so that the compiler keeps it in registers without unpacking it.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Pack {
  static constexpr int kPerWord = 4 / sizeof(T);
  u32 words[kPack / kPerWord];

  __device__ __forceinline__ float get(int i) const {
    const u32 bits = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T));
    if constexpr (is_same<T, float>) {
      return __uint_as_float(bits);
    } else if constexpr (is_same<T, e4m3>) {  // by pairs, which neighbours then share
      return to_float(f16{u16(e4m3_to_f16_pair(words[i / 4] >> (i / 2 % 2 * 16)) >> (i % 2 * 16))});
    } else {
      return to_float(T{static_cast<decltype(T::bits)>(bits)});
    }
  }

  __device__ __forceinline__ static Pack round(const float (&values)[kPack]) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kPack / kPerWord; ++w) {
      const float* v = values + w * kPerWord;
      if constexpr (sizeof(T) == 4) {
        pack.words[w] = __float_as_uint(v[0]);
      } else if constexpr (sizeof(T) == 2) {
        pack.words[w] = round_pair<T>(v[0], v[1]);
      } else {
        pack.words[w] = round_pair<T>(v[0], v[1]) | round_pair<T>(v[2], v[3]) << 16;
      }
    }
    return pack;
  }
};

template <int kBytes>
struct UnsignedOfSize;
template <>
struct UnsignedOfSize<1> {
  using type = u8;
};
template <>
struct UnsignedOfSize<2> {
  using type = u16;
};
template <>
struct UnsignedOfSize<4> {
  using type = u32;
};
template <>
struct UnsignedOfSize<8> {
  using type = u64;
};
template <>
struct UnsignedOfSize<16> {
  using type = uint4;
};
template <int kBytes>
using Bits = typename UnsignedOfSize<kBytes>::type;

// To global memory, with a predicate. The compiler would branch, and could then not overlap the
// work before the store with the work after it.
template <class T>
__device__ __forceinline__ void store_if(bool wanted, T* to, const T& value) {
#define TE_STORE_IF(what, ...)                                                          \
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global" what \
               "; }" ::"r"(u32(wanted)),                                                \
               __VA_ARGS__                                                              \
               : "memory")
  if constexpr (sizeof(T) == 2) {
    TE_STORE_IF(".b16 [%1], %2", "l"(to), "h"(value.bits));
  } else if constexpr (sizeof(T) == 4) {
    TE_STORE_IF(".f32 [%1], %2", "l"(to), "f"(value));
  } else if constexpr (sizeof(T) == 8) {
    TE_STORE_IF(".v2.b32 [%1], {%2, %3}", "l"(to), "r"(value.words[0]), "r"(value.words[1]));
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i += 4) {
      const u32* four = value.words + i;
      TE_STORE_IF(".v4.b32 [%1], {%2, %3, %4, %5}", "l"(to->words + i), "r"(four[0]), "r"(four[1]),
                  "r"(four[2]), "r"(four[3]));
    }
  }
}

// ---- Arguments. Every field is eight bytes wide, as the tape lays them out ---------------------

// A batch of matrices with any strides. Null `data` means that the argument was not given.
template <class T>
struct Matrix {
  T* data;
  i64 batch_stride, row_stride, column_stride;
  i64 packed;  // whether each run of eight columns is one aligned Pack

  __device__ __forceinline__ T* at(i64 batch, i64 row, i64 column) const {
    return data + batch * batch_stride + row * row_stride + column * column_stride;
  }

  // The first `count` of eight columns, and zeros for the rest. `column` is a multiple of eight.
  __device__ __forceinline__ Pack<T> load(i64 batch, i64 row, i64 column, i64 count) const {
    const T* first = at(batch, row, column);
    if (packed && count >= kPack) return *reinterpret_cast<const Pack<T>*>(first);
    Pack<T> pack = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i >= count) break;
      const u32 bits = reinterpret_cast<const Bits<sizeof(T)>*>(first)[i * column_stride];
      pack.words[i / pack.kPerWord] |= bits << (i % pack.kPerWord * 8 * sizeof(T));
    }
    return pack;
  }

  // `load`, without a branch where the caller knows the matrix packed and the count full.
  template <bool kWhole>
  __device__ __forceinline__ Pack<T> read(i64 batch, i64 row, i64 column, i64 count) const {
    if constexpr (!kWhole) return load(batch, row, column, count);
    return *reinterpret_cast<const Pack<T>*>(data + batch * batch_stride + row * row_stride +
                                             column);
  }

  template <bool kWhole>
  __device__ __forceinline__ void write(i64 batch, i64 row, i64 column, i64 count,
                                        const Pack<T>& pack) const {
    if constexpr (!kWhole) return store(batch, row, column, count, pack);
    *reinterpret_cast<Pack<T>*>(data + batch * batch_stride + row * row_stride + column) = pack;
  }

  __device__ __forceinline__ void store(i64 batch, i64 row, i64 column, i64 count,
                                        const Pack<T>& pack) const {
    T* first = at(batch, row, column);
    if (packed && count >= kPack) {
      *reinterpret_cast<Pack<T>*>(first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i >= count) break;
      reinterpret_cast<Bits<sizeof(T)>*>(first)[i * column_stride] =
          pack.words[i / pack.kPerWord] >> (i % pack.kPerWord * 8 * sizeof(T));
    }
  }
};

// A float on the device, or a constant if `pointer` is null.
struct Scalar {
  const float* pointer;
  double constant;

  __device__ __forceinline__ float get() const { return pointer ? *pointer : float(constant); }
};

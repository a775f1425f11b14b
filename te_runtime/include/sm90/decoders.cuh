// Turning narrow weights into wgmma's 16-bit register operand, from rows as checkpoints have them.
//
// Of each eight neighbouring codes, the four lanes of a quad need two each. So all four read the
// same words, and one byte permutation picks a lane's own: the weights need no order of their own.
#pragma once
#include "common.cuh"

struct u4;  // two to a byte, as e2m1 is here

// Byte i of the result is the one that nibble i of `picks` names, or with bit 3 that byte's sign.
__device__ __forceinline__ u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// A value that stays in its register. The assembler would compute it again in each k-block.
__device__ __forceinline__ u32 held(u32 value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

// Arithmetic on words that hold two values of T.
template <class T>
struct Pairs {
  static constexpr bool kIsBf16 = is_same<T, bf16>;
  static constexpr int kMantissa = kIsBf16 ? 7 : 10, kBias = kIsBf16 ? 127 : 15;

  __device__ __forceinline__ static constexpr u32 powers_of_two(int low, int high) {
    return u32(low + kBias) << kMantissa | u32(high + kBias) << (16 + kMantissa);
  }

  // One half in both. The instruction that reads the result does that for nothing.
  template <int kHalf>
  __device__ __forceinline__ static u32 twice(u32 pair) {
    asm("{ .reg .b16 half<2>; mov.b32 {half0, half1}, %0; mov.b32 %0, {half%1, half%1}; }"
        : "+r"(pair)
        : "n"(kHalf));
    return pair;
  }

  __device__ __forceinline__ static u32 mul(u32 a, u32 b) {
    if constexpr (kIsBf16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (!kIsBf16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  __device__ __forceinline__ static u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (kIsBf16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if constexpr (!kIsBf16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

// What Decoder::pair() makes of each byte of two 4-bit codes. A look-up takes fewer instructions,
// but more of shared memory's bandwidth. Each lane has a copy, in a bank of its own.
template <class Decode>
class alignas(16) PairTable {
 public:
  // By the whole block.
  __device__ __forceinline__ void fill() {
    for (u32 i = threadIdx.x; i < sizeof(pairs_) / sizeof(uint4); i += blockDim.x) {
      const u32 codes = i / 8 * 0x01010101u, pair = Decode::pair(&codes, Decode::default_zeros());
      reinterpret_cast<uint4*>(pairs_)[i] = {pair, pair, pair, pair};
    }
  }

  // What picks a lane's byte, and finds its copy.
  struct Lane {
    u32 strides = held(sizeof(pairs_[0]) << threadIdx.x % 4 * 8),
        offset = held(threadIdx.x % 32 * 4);
  };

  __device__ __forceinline__ u32 pair(u32 word, Lane lane) const {
    const u32 offset = __dp4a(word, lane.strides, lane.offset);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(pairs_) + offset);
  }

 private:
  u32 pairs_[256][32];
};

// pair() gives this lane's two values, exactly, from the words of eight codes. The values times
// their scale times kScaleFactor are the weights divided by kResultFactor.
template <class T, class Code, class Scale>
struct Decoder {
  using P = Pairs<T>;
  static constexpr bool kIsFp4 = is_same<Code, e2m1>;
  static constexpr bool kIsInteger = is_same<Code, u4> || is_same<Code, u8> || is_same<Code, i8>;
  static constexpr int kWords = kIsFp4 || is_same<Code, u4> ? 1 : 2;

  // An integer's bits, as they stand, are a subnormal T. The largest power of two leaves 1 / kStep.
  static constexpr float kStep = 1 << (P::kMantissa - 1);
  static constexpr float kOffset = is_same<Code, i8> ? 128 : 0;  // it makes the codes unsigned

  // FP4's exponent needs T's bias. An e4m3 scale is small enough to bring most of that along.
  static constexpr bool kScaleHasBias = is_same<Scale, e4m3>;
  static constexpr float kScaleFactor = !kScaleHasBias ? 1 : P::kIsBf16 ? 0x1p118f : 0x1p7f;
  static constexpr float kResultFactor = kIsInteger      ? kStep
                                         : kScaleHasBias ? (P::kIsBf16 ? 0x1p8f : 0x1p7f)
                                                         : 1;

  // What pair() takes as `zeros`, for two rows.
  __device__ __forceinline__ static u32 zeros_of(float first, float second) {
    return round_pair<T>(-(first + kOffset) / kStep, -(second + kOffset) / kStep);
  }

  __device__ __forceinline__ static u32 default_zeros() {
    constexpr float kZero = is_same<Code, u4> ? 8 : is_same<Code, u8> ? 128 : 0;
    return zeros_of(kZero, kZero);
  }

  __device__ __forceinline__ static u32 pair(const u32* words, u32 zeros) {
    const u32 lane = threadIdx.x % 4;
    if constexpr (kIsFp4) {
      // Each half gets a byte with its code on top, under a byte of that code's sign.
      constexpr int kShift = P::kMantissa - 5;
      const u32 signs_and_codes = pick_bytes(words[0] << 4, words[0], 0xc480 + lane * 0x1111);
      const u32 bits = signs_and_codes << kShift & (0x80008000u | 0x00700070u << kShift);
      return kScaleHasBias ? bits : P::mul(bits, P::powers_of_two(P::kBias - 1, P::kBias - 1));
    } else if constexpr (is_same<Code, u4>) {
      const u32 bits = pick_bytes(words[0], 0, lane * 0x1111) & 0x00f0000fu;
      return P::fma(bits, P::powers_of_two(P::kBias, P::kBias - 4), zeros);
    } else if constexpr (kIsInteger) {
      const u32 bytes = pick_bytes(words[0], words[1], 0x1100 + lane * 0x2222);
      const u32 bits = bytes & 0x00ff00ffu ^ u32(kOffset) * 0x00010001u;
      return P::fma(bits, P::powers_of_two(P::kBias, P::kBias), zeros);
    } else if constexpr (is_same<Code, e4m3>) {
      return from_f16(e4m3_to_f16_pair(pick_bytes(words[0], words[1], 0x10 + lane * 0x22)));
    } else {
      return from_f16(pick_bytes(words[0], words[1], 0x1100 + lane * 0x2222) & 0xff00ff00u);
    }
  }

 private:
  // Through float32, which keeps NaN. FP8's values need no rounding.
  __device__ __forceinline__ static u32 from_f16(u32 pair) {
    if constexpr (!P::kIsBf16) return pair;
    const float low = to_float(f16{u16(pair)}), high = to_float(f16{u16(pair >> 16)});
    return pick_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }
};

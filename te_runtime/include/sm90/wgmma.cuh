// Warpgroup matrix products from 128-byte-swizzled shared memory.
#pragma once
#include "sm90/pipeline.cuh"

constexpr int kLineBytes = 128;                    // the swizzle's width
constexpr int kSliceBytes = 32;                    // the K of one instruction
constexpr int kSlices = kLineBytes / kSliceBytes;  // instructions in one k-block
constexpr int kMmaWidth = 64;                      // the instruction's fixed side, M
constexpr int kConsumers = 2;                      // warpgroups that multiply
constexpr int kBlockColumns = kConsumers * kMmaWidth;

// An operand lies in lines of 128 bytes. K-major, a line holds one k-block of one row. Otherwise it
// holds 64 rows at one k; then 64 lines make a panel, and panels follow one another.
constexpr int kPanelSide = 64;
constexpr int kPanelBytes = kPanelSide * kLineBytes;

// A place in shared memory as a descriptor's low word: its address and the distance between panels,
// in units of 16 bytes.
struct SharedLines {
  u32 word;

  __device__ __forceinline__ explicit SharedLines(const void* start)
      : word(uniform(shared_address(start) % (1 << 18) >> 4) | (kPanelBytes >> 4) << 16) {}
};

template <bool kKMajor>
class SharedOperand {
 public:
  __device__ __forceinline__ SharedOperand(SharedLines lines, u32 first_line)
      : low_(lines.word + first_line * (kLineBytes >> 4)) {}

  __device__ __forceinline__ u64 descriptor(int slice) const {
    constexpr u64 kEightLines = u64(8 * kLineBytes >> 4) << 32, kSwizzle128 = 1ull << 62;
    constexpr int kSliceStride = kKMajor ? kSliceBytes : kPanelBytes / kSlices;
    return kSwizzle128 | kEightLines | (low_ + slice * (kSliceStride >> 4));
  }

 private:
  u32 low_;
};

// An instruction names each of its accumulators, and needs half as many as its N.
// clang-format off
#define TE_REGISTERS_8 "d%5_0, d%5_1, d%5_2, d%5_3"
#define TE_REGISTERS_16 TE_REGISTERS_8 ", d%5_4, d%5_5, d%5_6, d%5_7"
#define TE_REGISTERS_32 TE_REGISTERS_16 ", d%5_8, d%5_9, d%5_10, d%5_11, d%5_12, d%5_13, d%5_14, d%5_15"
#define TE_REGISTERS_48 TE_REGISTERS_32 ", d%5_16, d%5_17, d%5_18, d%5_19, d%5_20, d%5_21, d%5_22, d%5_23"
#define TE_REGISTERS_64 TE_REGISTERS_48 ", d%5_24, d%5_25, d%5_26, d%5_27, d%5_28, d%5_29, d%5_30, d%5_31"
#define TE_REGISTERS_80 TE_REGISTERS_64 ", d%5_32, d%5_33, d%5_34, d%5_35, d%5_36, d%5_37, d%5_38, d%5_39"
#define TE_REGISTERS_96 TE_REGISTERS_80 ", d%5_40, d%5_41, d%5_42, d%5_43, d%5_44, d%5_45, d%5_46, d%5_47"
#define TE_REGISTERS_112 TE_REGISTERS_96 ", d%5_48, d%5_49, d%5_50, d%5_51, d%5_52, d%5_53, d%5_54, d%5_55"
#define TE_REGISTERS_128 TE_REGISTERS_112 ", d%5_56, d%5_57, d%5_58, d%5_59, d%5_60, d%5_61, d%5_62, d%5_63"
#define TE_REGISTERS_144 TE_REGISTERS_128 ", d%5_64, d%5_65, d%5_66, d%5_67, d%5_68, d%5_69, d%5_70, d%5_71"
#define TE_REGISTERS_160 TE_REGISTERS_144 ", d%5_72, d%5_73, d%5_74, d%5_75, d%5_76, d%5_77, d%5_78, d%5_79"
#define TE_REGISTERS_176 TE_REGISTERS_160 ", d%5_80, d%5_81, d%5_82, d%5_83, d%5_84, d%5_85, d%5_86, d%5_87"
#define TE_REGISTERS_192 TE_REGISTERS_176 ", d%5_88, d%5_89, d%5_90, d%5_91, d%5_92, d%5_93, d%5_94, d%5_95"
#define TE_REGISTERS_208 TE_REGISTERS_192 ", d%5_96, d%5_97, d%5_98, d%5_99, d%5_100, d%5_101, d%5_102, d%5_103"
#define TE_REGISTERS_224 TE_REGISTERS_208 ", d%5_104, d%5_105, d%5_106, d%5_107, d%5_108, d%5_109, d%5_110, d%5_111"
#define TE_REGISTERS_240 TE_REGISTERS_224 ", d%5_112, d%5_113, d%5_114, d%5_115, d%5_116, d%5_117, d%5_118, d%5_119"
#define TE_REGISTERS_256 TE_REGISTERS_240 ", d%5_120, d%5_121, d%5_122, d%5_123, d%5_124, d%5_125, d%5_126, d%5_127"
#define TE_WGMMA(n, kind, operands, ...)                                                     \
  if constexpr (kN == n)                                                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #n kind                                 \
                 " {" TE_REGISTERS_##n "}, " operands "; }" :: __VA_ARGS__);
#define TE_WGMMA_ANY_N(...)                                                                  \
  TE_WGMMA(8, __VA_ARGS__)                                                                   \
  TE_WGMMA(16, __VA_ARGS__) TE_WGMMA(32, __VA_ARGS__) TE_WGMMA(48, __VA_ARGS__)              \
  TE_WGMMA(64, __VA_ARGS__) TE_WGMMA(80, __VA_ARGS__) TE_WGMMA(96, __VA_ARGS__)              \
  TE_WGMMA(112, __VA_ARGS__) TE_WGMMA(128, __VA_ARGS__) TE_WGMMA(144, __VA_ARGS__)           \
  TE_WGMMA(160, __VA_ARGS__) TE_WGMMA(176, __VA_ARGS__) TE_WGMMA(192, __VA_ARGS__)           \
  TE_WGMMA(208, __VA_ARGS__) TE_WGMMA(224, __VA_ARGS__) TE_WGMMA(240, __VA_ARGS__)           \
  TE_WGMMA(256, __VA_ARGS__)
#define TE_A_IN_SHARED(kind, tail)                                                           \
  TE_WGMMA_ANY_N(kind, "%0, %1, add, 1, 1" tail, "l"(a.descriptor(slice)),                   \
                 "l"(b.descriptor(slice)), "r"(int(add)), "n"(int(!kAKMajor)),               \
                 "n"(int(!kBKMajor)), "n"(kAtom))
#define TE_A_IN_REGISTERS(kind)                                                              \
  TE_WGMMA_ANY_N(kind, "{%0, %3, %4, %6}, %1, add, 1, 1, 0", "r"(a[0]),                      \
                 "l"(b), "r"(int(add)), "r"(a[1]), "r"(a[2]), "n"(kAtom), "r"(a[3]))
// clang-format on

// Calls visit(Constant<i>) for kCount values of i, from kFirst on.
template <int kCount, int kFirst = 0, class Visit>
__device__ __forceinline__ void unrolled(Visit visit) {
  if constexpr (kCount == 1) {
    visit(Constant<kFirst>{});
  } else if constexpr (kCount > 1) {
    unrolled<kCount / 2, kFirst>(visit);
    unrolled<kCount - kCount / 2, kFirst + kCount / 2>(visit);
  }
}

// A warpgroup's 64 x N accumulator; it has one or two. A thread's value 4 * j + 2 * h + e is at
// m(h), n(j, e). They are named PTX registers: C++ variables would be copied where the loops of
// different N meet, and a copy of a register in flight makes ptxas serialise the instructions.
template <int kAtom>
struct AccumulatorAtom {
  // Must come first in the kernel.
  __device__ __forceinline__ static void declare() {
    asm volatile(".reg .f32 d%0_<128>;" ::"n"(kAtom));
  }

  __device__ __forceinline__ static int m(int h) {
    return warp_in_group() * 16 + h * 8 + threadIdx.x % 32 / 4;
  }
  __device__ __forceinline__ static int n(int j, int e) { return j * 8 + threadIdx.x % 4 * 2 + e; }

  // Starts values = a * b for one slice of K, or += if `add`.
  template <class A, class B, int kN, bool kAKMajor, bool kBKMajor>
  __device__ __forceinline__ static void multiply(SharedOperand<kAKMajor> a,
                                                  SharedOperand<kBKMajor> b, int slice, bool add) {
    static_assert(sizeof(A) == 2 || (kAKMajor && kBKMajor), "FP8 cannot be transposed");
    if constexpr (is_same<A, bf16>) {
      TE_A_IN_SHARED("k16.f32.bf16.bf16", ", %3, %4")
    } else if constexpr (is_same<A, f16>) {
      TE_A_IN_SHARED("k16.f32.f16.f16", ", %3, %4")
    } else if constexpr (is_same<A, e4m3> && is_same<B, e4m3>) {
      TE_A_IN_SHARED("k32.f32.e4m3.e4m3", "")
    } else if constexpr (is_same<A, e4m3>) {
      TE_A_IN_SHARED("k32.f32.e4m3.e5m2", "")
    } else if constexpr (is_same<B, e4m3>) {
      TE_A_IN_SHARED("k32.f32.e5m2.e4m3", "")
    } else {
      TE_A_IN_SHARED("k32.f32.e5m2.e5m2", "")
    }
  }

  // The same, with a slice of A in registers, and the descriptor of a K-major one of B.
  template <class T, int kN>
  __device__ __forceinline__ static void multiply(const u32 (&a)[4], u64 b, bool add) {
    if constexpr (is_same<T, bf16>) {
      TE_A_IN_REGISTERS("k16.f32.bf16.bf16")
    } else {
      TE_A_IN_REGISTERS("k16.f32.f16.f16")
    }
  }

  __device__ __forceinline__ static void begin_batch() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  __device__ __forceinline__ static void end_batch() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }
  __device__ __forceinline__ static void wait_for_all_but_last_batch() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ __forceinline__ static void wait_for_all_batches() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }

  template <int kIndex>
  __device__ __forceinline__ static float value() {
    float result;
    asm volatile("mov.f32 %0, d%2_%1;" : "=f"(result) : "n"(kIndex), "n"(kAtom));
    return result;
  }

  // Lets the compiler use the registers for other things until here.
  template <int kN>
  __device__ __forceinline__ static void discard() {
    unrolled<kN / 2>([](auto i) {
      asm volatile("mov.f32 d%1_%0, 0f00000000;" ::"n"(decltype(i)::value), "n"(kAtom));
    });
  }

  // In assembly, or the compiler would copy the value and put the addition off.
  template <int kIndex>
  __device__ __forceinline__ static void add_to(float& total, float scale) {
    asm volatile("fma.rn.f32 %0, d%3_%2, %1, %0;"
                 : "+f"(total)
                 : "f"(scale), "n"(kIndex), "n"(kAtom));
  }
};

using Accumulator = AccumulatorAtom<0>;

// The share of a block's tile that one Accumulator holds: its corner, and its extent along N.
struct Part {
  int row, column, extent;
};

// Calls visit(Constant<n>) for the least multiple n of kGranularity, up to kMost, that holds
// `rows`.
template <int kGranularity, int kMost, int kAbove = 0, class Visit>
__device__ __forceinline__ void with_multiple(int rows, Visit visit) {
  if constexpr (kMost - kAbove == kGranularity) {
    visit(Constant<kMost>{});
  } else {
    constexpr int kMiddle = (kAbove + kMost) / 2 / kGranularity * kGranularity;
    if (rows > kMiddle) {
      with_multiple<kGranularity, kMost, kMiddle>(rows, visit);
    } else {
      with_multiple<kGranularity, kMiddle, kAbove>(rows, visit);
    }
  }
}

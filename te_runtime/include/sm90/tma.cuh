// Copies by the tensor memory accelerator. Elements outside the tensor load as zeros, and are not
// stored.
#pragma once
#include "sm90/pipeline.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ __forceinline__ void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  __device__ __forceinline__ void prefetch(int3 at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this),
                 "r"(at.x), "r"(at.y), "r"(at.z));
  }

  // Copies the box at `at` (innermost axis first) to `to` in each of the cluster's first
  // kClusterSize blocks, and counts its bytes on their `arrived`.
  template <int kClusterSize = 1>
  __device__ __forceinline__ void load(void* to, Barrier& arrived, int3 at) const {
    if constexpr (kClusterSize == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
          "l"(this), "r"(shared_address(&arrived)), "r"(at.x), "r"(at.y), "r"(at.z)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
          "l"(this), "r"(shared_address(&arrived)), "r"(at.x), "r"(at.y), "r"(at.z),
          "h"(u16((1 << kClusterSize) - 1))
          : "memory");
    }
  }

  // Starts to copy the box at `from`, whose writers must have called publish_shared.
  __device__ __forceinline__ void store(const void* from, int3 at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
        "cp.async.bulk.commit_group;" ::"l"(this),
        "r"(shared_address(from)), "r"(at.x), "r"(at.y), "r"(at.z)
        : "memory");
  }

  // Makes this thread's writes to shared memory visible to TMA.
  __device__ __forceinline__ static void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Until this thread's stores have read their shared memory.
  __device__ __forceinline__ static void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};

// Maps of one tensor whose boxes differ in height.
template <int kCount>
struct TensorMaps {
  TensorMap maps[kCount];
};

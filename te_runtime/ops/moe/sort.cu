// A stable counting sort of the tokens' choices by expert. Each warp takes a run of the choices.
#include "groups.cuh"

// Choice n is column n % top_k of row n / top_k. Its bucket is its expert's number among `groups`
// local ones, or else `groups`.
template <class Id>
struct Choices {
  Matrix<Id> experts;
  i64 count, top_k, groups;
  Integers device_offset;
  i64 host_offset;
  i64 per_warp;

  __device__ __forceinline__ int bucket(u32 n) const {
    const i64 id = *experts.at(0, n / u32(top_k), n % u32(top_k));
    const i64 offset = device_offset.data ? device_offset[0] : host_offset;
    return id >= 0 && id >= offset && u64(id) - u64(offset) < u64(groups) ? id - offset : groups;
  }

  // Calls visit(n, bucket) in every lane. Past the end, the bucket is -1.
  template <class Visit>
  __device__ __forceinline__ void for_own(Visit visit) const {
    const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32 * per_warp;
    const i64 end = min(first + per_warp, count);
    for (i64 n = first + threadIdx.x % 32; n - threadIdx.x % 32 < end; n += 32)
      visit(u32(n), n < end ? bucket(n) : -1);
  }
};

extern __shared__ i32 by_warp[];  // a row of buckets for each warp

// Counts each warp's choices into its row, and then makes the rows running sums down the warps.
// Calls take(bucket, the block's count) in thread bucket % blockDim.x.
template <class Id, class Take>
__device__ __forceinline__ void count_by_warp(const Choices<Id>& choices, Take take) {
  const int buckets = choices.groups + 1, warps = blockDim.x / 32;
  for (int i = threadIdx.x; i < warps * buckets; i += blockDim.x) by_warp[i] = 0;
  __syncthreads();
  choices.for_own([&](u32, int bucket) {
    if (bucket >= 0) atomicAdd(&by_warp[threadIdx.x / 32 * buckets + bucket], 1);
  });
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
    int sum = 0;
    for (int warp = 0; warp < warps; ++warp) {
      const int own = by_warp[warp * buckets + bucket];
      by_warp[warp * buckets + bucket] = sum;
      sum += own;
    }
    take(bucket, sum);
  }
}

template <class Id>
__global__ void __launch_bounds__(1024) count_choices(Choices<Id> choices, i32* by_block) {
  join_chain();
  count_by_warp(choices, [&](int bucket, int count) {
    by_block[blockIdx.x * (choices.groups + 1) + bucket] = count;
  });
}

struct Sorted {
  i32 *group_sizes, *places, *tokens, *groups;
  float* weights;
};

// `by_block` is null if this block is the only one.
template <class Id, class Weight>
__global__ void __launch_bounds__(1024)
    place_choices(Choices<Id> choices, const i32* by_block, Matrix<Weight> weights, Sorted out) {
  join_chain();
  const int buckets = choices.groups + 1, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  i32 *sizes = by_warp + warps * buckets, *starts = sizes + buckets;
  count_by_warp(choices, [&](int bucket, int count) {
    sizes[bucket] = by_block ? 0 : count;
    starts[bucket] = 0;
  });
  __syncthreads();
  if (by_block) {
#pragma unroll 8
    for (u32 i = threadIdx.x; i < gridDim.x * buckets; i += blockDim.x) {
      const int count = __ldca(by_block + i);
      atomicAdd(&sizes[i % buckets], count);
      if (i < blockIdx.x * buckets) atomicAdd(&starts[i % buckets], count);
    }
    __syncthreads();
  }
  if (threadIdx.x < 32) {  // each lane adds up a run of the buckets
    const int each = ceil_div(buckets, 32), first = lane * each, end = min(first + each, buckets);
    int own = 0;
    for (int bucket = first; bucket < end; ++bucket) own += sizes[bucket];
    int before = running_sum_in_warp(own) - own;
    for (int bucket = first; bucket < end; before += sizes[bucket++]) {
      starts[bucket] += before;
      if (blockIdx.x == 0 && bucket < choices.groups) out.group_sizes[bucket] = sizes[bucket];
    }
  }
  __syncthreads();

  i32* taken = by_warp + threadIdx.x / 32 * buckets;
  choices.for_own([&](u32 n, int bucket) {
    const u32 alike = __match_any_sync(kAllLanes, bucket);
    const int rank = __popc(alike & ((1u << lane) - 1));
    const int row = bucket < 0 ? 0 : starts[bucket] + taken[bucket] + rank;
    __syncwarp();
    if (bucket >= 0) {
      const u32 token = n / u32(choices.top_k);
      const bool is_local = bucket < choices.groups;
      if (rank == 0) taken[bucket] += __popc(alike);
      out.places[n] = is_local ? row : -1;
      out.tokens[row] = token;
      out.groups[row] = is_local ? bucket : kSpare;
      out.weights[row] = is_local ? to_float(*weights.at(0, token, n % u32(choices.top_k))) : 0.0f;
    }
    __syncwarp();
  });
}

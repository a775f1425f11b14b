// Top-k routing and its gradient. A warp takes a token, and a lane every 32nd of its experts.
#include "functions.cuh"
#include "reduce.cuh"

// ---- Keys: integers that order as floats do ----------------------------------------------------

constexpr u32 kSignBit = 0x80000000u, kNanKey = 0xffc00000u;
[[maybe_unused]] constexpr u32 kNoKey = 0;  // below that of minus infinity

// Both zeros have one key, NaN has the highest, and low bits that are zero stay zero.
__device__ __forceinline__ u32 key_of(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? kNanKey : bits & kSignBit ? 0 - bits : bits | kSignBit;
}

__device__ __forceinline__ float warp_max(float x) {
  const u32 key = __reduce_max_sync(kAllLanes, key_of(x));
  return __uint_as_float(key & kSignBit ? key ^ kSignBit : 0 - key);
}

// ---- Scores ------------------------------------------------------------------------------------

// Calls visit(index, is_real) for a lane's share of kCount things. Past the end it repeats the last
// index, so that loads need no branch and successive passes can share them.
template <int kCount, class Visit>
__device__ __forceinline__ void for_share(Visit visit) {
#pragma unroll(kCount <= 1024 ? 32 : 4)
  for (int first = 0; first < kCount; first += 32) {
    const int index = first + threadIdx.x % 32;
    visit(min(index, kCount - 1), index < kCount);
  }
}

// Softmax or sigmoid scores. Both are taken relative to a peak logit, so that their ratios
// survive where they would underflow. The defaults give the plain sigmoid.
template <bool kSigmoid>
struct Scores {
  float peak = 0.0f, sum = 1.0f;

  __device__ __forceinline__ float relative(float logit) const {
    if constexpr (!kSigmoid) return expf(logit - peak);
    return divide(expf(fminf(logit, 0.0f) - fminf(peak, 0.0f)), 1.0f + expf(-fabsf(logit)));
  }

  __device__ __forceinline__ float of(float logit) const { return relative(logit) / sum; }

  // Those that sum to 1 over kCount logits.
  template <int kCount, class Logit>
  __device__ __forceinline__ static Scores normalized(Logit logit) {
    float peak = Max::identity(), sum = 0.0f;
    for_share<kCount>([&](int i, bool) { peak = maximum(peak, logit(i)); });
    const Scores unit{warp_max(peak)};
    for_share<kCount>([&](int i, bool is_real) {
      const float score = unit.relative(logit(i));
      sum += is_real ? score : 0.0f;
    });
    return {unit.peak, lanes_sum<32>(sum)};
  }

  // Those of a whole row, before any choice.
  template <int kExperts, class Logit>
  __device__ __forceinline__ static Scores of_row(Logit logit) {
    if constexpr (kSigmoid) {
      return {};
    } else {
      return normalized<kExperts>(logit);
    }
  }
};

// ---- The choice --------------------------------------------------------------------------------

constexpr int power_of_two_within(int limit) {
  return limit < 2 ? 1 : 2 * power_of_two_within(limit / 2);
}

// Replaces scores[group] by whether the group is among the best. A group's merit is the sum of its
// two highest scores. Both arrays are the warp's shared memory.
template <int kGroups, int kSize, int kTopGroups>
__device__ __forceinline__ void mark_best_groups(float* scores, u32* merits) {
  constexpr int kLanes = power_of_two_within(32 / kGroups);  // of each group
  const int lane = threadIdx.x % 32;
  for (int start = 0; start < kGroups; start += 32 / kLanes) {
    const int group = start + lane / kLanes;
    float first = Max::identity(), second = first;
    const auto add = [&](float score) {
      second = maximum(second, minimum(first, score));
      first = maximum(first, score);
    };
    if (group < kGroups) {  // each starts at another place, and so in other banks
      for (int i = lane % kLanes; i < kSize; i += kLanes)
        add(scores[group * kSize + u32(i + group * kLanes) % kSize]);
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float other_first = __shfl_xor_sync(kAllLanes, first, distance);
      second = maximum(second, __shfl_xor_sync(kAllLanes, second, distance));
      add(other_first);
    }
    if (group < kGroups && lane % kLanes == 0) merits[group] = key_of(first + second);
  }
  __syncwarp();
  for (int group = lane; group < kGroups; group += 32) {
    int ahead = 0;
    for (int other = 0; other < kGroups; ++other)
      ahead += merits[other] + (other < group) > merits[group];
    scores[group] = ahead < kTopGroups;
  }
  __syncwarp();
}

// Finds the kTopK highest of a warp's keys, of which a lane's i-th is that of expert 32 i + lane.
// An entry of `chosen`, which is shared memory, ends in the complement of an id.
template <int kEach, int kTopK>
struct Ranking {
  static constexpr u32 kIdMask = power_of_two_within(64 * kEach - 1) - 1;
  u32 chosen[kTopK + 1];

  __device__ __forceinline__ int id(int place) const { return ~chosen[place] & kIdMask; }

  // kShort promises that no key has a bit within kIdMask.
  template <bool kShort>
  __device__ __forceinline__ void find(u32 (&keys)[kEach]) {
    if constexpr (kEach <= 32) {  // it takes twice the registers
      if (try_tagged<kShort>(keys)) return;
      __syncwarp();
    }
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (int place = 0; place < kTopK; ++place) {
      u32 key = keys[0], slot = 0;
#pragma unroll
      for (int i = 1; i < kEach; ++i) {
        if (keys[i] > key) key = keys[i], slot = i;
      }
      const bool is_highest = key == __reduce_max_sync(kAllLanes, key);
      const u32 winner = __reduce_min_sync(kAllLanes, is_highest ? 32 * slot + lane : ~0u);
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = winner - lane == 32 * i ? kNoKey : keys[i];
      if (lane == 0) chosen[place] = ~winner;
    }
    __syncwarp();
  }

  // With ids in place of their low bits, keys are distinct, and each place takes one reduction.
  // Returns whether the order is certain to be that of the whole keys, as it nearly always is.
  template <bool kShort>
  __device__ __forceinline__ bool try_tagged(const u32 (&keys)[kEach]) {
    const u32 lane = threadIdx.x % 32;
    u32 tagged[kEach], all_bits = 0, last = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      tagged[i] = (keys[i] | kIdMask) ^ (32 * i + lane);
      all_bits |= keys[i];
    }
#pragma unroll 12
    for (int place = 0; place < kTopK + !kShort; ++place) {
      u32 step = 0;  // it wraps around, so the nearest key below `last` gives the largest
#pragma unroll
      for (int i = 0; i < kEach; ++i) step = max(step, tagged[i] - last);
      last += __reduce_max_sync(kAllLanes, step);
      if (lane == 0) chosen[place] = last;
    }
    __syncwarp();
    if constexpr (kShort) return true;
    bool is_close = false;
    for_share<kTopK>([&](int j, bool) { is_close |= (chosen[j] ^ chosen[j + 1]) <= kIdMask; });
    return !(__any_sync(kAllLanes, is_close) && __any_sync(kAllLanes, all_bits & kIdMask));
  }
};

// ---- Kernels -----------------------------------------------------------------------------------

// Bias is void if there is none, and kGroups is 1 if every group is kept.
template <int kWarps, class T, int kExperts, int kTopK, bool kSigmoid, bool kNormalize, class Bias,
          int kGroups, int kTopGroups>
__global__ void __launch_bounds__(32 * kWarps)
    choose_experts(const T* logits, i64 row_stride, i64 tokens, double scale, const Bias* bias,
                   i32* experts, float* weights) {
  constexpr int kEach = (kExperts + 31) / 32;
  constexpr bool kBiased = !is_same<Bias, void>;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 token = i64(blockIdx.x) * kWarps + warp;
  join_chain();
  if (token >= tokens) return;
  const auto logit = [row = logits + token * row_stride](int id) { return to_float(row[id]); };

  Scores<kSigmoid> scores;
  if constexpr (kBiased || kGroups > 1 || !kNormalize)
    scores = scores.template of_row<kExperts>(logit);
  const auto biased_score = [&](int id) {
    const float score = divide(scores.relative(logit(id)), scores.sum);
    if constexpr (kBiased) return __fadd_rn(score, to_float(bias[id]));
    return score;
  };

  // Without a bias, logits order as their scores do, and do not tie where those saturate.
  u32 keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int id = min(32 * i + lane, kExperts - 1);
    const u32 key = key_of(kBiased ? biased_score(id) : logit(id));
    keys[i] = 32 * i + lane < kExperts ? key : kNoKey;
  }
  if constexpr (kGroups > 1) {
    constexpr int kSize = kExperts / kGroups;
    __shared__ float rows[kWarps][kExperts];
    __shared__ u32 merits[kWarps][kGroups];
    for_share<kExperts>([&](int id, bool is_real) {
      const float score = biased_score(id);
      if (is_real) rows[warp][id] = score;
    });
    __syncwarp();
    mark_best_groups<kGroups, kSize, kTopGroups>(rows[warp], merits[warp]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (rows[warp][min(32 * i + lane, kExperts - 1) / kSize] == 0.0f) keys[i] = kNoKey;
    }
  }
  __shared__ Ranking<kEach, kTopK> rankings[kWarps];
  auto& ranking = rankings[warp];
  ranking.template find<sizeof(T) == 2 && !kBiased>(keys);

  const auto chosen_logit = [&](int place) { return logit(ranking.id(place)); };
  if constexpr (kNormalize) scores = scores.template normalized<kTopK>(chosen_logit);
  for_share<kTopK>([&](int place, bool is_real) {
    const int id = ranking.id(place);
    const float weight = scores.of(logit(id)) * float(scale);
    if (is_real) experts[token * kTopK + place] = id, weights[token * kTopK + place] = weight;
  });
}

// `experts` is what choose_experts wrote, so a token's ids are distinct.
template <int kWarps, class T, int kExperts, int kTopK, bool kSigmoid, bool kNormalize>
__global__ void __launch_bounds__(32 * kWarps)
    route_gradient(const T* logits, i64 row_stride, i64 tokens, double scale, const i32* experts,
                   const float* grad, T* dlogits) {
  const i64 token = i64(blockIdx.x) * kWarps + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (token >= tokens) return;
  experts += token * kTopK, grad += token * kTopK, dlogits += token * kExperts;
  const auto logit = [row = logits + token * row_stride](int id) { return to_float(row[id]); };
  const auto id_at = [&](int place) { return min(u32(experts[place]), u32(kExperts - 1)); };
  const auto chosen_logit = [&](int place) { return logit(id_at(place)); };

  using Rule = Scores<kSigmoid>;
  const Rule scores = kNormalize ? Rule::template normalized<kTopK>(chosen_logit)
                                 : Rule::template of_row<kExperts>(logit);
  float mean = 0.0f;  // of `grad` under the weights, which reaches all that share their divisor
  if constexpr (kNormalize || !kSigmoid) {
    for_share<kTopK>([&](int place, bool is_real) {
      const float term = scores.of(chosen_logit(place)) * grad[place];
      mean += is_real ? term : 0.0f;
    });
    mean = lanes_sum<32>(mean);
  }
  const float factor = -mean * float(scale) / scores.sum;
  for_share<kExperts>([&](int id, bool is_real) {
    const float value = kNormalize || kSigmoid ? 0.0f : scores.relative(logit(id)) * factor;
    if (is_real) dlogits[id] = from_float<T>(value);
  });
  __syncwarp();  // other lanes now overwrite the chosen
  for_share<kTopK>([&](int place, bool is_real) {
    const int id = id_at(place);
    const float x = logit(id), slope = kSigmoid ? Rule{}.relative(-x) : 1.0f;  // of log(score)
    const float value = scores.of(x) * slope * (grad[place] - mean) * float(scale);
    if (is_real) dlogits[id] = from_float<T>(value);
  });
}

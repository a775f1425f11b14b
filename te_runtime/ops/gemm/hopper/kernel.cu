// The persistent, warp-specialised GEMM for Hopper. docs/kernels.md has a diagram.
//
// A block makes tiles of up to 256 rows by 128 columns, which start and end wherever their group
// does. The blocks of a cluster take neighbouring columns, and each loads a share of the rows for
// all. Two warpgroups multiply. In the third, one thread loads, one schedules, and the other two
// warps fetch scales or gather an operand's rows.
//
// A main loop calls its store's prepare() before each tile, take() after it, and finish() at the
// end. Mainloop also calls advance() in each k-block.
#include "sm90/decoding_mainloop.cuh"
#include "sm90/direct_store.cuh"
#include "sm90/fused_store.cuh"
#include "sm90/gatherer.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/producer.cuh"
#include "sm90/promoting_mainloop.cuh"
#include "sm90/tma_epilogue.cuh"

template <class Config, template <class, class> class Loop, template <class> class Store>
__global__ void __launch_bounds__(Config::kBoundThreads, 1) __cluster_dims__(Config::kClusterSize)
    hopper_gemm(const __grid_constant__ typename Config::LhsMaps lhs,
                const __grid_constant__ TensorMap rhs, const __grid_constant__ TensorMap out,
                const __grid_constant__ typename Config::Epilogue epilogue,
                const __grid_constant__ OperandScales lhs_scales,
                const __grid_constant__ typename Config::RhsScales rhs_scales,
                const __grid_constant__ GroupTable table, const __grid_constant__ Extents extents,
                u32* counter, const __grid_constant__ GatheredRows gathered) {
  static_assert(sizeof(Shared<Config>) <= Config::kSharedBytes);
  AccumulatorAtom<0>::declare();
  AccumulatorAtom<1>::declare();
  extern __shared__ __align__(1024) u8 memory[];
  Shared<Config>& shared = *reinterpret_cast<Shared<Config>*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.pipeline.init(Config::kWarpsPerTile * Config::kClusterSize,
                         1 + Config::kHasWeightScales + Config::kGathersLhs +
                             Config::kGathersRhs * 32 * Config::kGatherWarps);
    shared.queue.init(kConsumers * 4 + 1 + Config::kScaleWarps + 2 * Config::kGathers);
    if constexpr (Config::kGathersLhs)
      for (Barrier& half : shared.gathered) half.init(32);
    for (Barrier& turn : shared.turns) turn.init(4);
    if constexpr (Config::kFp8) shared.scales.init(Config::kWarpsPerTile);
    if constexpr (Config::kExchanges) shared.mailboxes.init();
    Barrier::publish();
    rhs.prefetch();
    for (const TensorMap& map : lhs.maps) map.prefetch();
  }
  if constexpr (Config::kDecodes) {
    if (!table.spans) {  // so the first tile is known already
      WorkTile first = Scheduler<Config>{table, extents}.next(0);
      first.column += rank_in_cluster() * kBlockColumns;
      if (threadIdx.x == kThreads - 32) Producer<Config>(shared, lhs, rhs, extents).prefetch(first);
      if (Config::kBlockScales && warp / 4 == 1)
        rhs_scales.template prefetch<Config>(first, extents);
    }
    if constexpr (Config::kLookUps > 0) shared.weights.table.fill();
  }
  __syncthreads();
  sync_cluster();
  wait_for_previous_kernel();
  if constexpr (Config::kDecodes) let_next_kernel_start();
  if constexpr (Config::kCasts) {
    if (!epilogue.out0.is_needed()) return;
  }

  if (warp < kConsumers * 4) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Config::kConsumerRegisters));
    Store<Config> store(epilogue, out, extents, shared, warp / 4);
    Loop<Config, Store<Config>> loop(shared, store, warp / 4);
    if constexpr (Config::kDecodes) {
      loop.run(rhs_scales.factors, extents.n);
    } else {
      loop.run();
    }
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Config::kProducerRegisters));
    const int role = warp - kConsumers * 4;
    if (role >= 2) {
      if constexpr (Config::kFp8) {
        if (role - 2 < Config::kScaleWarps)
          load_scales(shared, lhs_scales, rhs_scales, extents.n, role - 2);
      }
      if constexpr (Config::kHasWeightScales)
        load_weight_scales(shared, rhs_scales, extents, role - 2);
      if constexpr (Config::kGathers) {
        if (role - 2 < Config::kGatherWarps) Gatherer<Config>(shared, gathered, role - 2).run();
      }
      if constexpr (Config::kGathersLhs) {
        if (role == 3 && threadIdx.x % 32 == 0) relay_gathered(shared);
      }
    } else if (threadIdx.x % 32 == 0) {
      if (role == 0) Producer<Config>(shared, lhs, rhs, extents).run();
      if (role == 1 && rank_in_cluster() == 0)
        shared.queue.feed(Scheduler<Config>{table, extents, counter});
    }
  }
  __syncwarp();
  sync_cluster();  // no block leaves while its copies to another may be under way
}

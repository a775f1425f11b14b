// An epilogue as a kernel of its own, which loads the product like any other input.
#include "gemm/outputs.cuh"

constexpr int kTilePacks = 16;

template <class Epilogue, int kTileRows>
__global__ void __launch_bounds__(kEpilogueThreads)
    separate_epilogue(const __grid_constant__ Epilogue epilogue, GroupTable table, i64 columns) {
  let_next_kernel_start();  // early, since the next product then prefetches its weights
  wait_for_previous_kernel();
  const u32 across = ceil_div<i64>(columns, kTilePacks * kPack), tile = blockIdx.x / across;
  if (tile >= table.tiles()) return;
  const Span span = table[table.find(tile)];
  const int first = (tile - span.first_tile) * kTileRows;
  const int column = (blockIdx.x % across * kTilePacks + threadIdx.x % kTilePacks) * kPack;
  const Place corner = {max(span.group, 0), span.start + first, column, int(columns - column),
                        span.group == kSpare};
  typename Epilogue::State state = epilogue.start(corner);
  const int rows = span.size - first;
  RowLoop<kTilePacks, kTileRows, Epilogue, false>(epilogue, corner, rows)
      .run(state, corner, rows, kTileRows, [](auto&&...) {});
  epilogue.template finish<kTilePacks>(corner, i64(tile) * 4 + threadIdx.x / 32, state);
}

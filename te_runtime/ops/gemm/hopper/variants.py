"""The Hopper kernel's tile shapes, and how a dense product is best cut into them."""

from typing import NamedTuple

from te_runtime.core.layout import ceil_div
from te_runtime.steps.step import Algorithm

BLOCK_COLUMNS = 128
_TILE_OVERHEAD_ROWS = 16  # what starting a tile costs, in rows' worth of time
_LEAST_ROWS = 96  # a shorter tile waits for its loads


class Variant(NamedTuple):
    tile_rows: int
    cluster: int
    band: int  # the raster group, by its name in stored tunings
    ping_pong: int = 0

    @property
    def algorithm(self) -> Algorithm:
        tile = f"{self.tile_rows}x{BLOCK_COLUMNS}{' ping-pong' * self.ping_pong}"
        return Algorithm(f"hopper {tile} cluster={self.cluster} band={self.band}", self._asdict())

    def clusters(self, sm_count: int) -> int:
        """That run at once."""
        return max(sm_count // self.cluster, 1)

    def rows_per_cluster(self, shape: tuple[int, ...], row_tiles: int, sm_count: int) -> float:
        """The time of a [batch, M, N] product, as the rows that the busiest cluster computes."""
        batch, m, n = shape
        tiles = batch * row_tiles * ceil_div(n, BLOCK_COLUMNS * self.cluster)
        waves = ceil_div(tiles, self.clusters(sm_count))
        return waves * (max(m / row_tiles, _LEAST_ROWS) + _TILE_OVERHEAD_ROWS)

    def row_tiles(self, shape: tuple[int, ...], granularity: int, sm_count: int) -> int:
        """More than the fewest can fill the last wave."""
        fewest = ceil_div(shape[1], self.tile_rows)
        most = min(ceil_div(shape[1], granularity), 2 * fewest, fewest + sm_count)
        counts = range(fewest, most + 1)
        return min(counts, key=lambda count: self.rows_per_cluster(shape, count, sm_count))


# The first of each is the default for every shape, so that a new row count compiles nothing.
COOPERATIVE = (
    Variant(256, 2, 8),
    Variant(256, 2, 16),
    Variant(256, 2, 4),
    Variant(256, 1, 8),
    Variant(128, 2, 16),
    Variant(128, 1, 16),
)
PING_PONG = (Variant(192, 2, 8, 1), Variant(192, 2, 16, 1), Variant(128, 2, 16, 1))
ONE_BLOCK = Variant(128, 2, 16)  # of a result with 128x128 scales
# Narrow weights take the shortest that holds the rows, whose stages then hold the most weights.
DECODING = (Variant(32, 1, 8), Variant(64, 2, 8), Variant(128, 2, 16), Variant(256, 2, 8))

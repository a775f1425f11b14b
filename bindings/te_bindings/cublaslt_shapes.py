"""cuBLASLt's enums of tiles, stages and clusters, from each value to the end of its name."""

from itertools import product


def _numbered(names: str, first: int) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


def _tiles() -> dict[int, str]:
    """After its oldest tiles, the header lists two grids, less the tiles that it already has."""
    oldest = """8x8 8x16 16x8 8x32 16x16 32x8 8x64 16x32 32x16 64x8 32x32 32x64 64x32 32x128 64x64
        128x32 64x128 128x64 64x256 128x128 256x64 64x512 128x256 256x128 512x64 64x96 96x64 96x128
        128x160 160x128 192x128 128x192 128x96 32x256 256x32"""
    fine, coarse = range(8, 769, 8), range(64, 769, 64)
    grids = [f"{m}x{n}" for m, n in product(fine, coarse) if m * n <= 64 * 768]
    grids += [f"{m}x{n}" for m, n in product(coarse, fine) if m * n <= 256 * 256]
    largest = ["256x512", "256x1024", "512x512", "512x1024"]
    return dict(enumerate(dict.fromkeys([*oldest.split(), *grids, *largest]), 1))


TILES = _tiles()
STAGES = {  # the elements of K in a stage, by the number of stages
    **dict(enumerate((f"{k}x{n}" for k, n in product((16, 32, 64, 128), range(1, 7))), 1)),
    **_numbered("32x10 8x4 16x10 8x5", 25),
    **_numbered("8x3 8xAUTO 16xAUTO 32xAUTO 64xAUTO 128xAUTO 256xAUTO 768xAUTO", 31),
}
CLUSTERS = {
    value: f"{name}x1"
    for value, name in _numbered(
        """1x1 2x1 4x1 1x2 2x2 4x2 1x4 2x4 4x4 8x1 1x8 8x2 2x8 16x1 1x16 3x1 5x1 6x1 7x1 9x1 10x1
        11x1 12x1 13x1 14x1 15x1 3x2 5x2 6x2 7x2 1x3 2x3 3x3 4x3 5x3 3x4 1x5 2x5 3x5 1x6 2x6 1x7 2x7
        1x9 1x10 1x11 1x12 1x13 1x14 1x15""",
        2,
    ).items()
}

"""An array with its scales, as an operation checks and reads it."""

from dataclasses import dataclass

from te_runtime.core.dtypes import FLOATS, FP8, SCALES, WIDE, DType
from te_runtime.core.scaling import RECIPES
from te_runtime.core.storage import Storage
from te_runtime.ops.groups.table import groups_in
from te_runtime.ops.quantize.clear import ClearSpare
from te_runtime.ops.quantize.codes import Codes, Dequantized, Groupwise
from te_runtime.ops.quantize.kernels import add_pass
from te_runtime.ops.quantize.sinks import Store
from te_runtime.ops.quantize.tilings import OfGroups, Tiling, group_tiling
from te_runtime.plans.spec import Layouts, require_dtype, require_scalar, require_shape
from te_runtime.steps.copy import Copy
from te_runtime.steps.program import Builder
from te_runtime.steps.step import View

# What an operand's arrays are called, after its name.
PARTS = ("scale", "tensor_scale", "table", "zero_points", "group_index", "positions")


def require_scales(arrays: Layouts, data: str, scales: str, storage: Storage, groups: int) -> None:
    recipe, shape = storage.recipe, storage.unpacked(arrays[data].shape)
    require_dtype(arrays, data, data_dtypes(storage.mode, packed=storage.packed))
    require_dtype(arrays, scales, SCALES if storage.group_size else (recipe.scale_dtype,))
    if arrays[scales].shape != (expected := storage.scale_shape(shape, groups)):
        raise ValueError(
            f"{scales} has shape {arrays[scales].shape}, but {storage.mode} data of shape {shape} "
            f"has scales of shape {expected}; pass them unpadded and unswizzled"
        )


def data_dtypes(mode: str, *, packed: bool) -> tuple[DType, ...]:
    return (DType.U8,) if packed else tuple(dtype.storage for dtype in RECIPES[mode].q_dtypes)


def require_groupwise(arrays: Layouts, names: tuple[str, ...], storage: Storage) -> None:
    """Given the names of the data, its scales, and any zero points and indices of its columns."""
    data, scales, zero_points, *indices = names
    require_dtype(arrays, zero_points, (DType.U8, DType.I8, DType.I32, *WIDE))
    require_shape(arrays, zero_points, arrays[scales].shape, "one value for each scale")
    columns = storage.unpacked(arrays[data].shape)[-1:]
    for index in indices:
        require_dtype(arrays, index, (DType.I32,))
        require_shape(arrays, index, columns, "one entry for each column")
    if storage.permuted and columns != (storage.permuted,):
        raise ValueError(
            f"{data} has {columns[0]} of {storage.permuted} columns that positions reorders, as "
            "for a desc_act checkpoint; such a matrix can be cut only along its other axis"
        )


def check_operand(arrays: Layouts, name: str, storage: Storage) -> int:
    """Check the arrays that `Operand` names. Returns how many groups it was quantized in."""
    data, scale, of_tensor = arrays[name], f"{name}_scale", f"{name}_tensor_scale"
    if not (storage.grouped or storage.has_blocks):
        require_dtype(arrays, name, FP8 if scale in arrays else FLOATS)
        require_scalar(arrays, scale)
        return 1
    if storage.group_size:
        names = name, scale, f"{name}_zero_points", f"{name}_group_index", f"{name}_positions"
        require_groupwise(arrays, names, storage)
    if not storage.grouped:
        require_scales(arrays, name, scale, storage, 1)
        require_scalar(arrays, of_tensor)
        return 1
    groups = groups_in(arrays[f"{name}_table"]) if storage.is_ragged else data.shape[0]
    stored = storage.stored_shape(storage.shape(data.shape), groups)
    require_shape(arrays, name, storage.data_shape(stored), "the shape that it was quantized with")
    require_scales(arrays, name, scale, storage, groups)
    require_dtype(arrays, of_tensor, (DType.F32,))
    require_shape(arrays, of_tensor, (groups,), "one value for each group")
    return groups


@dataclass(frozen=True)
class Operand:
    """The array of some name, with any of its `PARTS`, such as "<name>_scale"."""

    storage: Storage
    data: View
    scales: View | None = None
    tensor_scale: View | None = None  # on top of block scales
    table: View | None = None
    zero_points: View | None = None
    group_index: View | None = None
    positions: View | None = None

    @staticmethod
    def of(builder: Builder, name: str, storage: Storage) -> "Operand":
        others = (builder.get(f"{name}_{part}") for part in PARTS)
        return Operand(storage, builder[name], *others)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.storage.shape(self.data.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.storage.unpacked(self.data.shape)

    @property
    def dtype(self) -> DType:
        storage = self.storage
        return (
            storage.recipe.q_dtypes[0]
            if storage.packed or storage.recipe.is_fp4
            else self.data.dtype
        )

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in WIDE

    def scale_matrix(self, builder: Builder) -> View:
        """The scales of one matrix, as the data is stored."""
        assert self.scales
        shape = self.storage.matrix(self.scales.shape) if self.storage.has_blocks else (1, 1)
        return builder.regrouped(self.scales, shape)

    def dequantize(self, builder: Builder, out: View, *, clear_spare: bool = False) -> None:
        """Write its values. `out` has the tensor's shape, and can be a matrix as the data is."""
        storage, data = self.storage, self.data
        if not out.size:
            return
        if storage.grouped:
            self._dequantize_groups(builder, out, clear_spare)
            return
        out = out.rotate(-storage.rotation)
        if not storage.has_blocks:
            storage = storage._replace(column_axes=data.ndim - (storage.rotation or data.ndim - 1))
        if not storage.has_blocks and not (self.scales and data.is_row_major):
            builder.add(Copy(data, out, self.scales))
            return
        scales, out = self.scale_matrix(builder), out.reshaped(storage.matrix(self.stored_shape))
        zero_points = self.zero_points and builder.regrouped(self.zero_points, scales.shape)
        codes = builder.regrouped(data, storage.matrix(data.shape))
        if storage.along_rows:  # a source takes blocks along its rows
            codes, scales, out = codes.mT, scales.mT, out.mT
            zero_points = zero_points and zero_points.mT
        indices = (x and builder.contiguous(x) for x in (self.group_index, self.positions))
        storage = storage._replace(along_rows=False)
        placed = Operand(storage, codes, scales, self.tensor_scale, None, zero_points, *indices)
        add_pass(builder, placed._source(out.dtype), Store(out), Tiling.of(*out.shape))

    def _source(self, dtype: DType) -> Codes:
        """Of an operand whose views are placed for the kernel."""
        assert self.scales
        storage = self.storage
        shared = self.data, self.scales, storage.block, storage.packed, storage.odd, dtype
        if storage.group_size:
            return Groupwise(*shared, self.zero_points, self.group_index, self.positions)
        return Dequantized(*shared, self.dtype, self.tensor_scale, storage.hadamard)

    def _dequantize_groups(self, builder: Builder, out: View, clear_spare: bool) -> None:
        storage, data, scales, zero_points = self.storage, self.data, self.scales, self.zero_points
        assert scales
        count = groups_in(self.table) if self.table else data.shape[0]
        tiling = group_tiling(out.shape, count, self.table)
        if not storage.has_blocks:
            scales = scales.reshaped((count, 1, 1))
        if storage.along_rows:
            data, scales, zero_points = data.mT, scales.mT, zero_points and zero_points.mT
            storage = storage._replace(along_rows=False, transposed=not storage.transposed)
        codes = Operand(
            storage,
            tiling.codes(data, storage),
            tiling.scales(scales, storage),
            self.tensor_scale and tiling.each(builder.contiguous(self.tensor_scale)),
            zero_points=zero_points and tiling.scales(zero_points, storage),
        )._source(out.dtype)
        source = OfGroups(codes.x, codes, storage.transposed, storage.scales_by_group)
        if count:
            add_pass(builder, source, Store(tiling.matrix(out)), tiling)
        if self.table and clear_spare:
            builder.add(ClearSpare(tiling, (out,)))

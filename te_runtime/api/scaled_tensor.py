"""Quantized data with its scales."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from te_runtime.api import dispatch, wrapping
from te_runtime.api.shape import describe
from te_runtime.arrays.transfer import place_beside
from te_runtime.arrays.views import from_bytes
from te_runtime.core import pytrees
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.dtypes import WIDE, DType, as_dtype, find_dtype
from te_runtime.core.encoding import PickledFields
from te_runtime.core.scaling import ScalingMode, TensorUsage
from te_runtime.core.storage import PLAIN, Storage
from te_runtime.ops.quantize.convert import Convert


class Copy(NamedTuple):
    """The arrays of one stored copy. 4-bit codes are uint8 here."""

    data: Array
    scale_inv: Array
    tensor_scale_inv: Array = None
    table: Array = None  # where its groups of rows lie
    zero_points: Array = None
    group_index: Array = None
    positions: Array = None  # of the tensor's columns among the data's

    def named(self, name: str) -> dict[str, Array]:
        """As an operation's arrays. Every eager FP8 product calls it twice."""
        arrays = {name: self.data}
        if self.scale_inv is not None:
            arrays[f"{name}_scale"] = self.scale_inv
        if self.tensor_scale_inv is not None:
            arrays[f"{name}_tensor_scale"] = self.tensor_scale_inv
        if self.table is not None:
            arrays[f"{name}_table"] = self.table
        if self.zero_points is not None:
            arrays[f"{name}_zero_points"] = self.zero_points
        if self.group_index is not None:
            arrays[f"{name}_group_index"] = self.group_index
        if self.positions is not None:
            arrays[f"{name}_positions"] = self.positions
        return arrays


Form = PickledFields  # a name in format 1's pickles


class ScaledTensor(pytrees.Pytree):
    """A tensor whose values are `data` times their scales, held as it is, transposed, or both.

    `ter.quantize` makes one. The constructor takes data that is already quantized.

    Args:
        data: an e4m3 or e5m2 array of any library. For FP4, e2m1 or its codes as uint8. For
            "groupwise", int8 or uint8; int4 is copied to int8.
        scale_inv: for per-tensor modes a number or one value. Otherwise one for each block,
            unpadded. MXFP8 and MXFP4 take e8m0, and NVFP4 e4m3, or their bytes. The others take
            float32, bf16, f16 or e8m0, which the FP8 modes copy to float32.
        scaling_mode: which elements share a scale.
        axis: the first or the last axis, along which blocks run. 2-D blocks serve both.
        dq_dtype: the type of `dequantize()`, and of products by default.
        tensor_scale_inv: NVFP4's second factor, for the whole tensor; 1 by default.
        n_groups: data is a stack of that many matrices for `grouped_gemm`, and each has its own
            scales. `axis` is then one of the last two.
        transposed: such a stack holds its matrices transposed, so data is the colwise copy.
        packed: data is uint8 with two 4-bit codes of the last axis in each byte, the first in its
            low half. Blocks run along that axis. Packed integers are unsigned.
        columns: the length of that axis, if it is odd. Each row then ends with four zero bits.
        zero_points: "groupwise": what is subtracted from each block's codes, shaped like the
            scales. By default it is 0 for int8, 128 for uint8, and 8 for packed codes.
        group_size: "groupwise": the length of a block; 128 by default.
        group_index: "groupwise": an int32 for each column of a matrix, with its block's number.
        positions: "groupwise", in place of that: where each of a matrix's columns lies in data,
            whose blocks are runs. It is read on the host, and must be a permutation.
    """

    _leaves = ("_rowwise", "_colwise", "amax")
    _statics = (
        "scaling_mode",
        "_dq_dtype",
        "_row_storage",
        "_column_storage",
        "_rank",
        "_quantized_here",
        "_edges",
    )

    _rowwise: Copy | None
    _colwise: Copy | None
    amax: Array  # the largest magnitude before quantization, or None if that is unknown
    scaling_mode: ScalingMode
    _dq_dtype: DType
    _row_storage: Storage | None
    _column_storage: Storage | None
    _rank: int  # which jax.vmap must not change unnoticed; 0 if any will do
    _quantized_here: bool  # with blocks, so that a missing copy can be asked for
    _edges: tuple[int, ...] | None  # of its groups of rows, if the host has seen them

    def __init__(
        self,
        data: Array,
        scale_inv: Array,
        scaling_mode: ScalingMode | str,
        *,
        axis: int = -1,
        dq_dtype: DTypeLike = "bf16",
        tensor_scale_inv: Array = None,
        n_groups: int | None = None,
        transposed: bool = False,
        packed: bool = False,
        columns: int | None = None,
        zero_points: Array = None,
        group_size: int | None = None,
        group_index: Array = None,
        positions: Array = None,
    ) -> None:
        mode, wide = ScalingMode(scaling_mode), as_dtype(dq_dtype, "dq_dtype", WIDE)
        data = wrapping.as_codes(data, mode, packed=bool(packed))
        storage = wrapping.storage_of(tuple(data.shape), mode, axis, n_groups, bool(transposed))
        storage = wrapping.with_packing(storage, tuple(data.shape), bool(packed), columns)
        groupwise = {"zero_points": zero_points, "group_index": group_index, "positions": positions}
        group_size = wrapping.group_size_for(mode, group_size, **groupwise)
        positions = None if positions is None else wrapping.as_permutation(positions, group_index)
        indexed, permuted = group_index is not None, 0 if positions is None else len(positions)
        storage = storage._replace(group_size=group_size, indexed=indexed, permuted=permuted)
        scales = wrapping.scales_of(data, storage, scale_inv, tensor_scale_inv)
        others = wrapping.groupwise_parts(
            data, storage, scales[0], zero_points, group_index, positions
        )
        parts = (
            place_beside(x, data, "data") if isinstance(x, np.ndarray) else x
            for x in (*scales, None, *others)
        )
        side = "colwise" if transposed else "rowwise"
        tensor = ScaledTensor._of({side: (Copy(data, *parts), storage)}, None, mode, wide)
        self.__dict__.update(tensor._fields(), _quantized_here=False)

    @staticmethod
    def _of(
        copies: dict[str, tuple[Copy, Storage]], amax: Array, mode: ScalingMode, dq_dtype: DType
    ) -> "ScaledTensor":
        rowwise, row_storage = copies.get("rowwise", (None, None))
        colwise, column_storage = copies.get("colwise", (None, None))
        first = rowwise or colwise
        assert first
        return ScaledTensor._make(
            _rowwise=rowwise,
            _colwise=colwise,
            amax=amax,
            scaling_mode=mode,
            _dq_dtype=dq_dtype,
            _row_storage=row_storage,
            _column_storage=column_storage,
            _rank=0 if row_storage == PLAIN and not colwise else first.data.ndim,
            _quantized_here=not mode.is_per_tensor,
            _edges=None,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rank" not in state:  # format 1 had a rank and the fields of a storage for each copy
            forms = {side: state.pop(f"_{side}_form") for side in ("row", "column")}
            state |= {f"_{s}_storage": f and Storage.from_format1(*f[1:]) for s, f in forms.items()}
            state["_rank"] = max(form[0] for form in forms.values() if form)
        self.__dict__.update(state)

    def __repr__(self) -> str:
        if not hasattr(getattr(self._rowwise or self._colwise, "data", None), "shape"):
            return f"ScaledTensor({self.scaling_mode.value!r})"  # JAX has put placeholders in it
        copies = "+".join(name for name in ("rowwise", "colwise") if getattr(self, name))
        dtype = self.scaling_mode.recipe.q_dtypes[0] if self.packed else find_dtype(self.data.dtype)
        return f"ScaledTensor({dtype}{list(self.shape)}, {self.scaling_mode.value!r}, {copies})"

    @property
    def rowwise(self) -> "ScaledTensor | None":
        """The tensor with only the copy that is stored as it is."""
        if self._rowwise is None:
            return None
        return self if self._colwise is None else self._only_rowwise

    @property
    def colwise(self) -> "ScaledTensor | None":
        """The tensor with only the transposed copy: `data` is transposed, and `shape` is not."""
        if self._colwise is None:
            return None
        return self if self._rowwise is None else self._only_colwise

    # These never hold `self`: that cycle would keep device memory until a garbage collection.
    @cached_property
    def _only_rowwise(self) -> "ScaledTensor":
        rank = self._rank * (self._row_storage != PLAIN)
        return self._replace(_colwise=None, _column_storage=None, _rank=rank)

    @cached_property
    def _only_colwise(self) -> "ScaledTensor":
        return self._replace(_rowwise=None, _row_storage=None)

    @property
    def _first(self) -> Copy:
        copy = self._rowwise or self._colwise
        assert copy
        return copy

    @property
    def data(self) -> Array:
        """The quantized array as it is stored: the rowwise copy if there is one."""
        data = self._first.data
        is_e2m1 = self.scaling_mode.recipe.is_fp4 and not self.packed
        return from_bytes(data, DType.E2M1) if is_e2m1 else data

    @property
    def codes(self) -> Array:
        """`data` with one code in each element, which is a copy if it is packed."""
        data, storage = self._first.data, self._first_storage
        if not storage.packed:
            return self.data
        shifts, (*outer, columns) = np.array([0, 4], np.uint8), storage.unpacked(tuple(data.shape))
        pairs = data[..., None] >> place_beside(shifts, data, "data") & 15
        codes = pairs.reshape(*outer, 2 * data.shape[-1])[..., :columns]
        return from_bytes(codes, DType.E2M1) if self.scaling_mode.recipe.is_fp4 else codes

    @property
    def _first_storage(self) -> Storage:
        storage = self._row_storage or self._column_storage
        assert storage
        return storage

    @property
    def packed(self) -> bool:
        """Whether `data` is uint8, with two 4-bit codes in each byte."""
        return self._first_storage.packed

    @property
    def zero_points(self) -> Array:
        """What is subtracted from each block's groupwise codes, or None for the default."""
        return self._first.zero_points

    @property
    def group_index(self) -> Array:
        """Each column's groupwise block, or None if blocks are runs of columns."""
        return self._first.group_index

    @property
    def positions(self) -> Array:
        """Where each column lies in `data`, or None if they are in order."""
        return self._first.positions

    @property
    def group_size(self) -> int | None:
        """The length of a groupwise block."""
        return self._first_storage.group_size

    @property
    def nbytes(self) -> int:
        """The memory of all its copies and their scales."""
        arrays = [x for copy in (self._rowwise, self._colwise) for x in copy or () if x is not None]
        return sum(describe(array, "an array").nbytes for array in arrays)

    @property
    def T(self) -> "ScaledTensor":
        """A matrix, or each matrix of a stack, transposed. It shares this tensor's memory."""
        first = self._stored(prefer_colwise=False)[1]
        is_matrix = self.ndim == 2 and first.column_axes == 1
        if first.is_ragged or not (first.grouped or is_matrix):
            raise ValueError(f"T takes a matrix, or a stack that has n_groups, and not {self}")

        def turned(storage: Storage | None) -> Storage | None:
            if storage and storage.grouped:
                return storage._replace(transposed=not storage.transposed)
            return storage and storage._replace(rotation=1 - storage.rotation)

        return self._replace(
            _rowwise=self._colwise,
            _colwise=self._rowwise,
            _row_storage=turned(self._column_storage),
            _column_storage=turned(self._row_storage),
            _rank=self.ndim,
        )

    @property
    def scale_inv(self) -> Array:
        """What `data` is multiplied by: one value, or one for each block."""
        return self._first.scale_inv

    @property
    def tensor_scale_inv(self) -> Array:
        """NVFP4's second factor, amax / 2688; None in other modes."""
        return self._first.tensor_scale_inv

    @property
    def shape(self) -> tuple[int, ...]:
        copy, storage = self._stored(prefer_colwise=False)
        return storage.shape(tuple(copy.data.shape))

    @property
    def ndim(self) -> int:
        return int(self._first.data.ndim)

    @property
    def dq_dtype(self) -> np.dtype[Any]:
        return self._dq_dtype.numpy

    def get_tensor(self, usage: TensorUsage | str) -> "ScaledTensor":
        """The copy that this device multiplies in that role."""
        usage = TensorUsage(usage)
        arch = dispatch.arch_of(dispatch.target_for({"data": self._first.data}))
        name = "colwise" if self.scaling_mode.needs_colwise(usage, arch) else "rowwise"
        copy: ScaledTensor | None = getattr(self, name)
        if copy is None:
            raise ValueError(
                f"{usage.name} needs the {name} copy on {arch.name}, which this tensor lacks; "
                f"quantize with usage= including {usage.value!r}"
            )
        return copy

    def dequantize(self) -> Array:
        """The values in `dq_dtype`, with shape `shape`, where the data is."""
        copy, storage = self._stored(prefer_colwise=False)
        return dispatch.apply(Convert(self._dq_dtype, storage), copy.named("x"))["out"]

    def _serves(self, usage: TensorUsage) -> bool:
        """Whether it can be multiplied in that role by another quantized tensor."""
        colwise = usage in (TensorUsage.LHS_TRANS, TensorUsage.RHS)
        rows, columns = self._stored(prefer_colwise=colwise)[1].block
        if (self._colwise if colwise else self._rowwise) is None:
            return rows != 1 and not self._quantized_here
        return columns != 1

    def _stored(self, *, prefer_colwise: bool) -> tuple[Copy, Storage]:
        if self._colwise is None or (self._rowwise is not None and not prefer_colwise):
            copy, storage = self._rowwise, self._row_storage
        else:
            copy, storage = self._colwise, self._column_storage
        assert copy and storage
        if storage == PLAIN or copy.data.ndim == self._rank:
            return copy, storage
        if copy.data.ndim > self._rank:
            raise ValueError("this ScaledTensor has gained a mapped axis; use it under vmap")
        if storage.grouped:
            raise ValueError("this ScaledTensor's groups cannot be mapped over; use grouped_gemm")
        raise ValueError(
            "this ScaledTensor has lost a mapped axis, but it is one matrix, whose leading "
            f"axes merge into rows. {wrapping.STACKING}"
        )

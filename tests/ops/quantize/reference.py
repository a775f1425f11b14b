"""Row and block scaling from its definitions, sharing no code with the product."""

import ml_dtypes
import numpy as np

import te_runtime as ter
from tests.support import exact

F32 = np.float32
FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
LARGEST = {"e4m3": F32(448), "e5m2": F32(57344), "e2m1": F32(6)}
WHOLE_ROW = 1 << 30
BLOCKS = {
    "rowwise": (1, WHOLE_ROW),
    "block_1d": (1, 128),
    "block_2d": (128, 128),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
    "nvfp4_2d": (16, 16),
}
_SIGNS = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
HADAMARD = np.array(
    [[_SIGNS[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
)


def format_of(mode):
    return "e2m1" if "fp4" in mode else "e4m3"


def quantizer(mode, **options):
    return ter.Quantizer(format_of(mode), mode, **options)


def varied(seed, shape, dtype="bf16", device="cpu"):
    """Normal values whose size varies along every axis, so that a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape, F32)
    for axis, extent in enumerate(shape):
        sizes = np.repeat(2 ** rng.uniform(-2, 2, extent // 16 + 1), 16)[:extent]
        sizes *= rng.uniform(0.5, 1.5, extent)
        values *= sizes.reshape(-1, *[1] * (len(shape) - axis - 1))
    return ter.asarray(values, dtype, device)


def nearest_codes(values, q_dtype):
    """The code of the nearest finite value; the even one on a tie."""
    sign = 8 if q_dtype == "e2m1" else 128
    table = np.arange(sign, dtype=np.uint8).view(FORMATS[q_dtype]).astype(F32)
    table = table[np.isfinite(table)]
    midpoints = (table[1:] + table[:-1]) / 2
    low, high = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    return (np.where(low % 2, high, low) + sign * np.signbit(values)).astype(np.uint8)


def spread(scales, mode, shape):
    """One value for each block, as one for each element of a matrix."""
    rows, columns = (np.arange(n) // side for n, side in zip(shape, BLOCKS[mode], strict=True))
    return scales.reshape(rows[-1] + 1, columns[-1] + 1)[np.ix_(rows, columns)]


def quantized(matrix, mode, q_dtype):
    """The codes, each block's scale_inv and the tensor's, for a matrix with no zero block."""
    matrix, largest = matrix.astype(F32), LARGEST[q_dtype]
    amax, of_tensor = np.abs(matrix), F32(1)
    for axis, side in enumerate(BLOCKS[mode]):
        amax = np.maximum.reduceat(amax, np.arange(0, matrix.shape[axis], side), axis)
    if mode == "rowwise":
        multiplier = largest / amax
        scale_inv = 1 / multiplier
    elif not mode.startswith("nvfp4"):
        scale_inv = (2 ** np.ceil(np.log2(amax.astype(np.float64) / largest))).astype(F32)
        multiplier = 1 / scale_inv
    else:
        encode = F32(2688) / amax.max()
        stored = nearest_codes(amax * (encode * F32(1 / 6)), "e4m3")
        scale_inv, of_tensor = stored.view(FORMATS["e4m3"]).astype(F32), 1 / encode
        with np.errstate(divide="ignore"):
            multiplier = np.minimum(1 / (scale_inv * of_tensor), np.finfo(F32).max)
    scaled = matrix * spread(multiplier, mode, matrix.shape)
    return nearest_codes(scaled, q_dtype), scale_inv, of_tensor


def stored_values(copy, row_axes=-1):
    """The float64 values of one copy as it is stored, transposed or transformed."""
    data = exact(copy.codes)
    matrix = data.reshape(int(np.prod(data.shape[:row_axes])), -1)
    scales = spread(exact(copy.scale_inv), copy.scaling_mode.value, matrix.shape)
    of_tensor = 1 if copy.tensor_scale_inv is None else exact(copy.tensor_scale_inv).item()
    return (matrix * scales * of_tensor).reshape(data.shape)


def transformed(matrix, transform=HADAMARD):
    """Each whole run of 16 columns times the transform."""
    result, whole = np.array(matrix, np.float64), matrix.shape[1] // 16 * 16
    result[:, :whole] = (result[:, :whole].reshape(-1, 16) @ transform).reshape(len(result), whole)
    return result


def assert_same_tensor(actual, expected):
    """Both ScaledTensors have the same copies, bit for bit."""
    assert (actual.shape, actual.dq_dtype) == (expected.shape, expected.dq_dtype)
    np.testing.assert_array_equal(exact(actual.amax), exact(expected.amax))
    for side in ("rowwise", "colwise"):
        copies = getattr(actual, side), getattr(expected, side)
        assert (copies[0] is None) == (copies[1] is None)
        for name in ("data", "scale_inv", "tensor_scale_inv"):
            ours, theirs = (getattr(copy, name, None) for copy in copies)
            if theirs is not None:
                ours, theirs = ter.to_numpy(ours), ter.to_numpy(theirs)
                bits = f"u{theirs.itemsize}"
                np.testing.assert_array_equal(ours.view(bits), theirs.view(bits), f"{side} {name}")


def held_by_bf16(w, device):
    """Groupwise weights with their scales cut to powers of two, so that none is ever rounded."""

    def cut(copy):
        scales = ter.to_numpy(copy.scale_inv)
        powers = np.exp2(np.frexp(scales.astype(np.float32))[1] - 1.0).astype(scales.dtype)
        return copy._replace(scale_inv=ter.asarray(powers, device=device))

    return w._replace(
        _rowwise=w._rowwise and cut(w._rowwise), _colwise=w._colwise and cut(w._colwise)
    )

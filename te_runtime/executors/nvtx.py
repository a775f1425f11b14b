"""NVTX, a library of headers only. CuPy compiles it in, and exports its C functions."""

import ctypes
import os

from te_bindings.library import Library
from te_runtime.core.errors import UnsupportedError


def has_tool() -> bool:
    """Whether a profiler listens. NVTX finds its tool by this variable, and idles without one."""
    return bool(os.environ.get("NVTX_INJECTION64_PATH"))


def _load() -> ctypes.CDLL:
    try:
        from cupy_backends.cuda.libs import nvtx

        return ctypes.CDLL(nvtx.__file__)
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            "NVTX comes with CuPy; install te_runtime with its cu12 or cu13 extra"
        ) from error


# Both return a depth of nesting, not a status.
library = Library("CuPy", _load, {"nvtxRangePushA": [ctypes.c_char_p], "nvtxRangePop": []}, str)

"""Python that torch.compile runs once, and does not trace."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch


def text_for(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """The function, run once for each object. A compiled graph is guarded by its identity."""
    texts = weakref.WeakKeyDictionary[Any, str]()

    def cached(value: Any) -> str:
        return texts.get(value) or texts.setdefault(value, function(value))

    @torch.compiler.assume_constant_result
    def by_address(address: int) -> str:
        """PyTorch 2.11 passes only constants here. The caller holds the object."""
        return cached(ctypes.cast(address, ctypes.py_object).value)

    return lambda value: by_address(id(value)) if torch.compiler.is_compiling() else cached(value)

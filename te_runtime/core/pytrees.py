"""Making classes JAX pytrees without importing JAX.

They are registered as soon as JAX is seen loaded: at import, or when an instance is made.
"""

import sys
import threading
from typing import Any, ClassVar, NoReturn, Self

_waiting: list[type["Pytree"]] = []
_lock = threading.Lock()


class Pytree:
    """An immutable value whose `_leaves` attributes hold arrays and whose `_statics` do not."""

    _leaves: ClassVar[tuple[str, ...]]
    _statics: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        _waiting.append(cls)
        register_all()

    def _refuse(self, *_: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    __setattr__ = __delattr__ = _refuse

    @classmethod
    def _make(cls, **attributes: Any) -> Self:
        """An instance with no checks, since JAX puts placeholders where the arrays go."""
        if _waiting and "jax" in sys.modules:
            register_all()
        instance = object.__new__(cls)
        instance.__dict__.update(attributes)
        return instance

    def _fields(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._leaves + self._statics}

    def _replace(self, **changes: Any) -> Self:
        return self._make(**self._fields() | changes)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        key = sys.modules["jax"].tree_util.GetAttrKey
        leaves = [(key(name), self.__dict__[name]) for name in self._leaves]
        return leaves, tuple(self.__dict__[name] for name in self._statics)

    @classmethod
    def _unflatten(cls, statics: tuple[Any, ...], leaves: Any) -> Self:
        return cls._make(**dict(zip(cls._leaves + cls._statics, (*leaves, *statics), strict=True)))


def register_all() -> None:
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    with _lock:
        while tree_util and _waiting:
            cls = _waiting.pop()
            tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

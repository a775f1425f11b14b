"""Facts that users can read, and whose change would have no effect."""

from collections.abc import Mapping
from typing import Any, NoReturn


class FrozenDict(dict[str, Any]):
    """A dict that refuses changes, nested ones too. Unlike a mappingproxy, it pickles and dumps."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(
            (key, FrozenDict(value) if isinstance(value, dict) else value)
            for key, value in dict(items).items()
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "this describes a plan, and changing it would not change what runs; make a plan with "
            "other arguments, or with algorithm=plan.algorithm.replace(...)"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def thawed(facts: Mapping[str, Any]) -> dict[str, Any]:
    """A copy made of plain dicts."""
    return {key: thawed(it) if isinstance(it, dict) else it for key, it in facts.items()}

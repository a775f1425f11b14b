"""The algorithms that autotune() chose, as one JSON file for each GPU, library and step.

A file holds a name, not the algorithm itself, and counts only while the library still accepts
that name for the step. With a file for each choice, processes that tune at once lose nothing.
"""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from te_bindings import cublaslt
from te_runtime.core import records
from te_runtime.core.disk import cache_directory, digest
from te_runtime.core.records import Record
from te_runtime.executors.device import Device
from te_runtime.steps.step import Algorithm, Step

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def _key(device: Device, step: Step, sm_count: int) -> dict[str, Any]:
    return {
        "gpu": device.name,
        "sm_count": sm_count or device.arch.sm_count,
        "cublaslt": cublaslt.version(),
        "step": json.loads(step.tuning_key or "null"),
    }


def _path(key: dict[str, Any]) -> Path:
    name = digest(json.dumps(key, sort_keys=True))
    return cache_directory() / "tunings" / f"{name}.json"


def check(record: Record, path: Path | None = None) -> None:
    records.require_format(record, FORMAT_VERSION)
    if not (isinstance(record["key"], dict) and isinstance(record["algorithm"], str)):
        raise ValueError("its key or its algorithm has the wrong type")
    if path not in (None, _path(record["key"])):
        raise ValueError("it was made for another problem")


def lookup(device: Device, step: Step, sm_count: int = 0) -> str | None:
    """The stored algorithm's name. A plan for fewer SMs than the device has gives `sm_count`."""
    path = _path(_key(device, step, sm_count))
    if (record := records.read(path, partial(check, path=path))) is None:
        return None
    _log.debug("found the tuning %r in %s", record["algorithm"], path)
    return str(record["algorithm"])


def save(
    device: Device, step: Step, choice: Algorithm, seconds: Mapping[str, float], sm_count: int = 0
) -> None:
    key = _key(device, step, sm_count)
    try:
        store({"format": FORMAT_VERSION, "key": key, "algorithm": choice.name, "seconds": seconds})
    except OSError as error:
        message = f"the tuning was not stored ({error}); set TE_RUNTIME_CACHE to a writable folder"
        warnings.warn(message, stacklevel=2)


def store(record: Record) -> None:
    path = _path(record["key"])
    records.write(path, record, partial(check, path=path))
    _log.info("stored the tuning %r in %s", record["algorithm"], path)


def stored() -> Iterator[Record]:
    """For every GPU and library."""
    for path in sorted((cache_directory() / "tunings").glob("*.json")):
        if record := records.read(path, partial(check, path=path)):
            yield record

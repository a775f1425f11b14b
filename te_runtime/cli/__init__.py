"""The te-runtime command."""

import json
import os
import sys
import warnings
from collections.abc import Sequence

from te_runtime.benchmark.table import printable
from te_runtime.cli import commands, info
from te_runtime.cli.arguments import parse
from te_runtime.core.errors import CudaError, UnsupportedError

_COMMANDS = {
    "info": info.run,
    "shapes": commands.shapes,
    "explain": commands.explain,
    "bench": commands.bench,
    "tune": commands.tune,
    "show": commands.show,
    "compare": commands.compare,
}


def _complain(message: object, *_: object, **__: object) -> None:
    print(*map(printable, f"te-runtime: {message}".splitlines()), sep="\n", file=sys.stderr)


def _encodable(text: str) -> str:
    """The output's encoding may lack a table's rule, or the letters of a name."""
    encoding = sys.stdout.encoding or "utf-8"
    if not "\u2500".encode(encoding, "ignore"):
        text = text.replace("\u2500", "-")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a result was wrong or the work could not be done; bad usage exits 2."""
    arguments = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _complain
            data, text = _COMMANDS[arguments.command](arguments)
    except (ValueError, TypeError, MemoryError, OSError, UnsupportedError, CudaError) as error:
        _complain(str(error) or "out of memory")
        return 1
    except KeyboardInterrupt:
        return 130
    status = data.pop("status", 0 if data.get("correct", True) else 1)
    try:
        if not data.pop("silent", False):  # of many ranks, only the first reports
            print(json.dumps(data, indent=2) if arguments.json else _encodable(text), flush=True)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(status)

"""Reading the files that people bring, whatever program saved them."""

import codecs
import io
import itertools
import json
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

INPUT_BYTES = 1 << 20  # of a shape file or a model's config
_BLOCK_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def as_path(value: Any, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} is {value!r}; pass a file's path")
    return Path(value).expanduser()


def read_text(path: Path, limit: int) -> str:
    """At most `limit` bytes of UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with path.open("rb") as file:
        return text_of(file.read(limit + 1), path, limit)


def text_of(content: bytes, path: Path, limit: int) -> str:
    if len(content) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    match = _decoded(content, path)
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{path} is not text, holds NUL bytes or is cut short; save it as UTF-8")
    return text.lstrip("\ufeff")


def _decoded(content: bytes, path: Path) -> Any:
    from charset_normalizer import from_bytes

    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{path} is a workbook or an archive, not text; save it as CSV")
    # Names and numbers are not prose, so its score rejects nothing and never outranks valid UTF-8.
    matches = from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS)
    return min(matches, key=lambda it: it.encoding != "utf_8" or "\0" in str(it), default=None)


def lines_of(head: bytes, file: BinaryIO, path: Path) -> Iterator[str]:
    """The lines of an ASCII format of any size, whose first bytes have been read from `file`."""
    match = _decoded(head[:_BLOCK_BYTES], path)
    decoder = codecs.getincrementaldecoder(match.encoding if match else "utf_8")("replace")
    universal, rest = io.IncrementalNewlineDecoder(decoder, translate=True), ""
    for block in itertools.chain([head], iter(partial(file.read, _BLOCK_BYTES), b"")):
        *lines, rest = (rest + universal.decode(block)).replace("\ufeff", "").split("\n")
        yield from lines
        if len(rest) > INPUT_BYTES:
            raise ValueError(f"{path} has a line beyond the limit of {INPUT_BYTES >> 20} MiB")
    yield rest


def delimiter_of(line: str) -> str:
    """A spreadsheet's choice."""
    return max(",;\t|", key=line.count)


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{where}: the JSON is damaged or cut short ({error.msg})") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{path}: the JSON nests too deeply, or has too long a number") from None

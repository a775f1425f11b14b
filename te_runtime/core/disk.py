"""Where te_runtime keeps files, and how it writes them when processes race."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PATIENCE_SECONDS = 60  # for a process that is making a file; it may have been suspended
_POLL_SECONDS = 0.02


def cache_directory() -> Path:
    """The folder for kernels, the JAX shim and tunings; TE_RUNTIME_CACHE overrides it."""
    if override := os.environ.get("TE_RUNTIME_CACHE"):
        return Path(override).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("te_runtime")


def digest(*parts: str | bytes) -> str:
    """A file name that depends on every part."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def write_atomically(path: Path, content: bytes) -> None:
    """Write aside and rename, so that a reader sees the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        aside = Path(folder, path.name)
        aside.write_bytes(content)
        aside.replace(path)


@contextmanager
def turn_to_make(path: Path) -> Iterator[None]:
    """Wait while another process or thread makes the file, which may exist afterwards.

    This only saves work. Where files cannot be locked, or the wait is long, the caller goes ahead.
    """
    marker, deadline = path.with_suffix(".lock"), time.monotonic() + _PATIENCE_SECONDS
    with ExitStack() as stack:
        with suppress(OSError, ImportError):
            import fcntl

            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(marker.open("ab"))
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with suppress(OSError):
                marker.unlink()

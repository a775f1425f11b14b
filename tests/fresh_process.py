"""Running code in a new interpreter, for behaviour that depends on what a process has done."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def child_environment():
    """This process's environment, with the checkout importable."""
    paths = [str(ROOT), str(ROOT / "bindings"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_python(code, *arguments, **environment):
    """The finished process, which must have exited with status 0."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=child_environment() | environment,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert process.returncode == 0, f"status {process.returncode}\n{process.stderr[-4000:]}"
    return process

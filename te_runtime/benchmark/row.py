"""One measured configuration, and the facts about the run that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from te_runtime.benchmark.table import printable

PEERS = {"xla": "XLA", "torch": "PyTorch"}
_OVERLAPPED = ("ring", "pipeline")


@dataclass(frozen=True)
class Row:
    """What was asked for, then what was found. None and "" stand for what does not apply."""

    name: str
    kind: str  # dense, grouped, moe, all-gather or reduce-scatter
    m: int
    n: int
    k: int
    dtype: str
    scaling: str
    layout: str = ""
    layer_pass: str = ""
    groups: int | None = None
    ranks: int | None = None
    epilogue: str = "none"
    implementation: str = ""
    algorithm: str = "default"  # or its index
    rhs_dtype: str = ""  # if it is not `dtype`
    out_dtype: str = ""  # if it is not the default
    batch: int = 1
    top_k: int | None = None
    strides: str = ""  # of arrays that are not packed
    tf32: bool | None = None  # if the shape's source says

    seconds: float | None = None  # the centre of the samples, as `Timing` takes it
    spread: float | None = None  # their range, over `seconds`; None for one round
    noise: float | None = None  # how far a candidate beside it, timed twice, differed from itself
    tflops: float | None = None
    roofline: float | None = None  # the roofline's time over this one
    moved_bytes: float | None = None  # the least traffic, which the roofline counts
    error: float | None = None  # None for a result that is not finite
    correct: bool | None = None
    xla: float | None = None  # XLA's time over this one
    xla_note: str = ""  # why there is none
    torch: float | None = None
    torch_note: str = ""
    overlap: float | None = None  # the serial implementation's time over this one
    contended: bool = False  # whether the ranks shared a GPU or the CPU
    steps: int | None = None
    chosen: str = ""  # the implementation and algorithm that ran
    fallback: str = ""
    failure: str = ""
    samples: tuple[float, ...] = ()  # seconds per call in each round
    accumulation: str = ""  # of FP8 operands: "precise" or "fast"; release 0.1.0 did not record it
    count: int | None = None  # how often the program runs it
    share: float | None = None  # of the time of all the program's products
    tuned_seconds: float | None = None  # with the fastest of its algorithms
    fp8_seconds: float | None = None  # with e4m3 operands that are cast beforehand

    @property
    def fast_accum(self) -> bool:
        return self.accumulation == "fast"

    @property
    def identity(self) -> tuple[Any, ...]:
        """A dense product is the forward pass unless it says otherwise."""
        plain = (self.kind, self.layer_pass) == ("dense", "forward")
        return tuple("" if plain and it == "layer_pass" else getattr(self, it) for it in IDENTITY)

    @property
    def size(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    @property
    def precision(self) -> str:
        parts = (
            self.dtype,
            self.rhs_dtype and f"x {self.rhs_dtype}",
            self.scaling != "none" and self.scaling,
            self.out_dtype and f"-> {self.out_dtype}",
        )
        return " ".join(part for part in parts if part)

    @property
    def form(self) -> str:
        """What tells it from other rows of this size and precision."""
        parts = (
            " ".join(filter(None, [self.layout, self.layer_pass])) or self.kind,
            self.batch > 1 and f"batch {self.batch}",
            self.groups and f"{self.groups} groups",
            self.top_k and f"top {self.top_k}",
            self.strides and f"strides {self.strides}",
            self.tf32 is not None and ("TF32" if self.tf32 else "no TF32"),
            self.fast_accum and "fast accumulation",
            self.ranks and f"{self.ranks} ranks",
            self.epilogue != "none" and self.epilogue,
            "overlapped: " * (self.implementation in _OVERLAPPED) + self.implementation,
            self.algorithm != "default" and f"algorithm {self.algorithm}",
        )
        return ", ".join(str(part) for part in parts if part)

    @property
    def label(self) -> str:
        return printable(", ".join(filter(None, [self.name, self.size, self.precision, self.form])))


# The attributes that say what was asked for.
IDENTITY = (*takewhile(lambda name: name != "seconds", Row.__annotations__), "fast_accum")


@dataclass(frozen=True)
class Run:
    """Where and when rows were measured."""

    device: str
    arch: str
    created: str
    why_not_gpu: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    peak_tflops: dict[str, float] = field(default_factory=dict)  # of a large product, by dtype
    copy_bytes_per_second: float | None = None
    interrupted: bool = False
    options: str = ""  # those of ter.options that change what runs


def timed(samples: Sequence[float], flops: float | None, seconds: float) -> dict[str, Any]:
    """The fields that follow from each round's seconds, and from the time that they show."""
    return {
        "samples": tuple(samples),
        "seconds": seconds,
        "spread": (max(samples) - min(samples)) / seconds if len(samples) > 1 else None,
        "tflops": flops and flops / seconds / 1e12,
    }


def checked(error: float, tolerance: float) -> dict[str, Any]:
    return {"error": error if error < float("inf") else None, "correct": error <= tolerance}


def fallback_in(notes: Sequence[str]) -> str:
    """A named implementation that dequantizes its operands counts too."""
    slow = [note for note in notes if note.startswith("fallback") or "dequantized" in note]
    return "; ".join(note.removeprefix("fallback: ") for note in slow)


def reason(error: BaseException) -> str:
    """An exception as one short line."""
    first = str(error).strip().partition("\n")[0][:300]
    return first or ("out of memory" if isinstance(error, MemoryError) else type(error).__name__)

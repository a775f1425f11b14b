"""Sending an operation to where its arrays are."""

from collections.abc import Callable

from te_runtime.arrays.libraries import ForeignArrayError, Traced, adopt, is_jax, signature_of
from te_runtime.core.aliases import Array, Stream
from te_runtime.core.arch import DEFAULT_ARCH, Arch
from te_runtime.core.cache import BoundedCache
from te_runtime.core.options import current_options
from te_runtime.executors.device import current_ordinal, get_device, gpu_refusal
from te_runtime.plans.binding import (
    Arrays,
    Binding,
    Key,
    layouts_of,
    probe_all,
    signatures_of,
    target_of,
)
from te_runtime.plans.prepare import Target, choice_cache, prepare
from te_runtime.plans.spec import Op, Spec

_bindings: BoundedCache[tuple[Op, Key, str | None], Binding] = choice_cache()


def apply(op: Op, arrays: Arrays, stream: Stream = None) -> dict[str, Array]:
    """Run an operation, and return its results by name, in the arrays' own library."""
    arch = current_options().arch
    try:
        addresses, key = probe_all(arrays)
    except ForeignArrayError:
        pass
    else:
        return (_bindings.get((op, key, arch)) or binding_for(op, key, arch)).run(
            arrays, addresses, stream
        )
    if isinstance(first := next(iter(arrays.values())), Traced):
        return first.record(op, arrays)
    if not uses_jax(arrays, stream):
        return run_imported(arrays, stream, lambda key: binding_for(op, key, arch))
    from te_runtime.xla import ordered, primitive

    in_jax = ordered.apply if op.communicates else primitive.apply
    return in_jax(at_jax_precision(op), arrays, arch)


def binding_for(op: Op, key: Key, arch: str | None) -> Binding:
    entry = op, key, arch
    return _bindings.get(entry) or _bindings.remember(entry, bind(*entry))


def bind(op: Op, key: Key, arch: str | None, *, as_bytes: bool = False) -> Binding:
    """A new binding. Keep it only in a `choice_cache`."""
    signatures = signatures_of(key)
    spec = Spec.of(op, layouts_of(signatures))
    return Binding(spec, prepare(spec, target_of(signatures, arch)), key, as_bytes=as_bytes)


def at_jax_precision(op: Op) -> Op:
    from te_runtime.xla import primitive

    return op.at_highest_precision() if primitive.wants_highest_precision() else op


def uses_jax(arrays: Arrays, stream: Stream) -> bool:
    if not any(map(is_jax, arrays.values())):
        return False
    if "out" in arrays:
        raise ValueError("out cannot be used with JAX arrays, which are immutable; leave it out")
    if stream is not None:
        raise ValueError("stream cannot be used with JAX arrays, which run on XLA's; leave it out")
    return True


def run_imported(
    arrays: Arrays, stream: Stream, binding_of: Callable[[Key], Binding]
) -> dict[str, Array]:
    """Run on arrays of which some come from an unknown library, through DLPack."""
    imported = {name: adopt(array, name) for name, array in arrays.items()}
    addresses, key = probe_all(imported)
    binding = binding_of(key)
    results = binding.run(imported, addresses, stream)
    if imported.get("out") is arrays.get("out"):
        return results
    binding.finish(stream)  # DLPack cannot make the owner's stream wait for what we write
    return results | {"out": arrays["out"]}


def default_target() -> Target:
    """What to plan for when no array says: the options' arch, else the GPU, else the CPU."""
    if arch := current_options().arch:
        return Arch.named(arch)
    return DEFAULT_ARCH if gpu_refusal() else get_device(current_ordinal())


def target_for(arrays: Arrays) -> Target:
    arch = current_options().arch
    if not arrays:
        return default_target()
    if any(map(is_jax, arrays.values())):
        from te_runtime.xla import site

        return site.default_target(arch, arrays.values())
    return target_of({name: signature_of(array, name) for name, array in arrays.items()}, arch)


def arch_of(target: Target) -> Arch:
    return target if isinstance(target, Arch) else target.arch

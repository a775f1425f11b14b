"""The one JAX primitive. Its parameter is an Op, which holds no shape, so batching and
sharding may change the shapes before a spec is made from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from te_runtime.arrays.libraries import is_jax, known_dtype
from te_runtime.core import pytrees
from te_runtime.core.aliases import Array, DTypeLike
from te_runtime.core.layout import Layout
from te_runtime.core.options import current_options, jit_context
from te_runtime.executors.device import Device
from te_runtime.plans.binding import notify, observers
from te_runtime.plans.prepare import Pinned, choice_cache
from te_runtime.plans.spec import Op, Spec
from te_runtime.xla import gpus, private, routes
from te_runtime.xla.sharding import Partitioner, folded, for_this_shard, vary, varying_axes
from te_runtime.xla.site import Site

# The values of jax_default_matmul_precision under which JAX itself uses TF32 or less.
_RELAXED = (None, "default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")

_generations = choice_cache()

pytrees.register_all()
jit_context()


@dataclass(frozen=True)
class Request:
    """The primitive's static parameter. Options are read into it once, at the user's call."""

    op: Op
    names: tuple[str, ...]
    route: str
    arch: str | None
    algorithm: Pinned
    tuning_generation: object  # changes with each tuning, so that JAX compiles an eager call again
    is_batch_entry: bool = False  # a vmap loops over both of its operands

    def __repr__(self) -> str:
        return f"{self.op.kind}({', '.join(self.names)}) via {self.route}"

    def layouts(self, operands: Sequence[Array]) -> dict[str, Layout]:
        return layouts_of(dict(zip(self.names, operands, strict=True)))


def layouts_of(arrays: Mapping[str, Array]) -> dict[str, Layout]:
    return {name: Layout.of(x.shape, known_dtype(x.dtype, name)) for name, x in arrays.items()}


def wants_highest_precision() -> bool:
    return jax.config.jax_default_matmul_precision not in _RELAXED


def apply(
    op: Op, arrays: Mapping[str, Array], arch: str | None, algorithm: Pinned = None
) -> dict[str, Array]:
    """Run an operation on JAX arrays or tracers, beside which NumPy arrays may stand."""
    for name, array in arrays.items():
        if not (is_jax(array) or isinstance(array, np.ndarray)):
            raise TypeError(
                f"{name} is a {type(array).__name__}, but other arguments are JAX arrays; "
                "convert it with jax.numpy.asarray or jax.dlpack.from_dlpack"
            )
    spec = Spec.of(op, layouts_of(arrays))
    route = routes.choose_route(current_options().jax_route, op.strict)
    tuning_generation = _generations.get(None) or _generations.remember(None, object())
    request = Request(spec.op, tuple(arrays), route, arch, algorithm, tuning_generation)
    operands = {name: jnp.asarray(array) for name, array in arrays.items()}
    if "seed" in operands:
        operands["seed"] = for_this_shard(operands["seed"], [*operands.values()])
    results = _bind(request, [*operands.values()])
    if observers:
        notify(None if isinstance(results[0], jax.core.Tracer) else spec)
    return dict(zip(spec.outputs, results, strict=True))


def _bind(request: Request, operands: Sequence[Array]) -> list[Array]:
    axes = varying_axes(operands)
    if not any(any(jax.typeof(x).sharding.spec) for x in operands):
        return list(_primitive.bind(*(vary(x, axes) for x in operands), request=request))
    return [vary(result, axes) for result in _bind_each_shard(request, *operands)]


@partial(jax.jit, static_argnums=0)
def _bind_each_shard(request: Request, *operands: Array) -> Sequence[Array]:
    partitioner = Partitioner(Spec.of(request.op, request.layouts(operands)))

    def local(op: Op, arrays: Mapping[str, Array]) -> Any:
        return _primitive.bind(*arrays.values(), request=_for_part(request, op, arrays))

    return partitioner.on_explicit_mesh(local, operands)


def _abstract_eval(*avals: Any, request: Request) -> list[Array]:
    """Results are replicated over a mesh's explicit axes, and vary as the operands do."""
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    results = request.op.results(request.layouts(avals)).values()
    return [replicated_like(model, layout.shape, layout.dtype.numpy) for layout in results]


def replicated_like(aval: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return aval.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


def _call(route: str, devices: Sequence[Device], request: Request, *operands: Array) -> list[Array]:
    site = Site(Spec.of(request.op, request.layouts(operands)), request.arch, request.algorithm)
    results = routes.call(route, site, gpus.expect(str(site), devices), operands)
    return [vary(result, varying_axes(operands)) for result in results]


def _lower(platform: str | None, context: Any, *values: Any, request: Request) -> Any:
    route = request.route if platform else "pure_callback"
    call = partial(_call, route, gpus.of_lowering(context) if platform == "cuda" else [])

    def traced(*operands: Array) -> Sequence[Array]:
        # A callback inside custom_partitioning crashes, and so does a mesh that is not all Auto.
        several = getattr(context.module_context.axis_context, "num_devices", 1) > 1
        meshes = [jax.typeof(x).sharding.mesh for x in operands]
        auto = not any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes)
        if not (several and auto and route == "ffi"):
            return call(request, *operands)
        partitioner = Partitioner(Spec.of(request.op, request.layouts(operands)))
        return partitioner.on_auto_mesh(
            lambda op, arrays: call(_for_part(request, op, arrays), *arrays.values()), operands
        )

    return mlir.lower_fun(traced, multiple_results=True)(context, *values)


def _for_part(request: Request, op: Op, arrays: Mapping[str, Array]) -> Request:
    """A pinned algorithm belongs to the whole shape, not to a shard or a batch."""
    return replace(request, op=op, names=tuple(arrays), algorithm=None)


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, request: Request
) -> tuple[list[Array], list[int | None]]:
    mapped = {
        name: jnp.moveaxis(x, axis, 0)
        for name, x, axis in zip(request.names, operands, axes, strict=True)
        if axis is not None
    }
    arrays = dict(zip(request.names, operands, strict=True))
    if not mapped:
        results = _bind(request, operands)
        return results, [None] * len(results)
    if "seed" in arrays and "seed" not in mapped:
        seeds = arrays["seed"][None]
        mapped["seed"] = folded(seeds, jnp.arange(axis_data.size)[:, None])
    one = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in mapped.items()}
    rule = request.op.with_batch_axis(layouts_of(arrays | one), set(mapped))
    if rule is None:
        request = replace(
            request, is_batch_entry=request.is_batch_entry or {"lhs", "rhs"} <= {*one}
        )
        # A loop cannot run over an axis that is sharded explicitly.
        mapped = {name: _with_first_axis(x, None) for name, x in mapped.items()}
        results = jax.lax.map(lambda part: _bind(request, [*(arrays | part).values()]), mapped)
        sharded = [_with_first_axis(x, axis_data.explicit_mesh_axis) for x in results]
        return sharded, [0] * len(results)
    for name, axis in rule.input_axes.items():
        x = mapped[name] if name in mapped else jax.lax.broadcast(arrays[name], (axis_data.size,))
        arrays[name] = jnp.moveaxis(x, 0, axis)
    results = _bind(_for_part(request, rule.op, arrays), [*arrays.values()])
    return results, [rule.output_axis] * len(results)


def _with_first_axis(x: Array, mesh_axes: Any) -> Array:
    sharding = jax.typeof(x).sharding
    first, *rest = sharding.spec
    if first == mesh_axes:
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(x, PartitionSpec(mesh_axes, *rest))


def _refuse_derivative(*_: Any, request: Request) -> None:
    raise TypeError(
        f"te_runtime's {request.op.kind} has no derivative; use the differentiable functions in "
        "te_runtime.jax, wrap it in jax.custom_vjp, or stop the gradient"
    )


def define(name: str, batch: Callable[..., Any], jvp: Callable[..., Any]) -> Primitive:
    made = Primitive(name)
    made.multiple_results = True
    made.def_impl(partial(xla.apply_primitive, made))
    batching.fancy_primitive_batchers[made], ad.primitive_jvps[made] = batch, jvp
    return made


_primitive = define("te_runtime", _batch, _refuse_derivative)
_primitive.def_abstract_eval(_abstract_eval)
private.prim_requires_devices_during_lowering.add(_primitive)
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(_primitive, partial(_lower, _platform), platform=_platform)

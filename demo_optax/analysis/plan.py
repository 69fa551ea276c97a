"""What an optimizer will send and hold, from shapes alone."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.extend import core
from jax.sharding import AbstractMesh

from demo_optax import _axis, _checks, _shards, _specs
from demo_optax.analysis.report import Collective, Traffic, table
from demo_optax.workers.distribute import Distributed, Distributor

_KINDS = {
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "ppermute": "collective-permute",
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The cost of one step for one worker, all its devices together. It prints as a table.

    Attributes:
        workers: The number of workers.
        parameters: The number of parameters.
        state_bytes: The size of one worker's optimizer state, each replica counted once.
        upload: The bytes that a worker contributes to a compressed exchange.
        download: The bytes that reach it in that exchange.
        dense_upload: The size of a bfloat16 gradient.
        dense_download: What reaches a worker in a ring all-reduce of that gradient.
        break_even_workers: The worker count at which an all-gather's download catches up with the
            all-reduce's, or None if the download does not grow with the workers.
        traffic: The collectives of every branch.
    """

    workers: int
    parameters: int
    state_bytes: int
    upload: int
    download: int
    dense_upload: int
    dense_download: int
    break_even_workers: int | None
    traffic: Traffic

    def __repr__(self) -> str:
        paths = self.traffic.branches
        last = [path for path in paths if not any(p.startswith(f"{path}/") for p in paths)]
        steps = {path: self.traffic.select(branch=path) for path in last} or {"each": self.traffic}
        rows = [(name, step.bytes, step.received) for name, step in steps.items()]
        rows.append(("bfloat16 all-reduce", self.dense_upload, self.dense_download))
        lines = [
            f"{self.parameters:,} parameters, {self.workers:,} workers, "
            f"{self.state_bytes:,} bytes of state each",
            table(("step", "upload", "download"), rows),
        ]
        if self.break_even_workers is not None:
            lines.append(f"The downloads break even at {self.break_even_workers:,} workers.")
        return "\n".join(lines)


def plan(
    tx: optax.GradientTransformation, params: optax.Params, axis_name: str, workers: int
) -> Plan:
    """Predicts a step's bytes and the state's size by tracing `tx`. It needs no devices.

    Args:
        tx: A transformation over `axis_name`. If it comes from `distribute`, each worker is sharded
            as it is there. An `AbstractMesh` will do for that.
        params: The parameters, or `jax.ShapeDtypeStruct`s like them.
        axis_name: The axis of the workers.
        workers: The number of workers to plan for.

    Returns:
        A `Plan`.

    Examples:
        >>> import jax, demo_optax as dx
        >>> params = {"w": jax.ShapeDtypeStruct((1024, 4096), "float32")}
        >>> dx.plan(dx.demo(1e-3, top_k=8, axis_name="dp"), params, "dp", 8)
        4,194,304 parameters, 8 workers, 16,777,291 bytes of state each
        step                    upload    download
        each                    28,672     200,704
        bfloat16 all-reduce  8,388,608  14,680,064
        The downloads break even at 585 workers.
    """
    _checks.size("workers", workers)
    distributor = _distributor(tx, params, axis_name, workers)
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    grads = jax.tree.map(lambda p: p.update(shape=(workers, *p.shape)), params)
    layout = distributor.layout(params)
    # The ambient mesh may have another size, and only an empty one can replace it.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), distributor.in_mesh():
        traced = jax.make_jaxpr(distributor.update)(
            grads, layout.state, params, **distributor.example_extra_args
        )
    with _shards.inside(layout.worker):
        pieces = {split.shape: math.prod(split.pieces) for split in _shards.splits(params)}
    tracer = _Tracer(distributor, pieces)
    collectives = tuple(tracer.walk(traced.jaxpr, ()))
    traffic = Traffic(collectives, tuple(dict.fromkeys(tracer.branches)), (axis_name,))

    compressed = any(path.endswith("onebit") for path in traffic.branches)
    step = traffic.select(branch="onebit") if compressed else traffic
    parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
    dense = Collective("all-reduce", (axis_name,), workers, 2 * parameters)
    # A gather that follows an all-to-all is a reduction's second half, and does not grow.
    gathered = (
        0 if step.select(kind="all-to-all").collectives else step.select(kind="all-gather").bytes
    )
    state = zip(jax.tree.leaves(layout.state), layout.per_worker, strict=True)
    return Plan(
        workers=workers,
        parameters=parameters,
        state_bytes=sum(_bytes(leaf) // (workers if own else 1) for leaf, own in state),
        upload=step.bytes,
        download=step.received,
        dense_upload=dense.bytes,
        dense_download=dense.received,
        break_even_workers=2 * dense.bytes // gathered if gathered else None,
        traffic=traffic,
    )


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize


def _distributor(tx: Any, params: optax.Params, axis_name: str, workers: int) -> Distributor:
    if not isinstance(tx, Distributed):
        mesh = AbstractMesh((workers,), (axis_name,))
        return Distributor(optax.with_extra_args_support(tx), mesh, axis_name, None, {})
    given = tx.distributor
    if axis_name != given.axis_name:
        raise ValueError(f"axis_name is {axis_name!r}, but tx is over {given.axis_name!r}.")
    sizes = dict(given.mesh.shape) | {axis_name: workers}
    splits = _specs.param_splits(params, given.mesh, axis_name, given.param_specs)
    specs = jax.tree.unflatten(jax.tree.structure(params), map(_shards.spec, splits.values()))
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return dataclasses.replace(given, mesh=mesh, param_specs=specs)


@dataclasses.dataclass
class _Tracer:
    distributor: Distributor
    pieces: dict[tuple[int, ...], int]
    branches: list[str] = dataclasses.field(default_factory=list)

    def walk(self, jaxpr: core.Jaxpr, path: tuple[str, ...]) -> Iterator[Collective]:
        axis, workers = self.distributor.axis_name, self.distributor.workers
        devices = math.prod(self.distributor.inner_axes.values())
        for equation in jaxpr.eqns:
            inner = (*path, *_axis.branch_names(str(equation.source_info.name_stack)))
            self.branches += ["/".join(inner)] if inner else []
            kind = _KINDS.get(equation.primitive.name)
            axes = equation.params.get("axes", equation.params.get("axis_name"))
            if kind and axis in jax.tree.leaves(axes):
                # Payloads are already one device's. A whole gradient is split like its parameter.
                size = sum(
                    _bytes(v.aval) * devices // self._shards_of(v.aval) for v in equation.invars
                )
                yield Collective(kind, (axis,), workers, size, "/".join(inner))
            for called in core.jaxprs_in_params(equation.params):
                yield from self.walk(called, inner)

    def _shards_of(self, array: Any) -> int:
        return 1 if array.dtype == "uint8" else self.pieces.get(array.shape, 1)

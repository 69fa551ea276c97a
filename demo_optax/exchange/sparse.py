"""DeMo's average: the largest coefficients of each worker's momentum, in one packed gather."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax import hooks
from demo_optax._base import _checks, _trees
from demo_optax._base._types import Json
from demo_optax._layout import _record
from demo_optax._layout._shards import Layout, Split
from demo_optax.exchange import _buckets, _relayout
from demo_optax.exchange.protocol import Exchange, Leaves, Payload, Round
from demo_optax.kernels.tiles import bases, coefficients, quantize, slabs
from demo_optax.kernels.tiles.coefficients import Code, Message
from demo_optax.kernels.tiles.tiling import ChunkSize, Tiling, choose

_STORED = (
    "decay",
    "top_k",
    "chunk_size",
    "alpha",
    "basis",
    "value_bits",
    "average",
    "seed",
    "selection",
)


class ScaleByDemoState(NamedTuple):
    """State of `Sparse`, and so of `scale_by_demo`.

    Attributes:
        count: The number of updates so far.
        residual: This worker's momentum M. Each leaf has shape (*grid of tiles, entries a tile),
            and holds DCT coefficients if the basis is the DCT, else the tiles themselves.
        energy: Sums of squares of the coefficients last kept, before and after the subtraction.
        layout: How `residual` is tiled and sharded.
    """

    count: jax.Array  # type: ignore[assignment]
    residual: optax.Updates
    energy: jax.Array
    layout: _record.Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sparse(Exchange):
    """The exchange of `scale_by_demo`, which describes it and its arguments."""

    decay: jax.typing.ArrayLike = 0.999
    top_k: int = 32
    chunk_size: ChunkSize = 64
    alpha: jax.typing.ArrayLike = 1.0
    basis: str = "dct"
    value_bits: int = 16
    average: str = "senders"
    seed: int = 0
    selection: str = "largest"

    moves = ("gather",)
    stored_as = ("Sparse", _STORED)
    _takes_sign = False

    def __post_init__(self) -> None:
        _checks.number("decay", self.decay, 0, 1, "[]")
        _checks.number("alpha", self.alpha, 0, 1, "[]")
        _checks.size("top_k", self.top_k)
        if not callable(self.chunk_size):
            _checks.size("chunk_size", self.chunk_size)
        _checks.choice("basis", self.basis, bases.NAMES)
        _checks.choice("value_bits", self.value_bits, quantize.VALUE_BITS)
        _checks.choice("average", self.average, ("senders", "workers"))
        _checks.integer("seed", self.seed, minimum=0)
        _checks.number("seed", self.seed, 0, 2**32)
        _checks.choice("selection", self.selection, ("largest", "groups"))

    def tile_shape(self, position: int, split: Split) -> tuple[int, ...]:
        return choose(split.shape, split.shard_shape, self.chunk_size).tile

    def _tilings(self, layout: Layout) -> list[Tiling]:
        return [choose(s.shape, s.shard_shape, self.chunk_size) for s in layout.splits]

    def _buckets(
        self, layout: Layout, count: jax.Array
    ) -> list[tuple[_buckets.Bucket, Code, bases.Basis]]:
        shardings = [frozenset(sum(split.axes, ())) for split in layout.splits]
        groups = _buckets.group(self._tilings(layout), shardings)
        codes = [
            Code(entries, min(self.top_k, entries), self.value_bits, self.selection == "groups")
            for entries in (group.tiling.entries for group in groups)
        ]
        seed = jnp.asarray(self.seed, jnp.uint32)
        matrices = bases.make(self.basis, (group.tiling.sides for group in groups), seed, count)
        return list(zip(groups, codes, matrices, strict=True))

    def init(self, params: Leaves, layout: Layout) -> ScaleByDemoState:
        tilings = self._tilings(layout)
        pairs = zip(layout.splits, tilings, strict=True)
        record = {
            "domain": "dct" if self.basis == "dct" else "identity",
            "leaves": [(split.pieces, t.shape, t.tile, t.sides) for split, t in pairs],
        }
        return ScaleByDemoState(
            count=jnp.zeros((), jnp.int32),
            residual=[jnp.zeros((*t.grid, t.entries), jnp.float32) for t in tilings],
            energy=jnp.zeros(2, jnp.float32),
            layout=_record.make(record),
        )

    def send(
        self, tree: Leaves, state: ScaleByDemoState, layout: Layout, round: Round
    ) -> tuple[Payload, ScaleByDemoState]:
        residual = dict(enumerate(state.residual))
        messages = []
        codes = []
        energies: dict[Hashable, tuple[Split, jax.Array]] = {}
        for bucket, code, basis in self._buckets(layout, state.count):
            left, message, energy = _encode(
                bucket.join(tree),
                bucket.join_tiles(state.residual),
                basis,
                *_trees.float32((self.decay, self.alpha)),
                tiling=bucket.tiling,
                code=code,
                fixed_basis=self.basis != "random",
            )
            residual |= bucket.split_tiles(left)
            messages.append(message)
            codes.append(code)
            split, total = energies.get(bucket.kind, (layout.splits[bucket.members[0]], 0))
            energies[bucket.kind] = split, total + energy
        energy = sum((split.total(x) for split, x in energies.values()), jnp.zeros(2, jnp.float32))
        with jax.named_scope("demo_exchange"):
            payload = coefficients.pack(messages, codes)
        return payload, state._replace(residual=list(residual.values()), energy=energy)

    def receive(
        self, inbox: Payload, state: ScaleByDemoState, layout: Layout, round: Round
    ) -> tuple[Leaves, ScaleByDemoState]:
        found = self._buckets(layout, state.count)
        with jax.named_scope("demo_exchange"):
            received = coefficients.unpack(inbox, [(b.tiling.count, code) for b, code, _ in found])
        means: dict[int, jax.Array] = {}
        rule = {"by_senders": self.average == "senders", "sign": self._takes_sign}
        for (bucket, code, basis), messages in zip(found, received, strict=True):
            with jax.named_scope("demo_decode"):
                indices, values = code.read(messages)
                mean = coefficients.mean(
                    indices, values, round.weights, basis, bucket.tiling, **rule
                )
                means |= bucket.split(mean)
        # Empty leaves are in no bucket.
        shapes = enumerate(split.shard_shape for split in layout.splits)
        leaves = [means[i] if i in means else jnp.zeros(shape, jnp.float32) for i, shape in shapes]
        return leaves, state._replace(count=optax.safe_increment(state.count))


class SparseSign(Sparse):
    """Gives the sign of the mean, and never holds the mean itself in memory."""

    _takes_sign = True


_NUMBERS = ["decay", "alpha", "seed"]
_SETTINGS = [field.name for field in dataclasses.fields(Sparse) if field.name not in _NUMBERS]
for _class in (Sparse, SparseSign):
    jax.tree_util.register_dataclass(_class, _NUMBERS, _SETTINGS)


@functools.partial(jax.jit, static_argnames=("tiling", "code", "fixed_basis"))
def _encode(
    grad: jax.Array,
    residual: jax.Array,
    basis: bases.Basis,
    decay: jax.Array,
    alpha: jax.Array,
    *,
    tiling: Tiling,
    code: Code,
    fixed_basis: bool,
) -> tuple[jax.Array, Message, jax.Array]:
    """One bucket's new residual, its message, and the energy of the kept coefficients."""

    def accumulate_and_select(
        old: jax.Array, tiles: jax.Array
    ) -> tuple[jax.Array, tuple[Message, jax.Array]]:
        with jax.named_scope("demo_transform"):
            if fixed_basis:
                # The transform is linear, so M can stay in the transform domain.
                momentum = decay * old + bases.forward(tiles, basis)
            else:
                momentum = bases.forward(decay * old + tiles, basis)
        with jax.named_scope("demo_select"):
            return momentum, code.write(momentum)

    momentum, (message, kept) = slabs.update(accumulate_and_select, tiling, residual, grad)
    with jax.named_scope("demo_subtract"):
        indices, sent = code.read(message)
        momentum = coefficients.add_at(momentum, indices, -alpha * sent)
    energy = jnp.stack([jnp.sum(kept**2), jnp.sum((kept - alpha * sent) ** 2)])
    return momentum if fixed_basis else bases.inverse(momentum, basis), message, energy


@hooks.metrics.register(ScaleByDemoState)
def _metrics(state: ScaleByDemoState) -> dict[str, jax.Array]:
    """The share of the energy that was sent, and the norm of what was not."""
    residual = _trees.squared_norm(state.residual)
    kept = jnp.sum(state.energy[..., 0])
    left = jnp.sum(state.energy[..., 1])
    before = residual - left + kept
    return {
        "demo/energy_sent": kept / jnp.where(before > 0, before, 1),
        "demo/residual_norm": jnp.sqrt(residual / state.energy[..., 0].size),
    }


@hooks.resize.register(ScaleByDemoState)
def _resize(fresh: ScaleByDemoState, old: ScaleByDemoState) -> ScaleByDemoState:
    """The old residual, cut into the fresh layout's tiles."""
    before = _record.read(old.layout)
    after = _record.read(fresh.layout)
    if before == after:
        return old
    shapes = (list(map(_relayout.demo_shape, layout["leaves"])) for layout in (before, after))
    _relayout.check_shapes("residual", fresh.residual, *shapes)
    workers = old.energy.shape[:-1]

    def retile(residual: np.ndarray, source: Json, target: Json) -> np.ndarray:
        rows = residual if workers else residual[None]
        rows = rows if workers == fresh.energy.shape[:-1] else rows.mean(axis=0, keepdims=True)
        dense = (_relayout.demo_to_dense(row, source, before["domain"]) for row in rows)
        rows = np.stack([_relayout.demo_from_dense(x, target, after["domain"]) for x in dense])
        return np.broadcast_to(rows, workers + rows.shape[1:]) if workers else rows[0]

    retiled = map(retile, jax.tree.leaves(old.residual), before["leaves"], after["leaves"])
    return old._replace(residual=_trees.refill(old.residual, retiled), layout=fresh.layout)

"""A round's equations on a large model, one leaf at a time. The payload's bytes stay the same.

Leaves of one kind share their programs. Only a leaf's codes are gathered, and only packing spans
the leaves.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _host, _trees
from demo_optax._base._types import ArrayOrShape, Leaves, Scalar
from demo_optax._layout import _specs
from demo_optax._layout._shards import Layout
from demo_optax.compression import packing
from demo_optax.optimizers import _local_recipe
from demo_optax.rounds import codec, equations
from demo_optax.rounds.equations import Recipe, Shared
from demo_optax.sites import _format
from demo_optax.sites._proposal import Terms
from demo_optax.sites._runner import Runner
from demo_optax.sites._whole import Group, Numbers, Traced, Whole, traced_numbers, weights_of

# Up to this many weights, one program is quicker and its temporaries do not matter.
MOST_AT_ONCE = 2**22


class Inbox(NamedTuple):
    """Packed payloads, and where one part's fields begin in them.

    Attributes:
        planes: For each width in bits, [senders, bits, bytes].
        starts: For each field, as `packing.unpack_window` takes it.
    """

    planes: dict[int, jax.Array]
    starts: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class TracedPart:
    """Its trees are lists of the part's leaves."""

    traced: Traced
    fields: Sequence[packing.Field]

    def land(
        self, shared: Shared, number: jax.Array, inbox: Inbox, weights: jax.Array, numbers: Numbers
    ) -> Shared:
        everyone = Group(number, self._unpack(inbox, len(weights)), weights)
        return self.traced.land(shared, number, [everyone], numbers)

    def products(
        self, progress: Leaves, number: jax.Array, inbox: Inbox
    ) -> tuple[jax.Array, jax.Array]:
        senders = len(next(iter(inbox.planes.values())))
        return self.traced.products(progress, number, self._unpack(inbox, senders))

    def settle(self, progress: Leaves, number: jax.Array, inbox: Inbox, age: Scalar) -> Leaves:
        return self.traced.settle(progress, number, [x[0] for x in self._unpack(inbox, 1)], age)

    def _unpack(self, inbox: Inbox, senders: int) -> Leaves:
        return [
            packing.unpack_window(inbox.planes[bits], start, shape)
            if bits
            else jnp.zeros((senders, *shape), jnp.uint8)
            for (shape, bits), start in zip(self.fields, inbox.starts, strict=True)
        ]


class InParts(Whole):
    """For a recipe that has `parts`. Its temporaries are about two shards of the largest leaf."""

    def __init__(self, recipe: Recipe, layout: Layout, runner: Runner, donate: bool) -> None:
        super().__init__(recipe, layout, runner, donate)
        assert recipe.parts is not None
        self.parts = recipe.parts(layout)
        fields = [field for part in self.parts for field in part.fields]
        shapes, widths = [shape for shape, _ in fields], [bits for _, bits in fields]
        self.sections = packing.sections(shapes, widths)
        self.pack = functools.partial(packing.pack_fields, widths=widths)
        ends = np.cumsum([len(part.fields) for part in self.parts])
        self.starts = np.split(packing.window_starts(shapes, widths), ends[:-1])
        self._traced: dict[Hashable, TracedPart] = {}
        self._outer_shapes: dict[TracedPart, optax.OptState] = {}

    def traced_part(self, part: equations.Part, leaves: Sequence[ArrayOrShape]) -> TracedPart:
        splits = tuple(self.traced.layout.splits[i] for i in part.positions)
        layout = Layout(1, splits, stored=tuple(map(_specs.known_axes, leaves)))
        if (part.kind, layout) not in self._traced:
            self._traced[part.kind, layout] = TracedPart(Traced(part.recipe, layout), part.fields)
        return self._traced[part.kind, layout]

    def encode(self, progress: optax.Updates, number: int) -> tuple[bytes, float]:
        leaves, fields, norms = jax.tree.leaves(progress), [], []
        for part in self.parts:
            own = [leaves[i] for i in part.positions]
            encode = self.traced_part(part, own).traced.encode
            codes, norm = self.runner.run(encode, None, own, np.int32(number))
            fields += codes
            norms.append(norm)
        payload = self.runner.fetch(self.pack, fields).tobytes()
        return payload, math.hypot(*map(_host.fetch, norms))

    def products(
        self, progress: optax.Updates, number: int, payloads: list[bytes]
    ) -> tuple[np.ndarray, float]:
        leaves, found = jax.tree.leaves(progress), []
        senders = codec.padded_senders(len(payloads))
        planes = self._planes(payloads, senders, leaves[self.parts[0].positions[0]])
        for part, starts in zip(self.parts, self.starts, strict=True):
            own = [leaves[i] for i in part.positions]
            products = self.traced_part(part, own).products
            found.append(self.runner.fetch(products, own, np.int32(number), Inbox(planes, starts)))
        return np.sum([x for x, _ in found], axis=0)[: len(payloads)], sum(x for _, x in found)

    def land(
        self,
        shared: Shared,
        number: int,
        payloads: list[bytes],
        shares: Sequence[float],
        numbers: Numbers | None = None,
    ) -> Shared:
        weights, (x, outer, rounds) = weights_of(shares), map(jax.tree.leaves, shared)
        planes = self._planes(payloads, len(weights), x[self.parts[0].positions[0]])
        for part, starts in zip(self.parts, self.starts, strict=True):
            own = [x[i] for i in part.positions]
            traced = self.traced_part(part, own)
            if traced not in self._outer_shapes:
                self._outer_shapes[traced] = jax.eval_shape(part.recipe.outer.init, own)
            state = [outer[i] for i in part.positions if outer]
            before = Shared(
                own, _trees.refill(self._outer_shapes[traced], state), shared.rounds.copy()
            )
            args = (np.int32(number), Inbox(planes, starts), weights, traced_numbers(numbers))
            after = self.runner.run(traced.land, before, before, *args, donate=self.donate)
            # Or several parts' states could be on their way to the host at once.
            jax.block_until_ready(after.outer)
            _put(x, part.positions, after.weights)
            _put(outer, part.positions, jax.tree.leaves(after.outer))
            rounds = [after.rounds]
        return _trees.refill(shared, [*x, *outer, *rounds])

    def settle(
        self, progress: optax.Updates, number: int, payload: bytes, age: int
    ) -> optax.Updates:
        leaves = jax.tree.leaves(progress)
        planes = self._planes([payload], 1, leaves[self.parts[0].positions[0]])
        for part, starts in zip(self.parts, self.starts, strict=True):
            own = [leaves[i] for i in part.positions]
            args = (own, np.int32(number), Inbox(planes, starts), np.float32(age))
            settle = self.traced_part(part, own).settle
            _put(leaves, part.positions, self.runner.run(settle, own, *args, donate=self.donate))
        return _trees.refill(progress, leaves)

    def _planes(
        self, payloads: list[bytes], senders: int, beside: jax.Array
    ) -> dict[int, jax.Array]:
        """On all the devices that `beside` lies on, once for all parts."""
        planes, start = {}, _format.HEADER_BYTES
        for bits, size in self.sections.items():
            rows = np.zeros((senders, size), np.uint8)
            for row, payload in zip(rows, payloads, strict=False):
                row[:] = np.frombuffer(payload, np.uint8, size, start)
            planes[bits] = _host.replicate(rows.reshape(senders, bits, -1), beside)
            start += size
        return planes


def _put(leaves: Leaves, positions: Sequence[int], new: Leaves) -> None:
    for position, leaf in zip(positions, new, strict=False):
        leaves[position] = leaf


class Programs:
    """A site's programs for each `top_k` that its run has had. 0 stands for the recipe's own."""

    def __init__(self, recipe: Recipe, layout: Layout, donate: bool) -> None:
        self.recipe, self.layout, self.donate, self.runner = recipe, layout, donate, Runner()
        self._made: dict[int, Whole] = {}

    def __getitem__(self, top_k: int) -> Whole:
        if top_k not in self._made:
            recipe, blueprint = self.recipe, _local_recipe.of(self.recipe)
            if top_k and blueprint:
                recipe = dataclasses.replace(blueprint, top_k=top_k).recipe()
            large = sum(math.prod(split.shape) for split in self.layout.splits) > MOST_AT_ONCE
            kind = InParts if large and recipe.parts else Whole
            self._made[top_k] = kind(recipe, self.layout, self.runner, self.donate)
        return self._made[top_k]

    def terms(self, shared_bytes: int, numbers: Callable[[int], dict[str, float]]) -> Terms:
        return Terms(
            timing=self.recipe.timing,
            payload_bytes=lambda top_k: self[top_k].payload_bytes,
            shared_bytes=shared_bytes,
            norm=lambda payload, top_k: self[top_k].norm(payload),
            decay=float(np.asarray(self.recipe.decay)),
            numbers=numbers,
        )

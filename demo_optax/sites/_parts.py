"""A round's equations on a large model, one leaf at a time. The payload's bytes stay the same.

Leaves of one kind share their programs. Only a leaf's codes are gathered, and only packing spans
the leaves.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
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
from demo_optax.rounds import equations
from demo_optax.rounds.equations import Recipe, Shared
from demo_optax.sites import _format
from demo_optax.sites._runner import Runner
from demo_optax.sites._whole import Traced, Whole, weights_of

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

    def land(self, shared: Shared, number: jax.Array, inbox: Inbox, weights: jax.Array) -> Shared:
        return self.traced.land(shared, number, self._unpack(inbox, len(weights)), weights)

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

    def traced_part(self, part: equations.Part, leaves: Sequence[ArrayOrShape]) -> TracedPart:
        splits = tuple(self.traced.layout.splits[i] for i in part.positions)
        layout = Layout(1, splits, stored=tuple(map(_specs.known_axes, leaves)))
        if (part.kind, layout) not in self._traced:
            self._traced[part.kind, layout] = TracedPart(Traced(part.recipe, layout), part.fields)
        return self._traced[part.kind, layout]

    def encode(self, progress: optax.Updates, number: int) -> bytes:
        leaves, fields = jax.tree.leaves(progress), []
        for part in self.parts:
            own = [leaves[i] for i in part.positions]
            encode = self.traced_part(part, own).traced.encode
            fields += self.runner.run(encode, None, own, np.int32(number))
        return self.runner.fetch(self.pack, fields).tobytes()

    def land(self, shared: Shared, number: int, payloads: list[bytes], steps: list[int]) -> Shared:
        weights, (x, outer, rounds) = weights_of(steps), map(jax.tree.leaves, shared)
        planes = self._planes(payloads, len(weights), x[self.parts[0].positions[0]])
        for part, starts in zip(self.parts, self.starts, strict=True):
            own = [x[i] for i in part.positions]
            state = [outer[i] for i in part.positions if outer]
            state = _trees.refill(jax.eval_shape(part.recipe.outer.init, own), state)
            before = Shared(own, state, shared.rounds.copy())
            args = (before, np.int32(number), Inbox(planes, starts), weights)
            land = self.traced_part(part, own).land
            after = self.runner.run(land, before, *args, donate=self.donate)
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


def choose(recipe: Recipe, layout: Layout, runner: Runner, donate: bool) -> Whole:
    large = sum(math.prod(split.shape) for split in layout.splits) > MOST_AT_ONCE
    return (InParts if large and recipe.parts else Whole)(recipe, layout, runner, donate)

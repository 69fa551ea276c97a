"""Small leaves of one shape as a single array, so that a program does not grow with each."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from demo_optax._base import _trees
from demo_optax._base._types import PyTree, Tree
from demo_optax._layout import _shards
from demo_optax.kernels import fusion

# Stacking leaves copies them, which only pays while they are small.
SMALL = 2**18


@dataclasses.dataclass(frozen=True)
class Stack(_shards.Split):
    """The split of an array whose leading axis runs over the leaves at these positions."""

    members: tuple[int, ...]

    @property
    def leaf(self) -> _shards.Split:
        return _shards.Split(self.shape[1:], self.axes[1:], self.pieces[1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """A tree like the parameters, as stacks. A leaf that is large or unique is a stack of one."""

    arrays: list[jax.Array]
    layout: _shards.Layout = dataclasses.field(metadata={"static": True})

    @property
    def members(self) -> list[list[int]]:
        return [list(split.members) for split in self.layout.splits if isinstance(split, Stack)]

    @property
    def leaf_splits(self) -> list[_shards.Split]:
        return leaf_splits(self.layout)

    def alike(self, tree: PyTree) -> "Stacked":
        """Stacks another tree with a leaf for each parameter."""
        leaves = jax.tree.leaves(tree)
        return Stacked([join([leaves[i] for i in m]) for m in self.members], self.layout)

    def unstack(self, like: Tree) -> Tree:
        leaves: dict[int, jax.Array] = {}
        for members, array in zip(self.members, self.arrays, strict=True):
            leaves.update(zip(members, unstack(array), strict=True))
        return _trees.refill(like, [leaves[i] for i in range(len(leaves))])

    def reduce(self, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """A vector with the scalar `fn(leaf)` of each leaf, in their order."""
        values = [jax.vmap(fn)(array) for array in self.arrays]
        order = np.argsort(sum(self.members, [])).astype(np.int32)
        return jnp.concatenate([jnp.zeros(0, jnp.float32), *values])[order]

    def spread(self, vector: jax.Array) -> "Stacked":
        """A scalar for each leaf, in shapes that broadcast against these."""
        pairs = zip(self.members, self.arrays, strict=True)
        parts = [vector[np.array(m, np.int32)].reshape(-1, *[1] * (x.ndim - 1)) for m, x in pairs]
        return Stacked(parts, self.layout)


def members(position: int, split: _shards.Split) -> dict[int, _shards.Split]:
    """The leaves that an array stands for, by their positions in the tree."""
    return (
        dict.fromkeys(split.members, split.leaf) if isinstance(split, Stack) else {position: split}
    )


def leaf_splits(layout: _shards.Layout) -> list[_shards.Split]:
    """The split of each leaf, whether or not they are stacked."""
    found = {j: leaf for i, s in enumerate(layout.splits) for j, leaf in members(i, s).items()}
    return [found[i] for i in range(len(found))]


def group(layout: _shards.Layout, kinds: Sequence[Hashable]) -> tuple[Stack, ...]:
    """Stacks for all leaves. Small ones share a stack if they have one split and kind."""
    groups: dict[Hashable, list[int]] = {}
    for i, (split, kind) in enumerate(zip(layout.splits, kinds, strict=True)):
        joins = 0 < math.prod(split.shard_shape) <= SMALL
        groups.setdefault((split, kind) if joins else i, []).append(i)
    return tuple(
        Stack((len(members), *s.shape), ((), *s.axes), (1, *s.pieces), tuple(members))
        for members in groups.values()
        for s in [layout.splits[members[0]]]
    )


def stack(tree: PyTree, layout: _shards.Layout, kinds: Sequence[Hashable] = ()) -> Stacked:
    types = list(itertools.zip_longest(map(jax.typeof, jax.tree.leaves(tree)), kinds))
    return Stacked([], dataclasses.replace(layout, splits=group(layout, types))).alike(tree)


def join(leaves: list[jax.Array]) -> jax.Array:
    return jnp.asarray(leaves[0])[None] if len(leaves) == 1 else _concatenate(leaves)


@jax.jit
def _concatenate(leaves: list[jax.Array]) -> jax.Array:
    return fusion.unfused(jnp.concatenate(fusion.unfused([leaf[None] for leaf in leaves])))


@jax.jit
def unstack(array: jax.Array) -> list[jax.Array]:
    return [part.squeeze(0) for part in fusion.cut(array, [1] * len(array))]

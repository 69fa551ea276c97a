"""Telling a model's kernels from its embeddings and vectors, and its layers from each other.

The evidence is each leaf's path and shape, its neighbours', and Flax's names for its axes. Where
none speaks, the last two axes are a matrix's, so that nothing spans the others.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _checks, _trees
from demo_optax._base._types import TreeOption
from demo_optax._layout import _shards
from demo_optax._layout._labels import Labels
from demo_optax.compression.matrices import View
from demo_optax.optimizers import _muon

Axes = tuple[int, ...]


def _finder(pattern: str) -> Callable[..., bool]:
    compiled = re.compile(pattern, re.IGNORECASE)
    return lambda *words: any(map(compiled.search, words))


_is_stack_axis = _finder(r"^(layers?|stages?|exp|experts?|stack)$")
_is_bias = _finder(r"(^|_)bias$|^(beta|offset|shift)$")
_is_scale = _finder(r"^(scale|gamma)$|norm$")
_is_norm = _finder(r"norm|^ln(_|\d|$)")
_is_embedding = _finder(r"embed|^w[tp]e$")
_is_projection = _finder(r"^(query|key|value|q|k|v|kv|qkv)(_proj|_einsum)?$")
_is_attention = _finder(r"att(n|ention)")
_is_experts = _finder(r"expert|moe")
_is_convolution = _finder(r"conv")
_LORA = re.compile(r"(.*lora_?)[ab]", re.IGNORECASE)
_WIDEST_WINDOW = 7


class Part(NamedTuple):
    """A leaf's matrices or vectors, and what shapes their steps.

    "muon" orthogonalises each matrix, "rows" divides each row by the usual size of its gradient,
    and "plain" leaves the direction alone.
    """

    view: View
    rule: Literal["muon", "rows", "plain"]


@dataclasses.dataclass(eq=False)
class _Leaf:
    """`axes` are those that are not known to count layers or experts."""

    name: _trees.Names
    whole_shape: tuple[int, ...]
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.whole_shape[axis] for axis in self.axes)

    @property
    def word(self) -> str:
        return self.name[-1] if self.name else ""

    @property
    def is_scale(self) -> bool:
        return _is_scale(self.word) or (self.word == "weight" and _is_norm(*self.name[-2:]))

    @property
    def is_vector(self) -> bool:
        return self.is_scale or _is_bias(self.word) or sum(n > 1 for n in self.shape) < 2

    def view(self, rows: Axes, columns: Axes) -> View:
        return View.of(len(self.whole_shape), rows, columns)


def _remove_scans(leaves: Sequence[_Leaf], depth: int = 0) -> None:
    """A norm's scale is a vector, so a further axis that all its neighbours share is a scan's."""
    while any(leaf.is_scale and len(leaf.axes) > 1 for leaf in leaves):
        sizes = {i: {leaf.shape[i : i + 1] for leaf in leaves} for i in (0, 1)}
        shared = [(min(size), i) for i, size in sizes.items() if len(size) == 1 and () not in size]
        if not shared:
            break
        # A model has fewer layers than features.
        _, position = min(shared)
        for leaf in leaves:
            leaf.axes = leaf.axes[:position] + leaf.axes[position + 1 :]
    for below in _grouped(leaves, lambda leaf: leaf.name[depth : depth + 1]).values():
        if len(below[0].name) > depth:
            _remove_scans(below, depth + 1)


def _grouped(
    leaves: Sequence[_Leaf], key: Callable[[_Leaf], _trees.Names]
) -> dict[_trees.Names, list[_Leaf]]:
    groups = collections.defaultdict(list)
    for leaf in leaves:
        groups[key(leaf)].append(leaf)
    return groups


def _lora_matrix(leaf: _Leaf, module: Sequence[_Leaf]) -> tuple[Axes, Axes] | None:
    """The two factors share their stack, and then meet in the axis of the rank."""
    stem = _LORA.fullmatch(leaf.word)
    pair = [x for x in module if stem and (m := _LORA.fullmatch(x.word)) and m[1] == stem[1]]
    if len(pair) != 2:
        return None
    a, b = (x.shape for x in sorted(pair, key=lambda x: x.word))
    for stack in reversed(range(min(len(a), len(b)) - 1)):
        if a[:stack] == b[:stack] and b[stack] == a[-1]:
            axes = leaf.axes[stack:]
            split = -1 if leaf.word[-1] in "aA" else 1
            return axes[:split], axes[split:]
    return None


def _matrix(leaf: _Leaf, module: Sequence[_Leaf], attention: bool) -> tuple[Axes, Axes]:
    """The axes of a kernel's rows and columns."""
    axes, shape = leaf.axes, leaf.shape
    if len(axes) == 2:
        return axes[:1], axes[1:]
    if found := _lora_matrix(leaf, module):
        return found
    biases = [x.shape for x in module if _is_bias(x.word)]
    bias = biases[0] if len(module) == 2 and biases else ()
    # Equinox puts a convolution's outputs first and its window last, and broadcasts its bias.
    if leaf.word == "weight":
        window = sum(n == 1 for n in bias[1:]) if bias else _window(shape)
        if 0 < window <= len(axes) - 2:
            return axes[-window - 2 : -window - 1], axes[-window - 1 :]
    elif not _is_experts(*leaf.name):
        if 0 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
            return axes[: -len(bias)], axes[-len(bias) :]
        if attention:
            # The model's width is the longest axis, and the heads lie beside it.
            width = axes[shape.index(max(shape))]
            others = tuple(a for a in (axes if width == axes[0] else axes[-3:]) if a != width)
            return (others, (width,)) if width == axes[-1] else ((width,), others)
        if _is_convolution(*leaf.name[-2:]) and len(bias) < 2:
            return axes[:-1], axes[-1:]
    return axes[-2:-1], axes[-1:]


def _window(shape: tuple[int, ...]) -> int:
    """How many of the last axes are short enough to be a convolution's window."""
    long = [i for i, size in enumerate(shape) if size > _WIDEST_WINDOW]
    return len(shape) - 1 - max([1, *long])


def _module_parts(module: Sequence[_Leaf], attention: bool) -> dict[_Leaf, Part]:
    parts, extra_stack = {}, []
    for leaf in module:
        if not leaf.is_vector:
            rows, columns = _matrix(leaf, module, attention)
            view = leaf.view(rows, columns)
            _, height, width = view.shape(leaf.whole_shape)
            table = _is_embedding(*leaf.name) and leaf.word != "kernel" and len(rows) == 1
            # Orthogonalising evens out the rows of a short table, but cannot do so for a long one.
            parts[leaf] = Part(view, "rows" if table and height > 2 * width else "muon")
            extra_stack.append(leaf.shape[: len(leaf.axes) - len(view.within)])
    for leaf in module:
        if leaf.is_vector:
            # A bias is stacked as its kernel is.
            stack = max((s for s in extra_stack if leaf.shape[:-1][: len(s)] == s), default=())
            parts[leaf] = Part(leaf.view((), leaf.axes[len(stack) :]), "plain")
    return parts


def _guess(leaves: list[_Leaf]) -> list[Part]:
    _remove_scans(leaves)
    projections = {leaf.name[:-2] for leaf in leaves if _is_projection(*leaf.name[-2:])}
    parts: dict[_Leaf, Part] = {}
    for name, module in _grouped(leaves, lambda leaf: leaf.name[:-1]).items():
        parts |= _module_parts(module, name[:-1] in projections or _is_attention(*name[-2:]))
    return [parts[leaf] for leaf in leaves]


def _named_stacks(params: optax.Params) -> dict[_trees.Names, Axes]:
    """The axes that Flax's metadata calls layers or experts."""
    found = {}
    for path, box in _trees.find(params, lambda node: bool(_trees.axis_names(node))):
        names = enumerate(_trees.axis_names(box))
        if axes := tuple(i for i, name in names if isinstance(name, str) and _is_stack_axis(name)):
            found[_trees.names(path)] = axes
    return found


def _read(params: optax.Params, labels: Labels) -> list[Part]:
    stacks, leaves = dict(labels), []
    for path, leaf in jax.tree.leaves_with_path(params):
        name, shape = _trees.param_name(path), jnp.shape(leaf)
        axes = tuple(a for a in range(len(shape)) if a not in stacks.get(name, ()))
        leaves.append(_Leaf(name, shape, axes))
    return _guess(leaves)


def labels_of(params: optax.Params, known: Labels = ()) -> Labels:
    """The metadata's axes of layers, and the `known` ones. Empty if the reading needs none."""
    _checks.arrays(params)
    found = dict(_shards.labels()) | dict(known) | _named_stacks(params)
    names = (_trees.param_name(path) for path, _ in jax.tree.leaves_with_path(params))
    labels = tuple((name, found[name]) for name in names if name in found)
    return labels if labels and _read(params, labels) != _read(params, ()) else ()


def read(params: optax.Params, dimensions: TreeOption = None, known: Labels = ()) -> list[Part]:
    """Each leaf's part. `dimensions` may say which leaves are Muon's, and how."""
    guesses = _read(params, labels_of(params, known))
    if dimensions is None or is_auto(dimensions):
        return guesses
    return [
        Part(view, "muon") if view else Part(own, "rows" if own.rows else "plain")
        for view, (own, _) in zip(_muon.views(params, dimensions), guesses, strict=True)
    ]


def is_auto(dimensions: TreeOption) -> bool:
    if isinstance(dimensions, str):
        _checks.choice("muon_weight_dimension_numbers", dimensions, ("auto",))
    return isinstance(dimensions, str)

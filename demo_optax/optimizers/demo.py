"""DeMo: decoupled momentum, of which only the largest coefficients are shared."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax import _axis, _checks, _layout, _shards, _trees
from demo_optax.compression import bases, buckets, quantize, slabs
from demo_optax.compression.tiling import ChunkSize, Tiling, choose
from demo_optax.exchange import sparse
from demo_optax.optimizers import _finish, _update_rules


class ScaleByDemoState(NamedTuple):
    """State of `scale_by_demo`.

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
    layout: _layout.Record


def scale_by_demo(
    *,
    axis_name: str | None = None,
    decay: jax.typing.ArrayLike = 0.999,
    top_k: int = 32,
    chunk_size: ChunkSize = 64,
    alpha: jax.typing.ArrayLike = 1.0,
    basis: str = "dct",
    value_bits: int = 16,
    average: str = "senders",
    seed: int = 0,
) -> optax.GradientTransformation:
    """Turns each worker's own gradient into M*, the momentum that all workers share.

    Each worker adds its gradient to a private momentum, `M ← decay·M + G`. It cuts M into tiles,
    projects them on the basis, quantises each tile's `top_k` largest coefficients, and subtracts
    `alpha` times what it sent from M. One all-gather carries the whole model's coefficients,
    whose average, projected back, is M*.

    Args:
        axis_name: The axis of the workers. With None there is one worker, which still compresses.
        decay: The momentum's decay, in [0, 1].
        top_k: How many coefficients of each tile are sent.
        chunk_size: A tile's side, or a function from a leaf's shape to its tile's shape. With a
            number, vectors get tiles of that length and other leaves get tiles of about its
            square. Sizes that the tile does not divide are padded.
        alpha: The share of what was sent that leaves the momentum, in [0, 1].
        basis: "dct", "random" (orthogonal, redrawn each step) or "identity".
        value_bits: 32, 16 (bfloat16), 8 or 1. The last two add a 16-bit scale to each tile.
        average: "senders" divides a coefficient by the number of workers that sent it, and
            "workers" by the number of all workers.
        seed: The seed of the random basis. It must be the same on all workers.

    Returns:
        An `optax.GradientTransformation`.

    Examples:
        >>> import jax.numpy as jnp, demo_optax as dx
        >>> tx = dx.scale_by_demo(top_k=1, value_bits=32)
        >>> grads = jnp.array([2.0, 2.0, 2.0, 3.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()  # only the mean fits in one coefficient
        [2.25, 2.25, 2.25, 2.25]

    References:
        Peng et al., DeMo: Decoupled Momentum Optimization, https://arxiv.org/abs/2411.19870
    """
    return _scale_by_demo(
        axis_name, decay, top_k, chunk_size, alpha, basis, value_bits, average, seed, sign=False
    )


def _scale_by_demo(
    axis_name: str | None,
    decay: jax.typing.ArrayLike,
    top_k: int,
    chunk_size: ChunkSize,
    alpha: jax.typing.ArrayLike,
    basis: str,
    value_bits: int,
    average: str,
    seed: int,
    sign: bool,
) -> optax.GradientTransformation:
    """With `sign`, returns sign(M*), and never holds M* itself in memory."""
    _checks.number("decay", decay, 0, 1, "[]")
    _checks.number("alpha", alpha, 0, 1, "[]")
    _checks.size("top_k", top_k)
    if not callable(chunk_size):
        _checks.size("chunk_size", chunk_size)
    _checks.choice("basis", basis, bases.NAMES)
    _checks.choice("value_bits", value_bits, quantize.VALUE_BITS)
    _checks.choice("average", average, ("senders", "workers"))
    _checks.integer("seed", seed, minimum=0)
    _checks.number("seed", seed, 0, 2**32)

    decode = functools.partial(sparse.decode, value_bits=value_bits, average=average, sign=sign)

    def lay_out(tree: Any) -> tuple[list[_shards.Split], list[Tiling], dict[str, Any]]:
        splits = _shards.splits(tree)
        tilings = [choose(split.shape, split.shard_shape, chunk_size) for split in splits]
        leaves = [
            (s.pieces, t.shape, t.tile, t.sides) for s, t in zip(splits, tilings, strict=True)
        ]
        return (
            splits,
            tilings,
            {"domain": "dct" if basis == "dct" else "identity", "leaves": leaves},
        )

    def init(params: optax.Params) -> ScaleByDemoState:
        _checks.floating(params)
        splits, tilings, layout = lay_out(params)
        residual = [
            jnp.zeros(
                (*(p * g for p, g in zip(s.pieces, t.grid, strict=True)), t.entries), "float32"
            )
            for s, t in zip(splits, tilings, strict=True)
        ]
        return ScaleByDemoState(
            count=jnp.zeros((), jnp.int32),
            residual=_trees.refill(params, residual),
            energy=jnp.zeros(2, jnp.float32),
            layout=_layout.record(layout),
        )

    def update(
        updates: optax.Updates, state: ScaleByDemoState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, ScaleByDemoState]:
        _axis.require_local(updates, axis_name)
        splits, tilings, layout = lay_out(updates)
        _layout.check(state.layout, layout, "basis, chunk_size or sharding")
        groups = buckets.group(tilings, [math.prod(split.pieces) for split in splits])

        def exchange(leaves: list[Any], scalars: Any) -> tuple[list[Any], jax.Array]:
            decay, alpha, seed, step = scalars
            encode = functools.partial(
                _encode,
                decay=decay,
                alpha=alpha,
                top_k=top_k,
                value_bits=value_bits,
                fixed_basis=basis != "random",
            )
            grads, residuals = zip(*leaves, strict=True)
            tilings = [group.tiling for group in groups]
            matrices = bases.make(basis, (tiling.sides for tiling in tilings), seed, step)
            with jax.named_scope("demo_encode"):
                encoded = [
                    encode(group.join(grads), group.join_tiles(residuals), b, tiling=group.tiling)
                    for group, b in zip(groups, matrices, strict=True)
                ]
            with jax.named_scope("demo_exchange"):
                messages = [message for _, message, _ in encoded]
                received = sparse.all_gather(messages, tilings, value_bits, axis_name)

            # Empty leaves are in no bucket.
            means = {i: jnp.zeros(g.shape, jnp.float32) for i, g in enumerate(grads) if not g.size}
            left = dict(enumerate(residuals))
            energies = [jnp.zeros(2, jnp.float32)] * len(leaves)
            for group, b, own, everyones in zip(groups, matrices, encoded, received, strict=True):
                with jax.named_scope("demo_decode"):
                    means |= group.split(decode(everyones, b, tiling=group.tiling))
                left |= group.split_tiles(own[0])
                energies[group.members[0]] = own[2]
            return [(means[i], left[i]) for i in range(len(leaves))], jnp.stack(energies)

        count = optax.safe_increment(state.count)
        if not groups:
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), updates)
            return zeros, state._replace(count=count)
        inputs = (_trees.float32(updates), _axis.vary(state.residual, axis_name))
        inputs_by_leaf = list(zip(*map(jax.tree.leaves, inputs), strict=True))
        scalars = (*_trees.float32((decay, alpha)), jnp.asarray(seed, jnp.uint32), state.count)
        outputs, energy = _shards.per_shard(exchange, splits, inputs_by_leaf, scalars)
        means, residuals = zip(*outputs, strict=True)
        return (
            _trees.cast_like(_trees.refill(updates, means), params, updates),
            ScaleByDemoState(count, _trees.refill(state.residual, residuals), energy, state.layout),
        )

    return optax.GradientTransformation(init, update)


@functools.partial(jax.jit, static_argnames=("tiling", "top_k", "value_bits", "fixed_basis"))
def _encode(
    grad: jax.Array,
    residual: jax.Array,
    basis: bases.Basis,
    *,
    decay: jax.Array,
    alpha: jax.Array,
    tiling: Tiling,
    top_k: int,
    value_bits: int,
    fixed_basis: bool,
) -> tuple[jax.Array, sparse.Message, jax.Array]:
    """One bucket's new residual, its message, and the energy of the kept coefficients."""

    def select(part: Tiling, old: jax.Array, grad: jax.Array) -> tuple[jax.Array, Any]:
        with jax.named_scope("demo_transform"):
            if fixed_basis:
                # The transform is linear, so M can stay in the transform domain.
                momentum = decay * old + bases.forward(part.split(grad), basis)
            else:
                momentum = bases.forward(decay * old + part.split(grad), basis)
        with jax.named_scope("demo_select"):
            return momentum, sparse.select(momentum, top_k, value_bits)

    def whole() -> Any:
        return select(tiling, residual, grad)

    def sliced(slab: Tiling, count: int) -> Any:
        def in_place(momentum: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            i, rows = inputs
            old = lax.dynamic_index_in_dim(momentum, i, keepdims=False)
            new, selected = select(slab, old, rows)
            return lax.dynamic_update_index_in_dim(momentum, new, i, 0), selected

        inputs = (jnp.arange(count), tiling.pad(grad).reshape(count, *slab.shape))
        outputs = lax.scan(in_place, residual.reshape(count, slab.count, -1), inputs, unroll=2)
        return jax.tree.map(lambda x: x.reshape(tiling.count, x.shape[-1]), outputs)

    momentum, (message, kept) = slabs.dispatch(tiling, whole, sliced)
    with jax.named_scope("demo_subtract"):
        indices, sent = sparse.read(message, value_bits)
        momentum = sparse.add_at(momentum, indices, -alpha * sent)
    energy = jnp.stack([jnp.sum(kept**2), jnp.sum((kept - alpha * sent) ** 2)])
    return momentum if fixed_basis else bases.inverse(momentum, basis), message, energy


def demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_rule: str = "sign",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    muon_weight_dimension_numbers: Any = None,
    muon_beta: jax.typing.ArrayLike = 0.8,
    axis_name: str | None = None,
    decay: jax.typing.ArrayLike = 0.999,
    top_k: int = 32,
    chunk_size: ChunkSize = 64,
    alpha: jax.typing.ArrayLike = 1.0,
    basis: str = "dct",
    value_bits: int = 16,
    average: str = "senders",
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """The DeMo optimizer: `X ← X − η·(φ(M*) + λX)`, with M* from `scale_by_demo`.

    The arguments from `axis_name` on are those of `scale_by_demo`.

    Args:
        learning_rate: The rate η, or a schedule for it.
        update_rule: φ: "sign" (Signum), "sgd" (the identity) or "muon". Muon's direction is
            scaled to an RMS of 1, and leaves that it does not cover take the sign. With
            "local_muon" each worker feeds M with Muon's direction of its own gradients in place
            of G, and φ only rescales. That trains best, and keeps a second copy of the weights.
        weight_decay: The decoupled weight decay λ, or a schedule for it.
        weight_decay_mask: A tree of booleans, or a function from the parameters to one, that
            says which leaves decay.
        muon_weight_dimension_numbers: A tree of `optax.contrib.MuonDimensionNumbers`, with None
            where the sign applies, or a function that returns one. By default Muon covers the
            leaves of rank 2.
        muon_beta: The Nesterov momentum that "local_muon" orthogonalises, in [0, 1).

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, optax, demo_optax as dx
        >>> params = jnp.array([1.0, 2.0, -3.0])
        >>> tx = dx.demo(0.5)
        >>> updates, state = tx.update(2 * params, tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.5, 1.5, -2.5]

    References:
        Peng et al., DeMo: Decoupled Momentum Optimization, https://arxiv.org/abs/2411.19870
    """
    before, after = _update_rules.make(update_rule, muon_weight_dimension_numbers, muon_beta)
    sign = update_rule == "sign"
    return optax.chain(
        before,
        _scale_by_demo(
            axis_name, decay, top_k, chunk_size, alpha, basis, value_bits, average, seed, sign
        ),
        after,
        _finish.descend(learning_rate, weight_decay, weight_decay_mask),
    )

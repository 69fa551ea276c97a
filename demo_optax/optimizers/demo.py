"""DeMo: decoupled momentum, of which only the largest coefficients are shared."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax import _axis, _checks, _layout, _shards, _trees
from demo_optax.compression import bases, quantize, slabs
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

    count: jax.Array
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
    _checks.number("decay", decay, 0, 1, "[]")
    _checks.number("alpha", alpha, 0, 1, "[]")
    _checks.size("top_k", top_k)
    if not callable(chunk_size):
        _checks.size("chunk_size", chunk_size)
    _checks.choice("basis", basis, bases.NAMES)
    _checks.choice("value_bits", value_bits, quantize.VALUE_BITS)
    _checks.choice("average", average, ("senders", "workers"))
    _checks.integer("seed", seed, minimum=0)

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
        grads = jax.tree.leaves(_trees.float32(updates))
        residuals = jax.tree.leaves(_axis.vary(state.residual, axis_name))
        live = [i for i, tiling in enumerate(tilings) if tiling.count]
        tilings = [tilings[i] for i in live]

        def exchange(leaves: list[Any]) -> tuple[list[Any], jax.Array]:
            leaf_bases = bases.make(basis, (tiling.sides for tiling in tilings), seed, state.count)
            encode = functools.partial(
                _encode, top_k=top_k, value_bits=value_bits, fixed_basis=basis != "random"
            )
            decode = functools.partial(sparse.decode, value_bits=value_bits, average=average)
            with jax.named_scope("demo_encode"):
                encoded = [
                    encode(*leaf, b, *_trees.float32((decay, alpha)), tiling=t)
                    for leaf, b, t in zip(leaves, leaf_bases, tilings, strict=True)
                ]
            remainders, messages, energies = zip(*encoded, strict=True)
            with jax.named_scope("demo_exchange"):
                received = sparse.all_gather(messages, tilings, value_bits, axis_name)
            with jax.named_scope("demo_decode"):
                means = [
                    decode(m, b, tiling=t)
                    for m, b, t in zip(received, leaf_bases, tilings, strict=True)
                ]
            return list(zip(means, remainders, strict=True)), jnp.stack(energies)

        shared = [jnp.zeros(grad.shape, jnp.float32) if grad.size == 0 else grad for grad in grads]
        energy = state.energy
        if live:
            inputs = [(grads[i], residuals[i]) for i in live]
            results, energy = _shards.per_shard(exchange, [splits[i] for i in live], inputs)
            for i, result in zip(live, results, strict=True):
                shared[i], residuals[i] = result
        residual = _trees.refill(state.residual, residuals)
        return (
            _trees.cast_like(_trees.refill(updates, shared), params, updates),
            ScaleByDemoState(optax.safe_increment(state.count), residual, energy, state.layout),
        )

    return optax.GradientTransformation(init, update)


@functools.partial(jax.jit, static_argnames=("tiling", "top_k", "value_bits", "fixed_basis"))
def _encode(
    grad: jax.Array,
    residual: jax.Array,
    basis: bases.Basis,
    decay: jax.Array,
    alpha: jax.Array,
    *,
    tiling: Tiling,
    top_k: int,
    value_bits: int,
    fixed_basis: bool,
) -> tuple[jax.Array, sparse.Message, jax.Array]:
    """One leaf's new residual, its message, and the energy of the kept coefficients."""

    def step(residual: jax.Array, grad_tiles: jax.Array) -> tuple[jax.Array, Any]:
        # The transform is linear, so a fixed basis lets M stay in the transform domain.
        if fixed_basis:
            momentum = decay * residual + bases.forward(grad_tiles, basis)
        else:
            momentum = bases.forward(decay * residual + grad_tiles, basis)
        message, kept = sparse.select(momentum, top_k, value_bits)
        indices, sent = sparse.read(message, value_bits)
        momentum = sparse.add_at(momentum, indices, -alpha * sent)
        residual = momentum if fixed_basis else bases.inverse(momentum, basis)
        return residual, (message, kept, kept - alpha * sent)

    def sliced(slab: Tiling, count: int) -> Any:
        def in_place(residual: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            i, grad_rows = inputs
            new, outputs = step(
                lax.dynamic_index_in_dim(residual, i, 0, False), slab.split(grad_rows)
            )
            return lax.dynamic_update_index_in_dim(residual, new, i, 0), outputs

        inputs = (jnp.arange(count), tiling.pad(grad).reshape(count, *slab.shape))
        outputs = lax.scan(in_place, residual.reshape(count, slab.count, -1), inputs)
        return jax.tree.map(lambda x: x.reshape(tiling.count, x.shape[-1]), outputs)

    new_residual, (message, kept, left) = slabs.dispatch(
        tiling, lambda: step(residual.reshape(tiling.count, -1), tiling.split(grad)), sliced
    )
    energy = jnp.stack([jnp.sum(kept**2), jnp.sum(left**2)])
    return new_residual.reshape(residual.shape), message, energy


def demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_rule: str = "sign",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    muon_weight_dimension_numbers: Any = None,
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
            scaled to an RMS of 1, and leaves that it does not cover take the sign.
        weight_decay: The decoupled weight decay λ, or a schedule for it.
        weight_decay_mask: A tree of booleans, or a function from the parameters to one, that
            says which leaves decay.
        muon_weight_dimension_numbers: A tree of `optax.contrib.MuonDimensionNumbers`, with None
            where the sign applies, or a function that returns one. By default Muon covers the
            leaves of rank 2.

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
    return optax.chain(
        scale_by_demo(
            axis_name=axis_name,
            decay=decay,
            top_k=top_k,
            chunk_size=chunk_size,
            alpha=alpha,
            basis=basis,
            value_bits=value_bits,
            average=average,
            seed=seed,
        ),
        _update_rules.make(update_rule, muon_weight_dimension_numbers),
        _finish.descend(learning_rate, weight_decay, weight_decay_mask),
    )

"""DeMo: decoupled momentum, of which only the largest coefficients are shared."""

import jax
import optax

from demo_optax._base._types import TreeOption
from demo_optax.exchange._driver import compressed_mean
from demo_optax.exchange.sparse import ScaleByDemoState, Sparse, SparseSign
from demo_optax.kernels.tiles.tiling import ChunkSize
from demo_optax.optimizers import _finish, _update_rules

__all__ = ["ScaleByDemoState", "demo", "scale_by_demo"]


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
    selection: str = "largest",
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
        selection: "largest" keeps a tile's `top_k` largest coefficients. "groups" cuts them into
            `top_k` strided groups and keeps the largest of each, which needs no sort and shorter
            indices: 7 bits in place of 12 at the defaults.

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
    exchange = Sparse(
        decay=decay,
        top_k=top_k,
        chunk_size=chunk_size,
        alpha=alpha,
        basis=basis,
        value_bits=value_bits,
        average=average,
        seed=seed,
        selection=selection,
    )
    return compressed_mean(exchange, axis_name)


def demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_rule: str = "sign",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: TreeOption = None,
    muon_weight_dimension_numbers: TreeOption = None,
    muon_beta: jax.typing.ArrayLike = _update_rules.MUON_BETA,
    axis_name: str | None = None,
    decay: jax.typing.ArrayLike = 0.999,
    top_k: int = 32,
    chunk_size: ChunkSize = 64,
    alpha: jax.typing.ArrayLike = 1.0,
    basis: str = "dct",
    value_bits: int = 16,
    average: str = "senders",
    seed: int = 0,
    selection: str = "largest",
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
            where the sign applies, or a function that returns one. By default, or with "auto",
            the model is read as `local_demo` reads it.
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
    exchange = (SparseSign if update_rule == "sign" else Sparse)(
        decay=decay,
        top_k=top_k,
        chunk_size=chunk_size,
        alpha=alpha,
        basis=basis,
        value_bits=value_bits,
        average=average,
        seed=seed,
        selection=selection,
    )
    descend = _finish.descend(learning_rate, weight_decay, weight_decay_mask)
    return optax.chain(before, compressed_mean(exchange, axis_name), after, descend)

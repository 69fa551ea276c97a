"""Abstract arrays, among them the weights of the DeMo paper's OLMo models."""

from typing import Any

import jax

import demo_optax as dx

REPLICATED = jax.P()


def layer(width: int = 1024) -> list[jax.ShapeDtypeStruct]:
    shapes = [(width, 3 * width), (width, width), (width, 8 * width), (4 * width, width)]
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def olmo(width: int) -> list[jax.ShapeDtypeStruct]:
    """OLMo-300M has a width of 1024, and OLMo-1B of 2048."""
    return [jax.ShapeDtypeStruct((50304, width), "float32"), *16 * layer(width)]


def on_mesh(tree: Any, mesh: jax.sharding.Mesh, specs: Any) -> Any:
    """Abstract arrays like those of `tree`, sharded by `specs`, which may be a prefix of it."""

    def place(leaf: Any, spec: jax.P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(place, tree, jax.tree.broadcast(specs, tree))


def update_arguments(
    tx: Any, params: Any, mesh: jax.sharding.Mesh, spec: jax.P = REPLICATED
) -> tuple[Any, Any, Any]:
    """Abstract (grads, state, params) for a `tx` distributed over "dp"."""
    params = on_mesh(params, mesh, spec)
    grads = jax.tree.map(lambda leaf: leaf.update(shape=(mesh.shape["dp"], *leaf.shape)), params)
    state = on_mesh(jax.eval_shape(tx.init, params), mesh, dx.state_specs(tx, params))
    return on_mesh(grads, mesh, jax.P("dp", *spec)), state, params

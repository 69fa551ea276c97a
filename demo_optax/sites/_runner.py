"""Compiling and running a site's programs, whatever its mesh is."""

import contextlib
from collections.abc import Callable, Hashable

import jax

from demo_optax._base import _host, _trees
from demo_optax._base._types import PyTree
from demo_optax.sites import _tx


class Runner:
    """Each function compiles once for a sharding."""

    def __init__(self) -> None:
        self._jitted: dict[Hashable, jax.stages.Wrapped] = {}

    def jitted(self, fn: Callable[..., PyTree], like: PyTree, donate: bool) -> jax.stages.Wrapped:
        """It returns leaves that are sharded like those of `like`, or with None a replicated tree.

        With `donate` it uses up its first argument.
        """
        shardings = tuple(
            _host.on_device(x.sharding) if getattr(x, "committed", True) else None
            for x in jax.tree.leaves(like)
        )
        key = (fn, shardings, donate)
        if key not in self._jitted:
            specs = jax.P() if like is None else _tx.specs_of(like)

            def program(*args: PyTree) -> PyTree:
                mesh = _tx.mesh_of(args)
                with (
                    contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)
                ):
                    result = _tx.on_any_mesh(fn, specs, *args)
                    if like is not None:
                        return tuple(jax.tree.leaves(result))
                    if mesh.auto_axes:
                        return jax.lax.with_sharding_constraint(result, jax.P())
                    return result

            donated = (0,) if donate else ()
            if like is None:
                self._jitted[key] = jax.jit(program)
            else:
                self._jitted[key] = jax.jit(
                    program, out_shardings=shardings, donate_argnums=donated
                )
        return self._jitted[key]

    def run(
        self, fn: Callable[..., PyTree], like: PyTree, *args: PyTree, donate: bool = False
    ) -> PyTree:
        """`fn(*args)`, placed as `like` is, or replicated. Arrays on the host visit the device."""

        result = self.jitted(fn, like, donate)(*jax.tree.map(_host.to_device, args))
        if like is None:
            return result
        pairs = zip(result, jax.tree.leaves(like), strict=True)
        return _trees.refill(
            like, [_host.to_host(x) if _host.is_on_host(old) else x for x, old in pairs]
        )

    def fetch(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`fn(*args)` as NumPy arrays."""
        return jax.tree.map(_host.fetch, self.run(fn, None, *args))

"""Seeded programs on a mesh, checked against plain JAX: python -m tests.generated.programs SEED...

XLA's partitioner ends the process when one of its checks fails, so the tests run this in another.
"""

import contextlib
import dataclasses
import math
import random
import sys

import jax
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from tests.generated.blocks import BLOCKS, HEADS, LENGTH, VOCABULARY, WIDTH
from tests.helpers import at

DEVICES = 16
PASSED, XLAS_FAULT = "Passed.", "Wrong, as under plain JAX on one worker's devices."


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a program shards. The default has no mesh, and is the reference."""

    mesh: jax.sharding.Mesh | None = None
    rows: tuple[str, ...] | None = None
    features: str | None = None
    holds_the_mesh: bool = False
    constrains: bool = False

    @property
    def is_explicit(self):
        return self.mesh is not None and bool(self.mesh.explicit_axes)

    @property
    def hidden_spec(self):
        return P(self.rows, None, self.features)

    def sharding(self, spec):
        return jax.NamedSharding(self.mesh, spec) if self.holds_the_mesh else spec

    def out(self, spec):
        return self.sharding(spec) if self.is_explicit else None

    def constrain(self, x, spec):
        if self.is_explicit:
            return jax.reshard(jax.reshard(x, self.out(spec)), self.out(self.hidden_spec))
        return x if self.mesh is None else jax.lax.with_sharding_constraint(x, self.sharding(spec))

    def hidden(self, x):
        return self.constrain(x, self.hidden_spec) if self.is_explicit or self.constrains else x

    def replicated(self, x):
        return jax.reshard(x, self.out(P())) if self.is_explicit else x

    def auto(self, fn, spec=None):
        if not self.is_explicit:
            return fn
        return jax.sharding.auto_axes(fn, out_sharding=self.hidden_spec if spec is None else spec)

    def psum(self, x):
        return jax.lax.psum(x, self.features) if self.features else x

    def shard_map(self, fn, in_specs, out_spec=None):
        if self.mesh is None:
            return fn
        mesh = self.mesh if self.holds_the_mesh else None
        out_spec = out_spec or P(self.rows)
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_spec)
        if not self.is_explicit:
            return mapped
        return lambda *args: mapped(*map(jax.reshard, args, in_specs))


class Program:
    """A mesh, a way to shard on it, and a loss of a few blocks."""

    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        inner = rng.choice([[], ["fsdp"], ["tp"], *[["fsdp", "tp"]] * 4, ["fsdp", "tp", "ep"]])
        has_two_worker_axes = len(inner) < 3 and rng.random() < 0.2
        self.worker_axes = ("dcn", "dp") if has_two_worker_axes else ("dp",)
        names = [*self.worker_axes, *inner]
        if rng.random() < 0.3:
            rng.shuffle(names)
        sizes = [DEVICES + 1]
        while math.prod(sizes) > DEVICES:
            sizes = [rng.choice([1, 2, 2, 2, 2, 2, 2, 4, 4]) for _ in names]
        is_explicit = rng.random() < 0.5
        kinds = (AxisType.Explicit if is_explicit else AxisType.Auto,) * len(names)
        devices = np.reshape(jax.devices()[: math.prod(sizes)], sizes)
        self.mesh = jax.sharding.Mesh(devices, names, axis_types=kinds)
        self.inner = inner
        rows = (*self.worker_axes, *(name for name in inner if name != "tp"))
        holds_the_mesh = rng.random() < 0.3
        features = "tp" if "tp" in inner else None
        self.layout = Layout(self.mesh, rows, features, holds_the_mesh, rng.random() < 0.5)
        self.sets_the_mesh = is_explicit or not holds_the_mesh or rng.random() < 0.3
        self.workers = math.prod(self.mesh.shape[name] for name in self.worker_axes)
        # JAX itself refuses a Mesh object with a batch that its axes do not divide.
        is_small = not holds_the_mesh and rng.random() < 0.3
        shards = math.prod(self.mesh.shape[name] for name in rows)
        self.batch_size = shards * (1 if is_small else self.workers)
        self.blocks = [*rng.choices(BLOCKS, k=rng.randint(1, 3)), rng.choice(HEADS)]
        self.with_remat = [rng.random() < 0.2 for _ in self.blocks]

    def __str__(self):
        blocks = ", ".join(block.__name__ for block in self.blocks)
        return f"{self.seed}: {blocks}; {self.layout}; a batch of {self.batch_size}"

    def loss(self, layout, weight, batch):
        x = batch["x"]
        for i, (block, with_remat) in enumerate(zip(self.blocks, self.with_remat, strict=True)):

            def run(x, block=block, i=i):
                count = iter(range(9))
                return block(layout, x, lambda *shape: weight(f"{i}.{next(count)}", shape), batch)

            x = (jax.checkpoint(run) if with_remat else run)(x)
        return x

    def inputs(self):
        """Returns the parameters, their specs and the batch."""
        rng = np.random.default_rng(self.seed)
        batch = {
            "x": rng.standard_normal((self.batch_size, LENGTH, WIDTH), np.float32),
            "tokens": rng.integers(VOCABULARY, size=(self.batch_size, LENGTH), dtype=np.int32),
        }
        params, specs = {}, {}

        def create(name, shape):
            params[name] = rng.standard_normal(shape, np.float32) / 4
            axes = [[] for _ in shape]
            for axis in rng.permutation(self.inner):
                dim = rng.integers(max(len(shape) - 2, 0), len(shape))
                pieces = math.prod(self.mesh.shape[a] for a in (*axes[dim], axis))
                if rng.random() < 0.85 and shape[dim] % pieces == 0:
                    axes[dim].append(str(axis))
            specs[name] = P(*(tuple(names) or None for names in axes))
            return jax.numpy.asarray(params[name])

        jax.eval_shape(lambda batch: self.loss(Layout(), create, batch), batch)
        return params, specs, batch

    def loss_fn(self, layout):
        return lambda params, batch: self.loss(layout, lambda name, _: params[name], batch)

    def run(self, layout, transform, params, specs, batch):
        """Returns the compiled `transform(loss)`, and its results on the layout's mesh."""

        def put(leaf, spec):
            return jax.device_put(leaf, jax.NamedSharding(layout.mesh, spec))

        params = jax.tree.map(put, params, specs)
        batch = jax.tree.map(lambda leaf: put(leaf, P(layout.rows)), batch)
        with jax.set_mesh(layout.mesh) if self.sets_the_mesh else contextlib.nullcontext():
            compiled = jax.jit(transform(self.loss_fn(layout))).lower(params, batch).compile()
            return compiled, compiled(params, batch)

    def worker_grads(self, loss_fn):
        axis_name = self.worker_axes if len(self.worker_axes) > 1 else "dp"
        grad_fn = dx.worker_grads(loss_fn, self.mesh, axis_name)
        return lambda params, batch: grad_fn(params, None, batch)

    def check(self):
        """Returns PASSED or XLAS_FAULT, or raises."""
        params, specs, batch = self.inputs()
        compiled, results = self.run(self.layout, self.worker_grads, params, specs, batch)
        for name in self.worker_axes:
            assert not (sent := dx.traffic(compiled).select(axis=name)).collectives, sent

        unsharded = jax.jit(jax.value_and_grad(self.loss_fn(Layout())))
        size = self.batch_size // self.workers
        parts = [at(batch, slice(i * size, (i + 1) * size)) for i in range(self.workers)]
        expected = [unsharded(params, part) for part in parts]
        if agree(results, jax.tree.map(lambda *rows: np.stack(rows), *expected)):
            return PASSED

        # XLA miscompiles a few shardings whoever asks. Plain JAX must then be wrong as well.
        first = [slice(1 if name in self.worker_axes else None) for name in self.mesh.axis_names]
        devices = self.mesh.devices[tuple(first)]
        mesh = jax.sharding.Mesh(devices, self.mesh.axis_names, axis_types=self.mesh.axis_types)
        layout = dataclasses.replace(self.layout, mesh=mesh)
        _, plain = self.run(layout, jax.value_and_grad, params, specs, parts[0])
        assert not agree(plain, expected[0]), "The gradients are wrong, and plain JAX's are right."
        return XLAS_FAULT


def agree(actual, expected):
    """Compares each device's own buffer, which a replicated type says nothing about."""
    pairs = zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)), strict=True)
    return all(
        np.allclose(shard.data, wanted[shard.index], atol=1e-4 * np.abs(wanted).max() + 1e-6)
        for leaf, wanted in pairs
        for shard in leaf.addressable_shards
    )


def main(seeds):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for seed in seeds:
        program = Program(seed)
        print("Checking", program, flush=True)
        print(program.check(), flush=True)


if __name__ == "__main__":
    main(map(int, sys.argv[1:]))

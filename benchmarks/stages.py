"""Profiles DeMo's update by stage, beside this machine's floors, and times its decoding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import measure, profile, shapes, updates
from demo_optax.compression import bases, coefficients, tiling

SIDE = 64


def machine_rates(rounds: int) -> tuple[float, float]:
    """Floating-point operations, and bytes read or written, in a millisecond."""
    matrix, vectors = jnp.ones((2048, 2048)), [jnp.ones(2**24)]
    square = jax.jit(functools.partial(jnp.matmul, precision=bases.PRECISION))
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)

    def stream() -> jax.Array:
        vectors[0] = bump(vectors[0])
        return vectors[0]

    times = measure.interleaved(
        {"matmul": lambda: square(matrix, matrix), "stream": stream}, rounds
    )
    return 2 * 2048**3 / times["matmul"], 2 * vectors[0].nbytes / times["stream"]


def stages(weights: list[Any], k: int, rounds: int, rates: tuple[float, float]) -> dict[str, Any]:
    """Each stage's milliseconds, and the least that its arithmetic or its memory traffic takes."""
    # The operations and bytes for each parameter. The last stage also takes what has no scope.
    work = {
        "transform": (4 * SIDE, 12),
        "select": (0, 4),
        "subtract": (0, 128 * k / SIDE**2),
        "exchange": (0, 16 * k / SIDE**2),
        "decode": (2 * k, 1),
        "apply and copies": (0, 9),
    }
    grads = jax.device_put(updates.random_like(weights, 1))
    update = updates.Update(updates.DEMO[f"DeMo, k={k}"], weights, grads)
    events = profile.events(update.compiled, update, rounds)
    spent = dict.fromkeys(work, 0.0)
    for event in events:
        stage = next((name for name in work if f"demo_{name}" in event.scope), "apply and copies")
        spent[stage] += event.end - event.start
    # Leaves run side by side, so the wall time is shared out in proportion.
    scale = profile.busy(events) / rounds / sum(spent.values())
    size = sum(leaf.size for leaf in weights)
    return {
        name: {f"k={k}, ms": scale * spent[name], f"k={k}, floor": size * max(np.divide(w, rates))}
        for name, w in work.items()
    }


def decoding(weights: list[Any], workers: int, k: int, average: str, rounds: int) -> measure.Row:
    tilings = [tiling.choose(leaf.shape, leaf.shape, SIDE) for leaf in weights]

    code = coefficients.Code(SIDE**2, k, 16, grouped=False)

    def message(tiles: tiling.Tiling, key: jax.Array) -> coefficients.Message:
        return code.write(jax.random.normal(key, (tiles.count, tiles.entries)))[0]

    def decode(messages: list[coefficients.Message]) -> list[jax.Array]:
        equal, basis = jnp.ones(workers), [bases.dct(SIDE)] * 2
        rule = {"by_senders": average == "senders", "sign": True}
        return [
            coefficients.mean(*code.read(everyones), equal, basis, tiles, **rule)
            for everyones, tiles in zip(messages, tilings, strict=True)
        ]

    keys = jax.random.split(jax.random.key(0), workers)
    messages = [jax.lax.map(functools.partial(message, tiles), keys) for tiles in tilings]
    compiled = jax.jit(decode).lower(messages).compile()
    time = measure.interleaved({"ms": lambda: compiled(messages)}, rounds)
    temporary = {"temporary MB": compiled.memory_analysis().temp_size_in_bytes / 1e6}
    return {"workers": workers, "k": k, "average": average} | time | temporary


def main() -> None:
    parser = measure.parser(__doc__, "stages")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    weights, rates = shapes.layer(args.width), machine_rates(args.rounds)
    small, large = (stages(weights, k, args.rounds, rates) for k in (8, 32))
    cases = [(4, 8, "senders"), (64, 8, "senders"), (64, 8, "workers")]
    tables = {
        "Floors": [{"matmul GFLOP/s": rates[0] / 1e6, "memory GB/s": rates[1] / 1e6}],
        "Stages": [{"stage": name} | small[name] | large[name] for name in small],
        "Decoding": [decoding(weights, *case, args.rounds) for case in cases],
    }
    measure.record(args.out, tables)


if __name__ == "__main__":
    main()

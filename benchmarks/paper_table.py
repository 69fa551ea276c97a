"""The DeMo paper's table of megabytes a step, from `plan` and the OLMo models' shapes."""

import optax

import demo_optax as dx
from benchmarks import measure, shapes

ORIGINAL_BITS, OUR_BITS = 96, 28
MODELS = {"OLMo-300M": (1024, (8, 1)), "OLMo-1B": (2048, (16, 2))}
WORKERS = (4, 64, 1024)


def plan(tx: optax.GradientTransformation, width: int, workers: int) -> dx.Plan:
    return dx.plan(tx, shapes.olmo(width), "dp", workers)


def rows(model: str, width: int, ks: tuple[int, ...]) -> list[measure.Row]:
    result = []
    for k in ks:
        plans = [plan(dx.demo(1e-3, top_k=k, axis_name="dp"), width, n) for n in WORKERS]
        one_bit = plan(dx.demo(1e-3, top_k=k, value_bits=1, axis_name="dp"), width, 4)
        result.append(
            {
                "model": f"{model}, k={k}",
                "the paper's upload": plans[0].upload * ORIGINAL_BITS / OUR_BITS / 1e6,
                "our upload": plans[0].upload / 1e6,
                "with 1-bit values": one_bit.upload / 1e6,
                **{f"download, {p.workers:,} workers": p.download / 1e6 for p in plans},
                "break-even workers": plans[0].break_even_workers,
            }
        )
    dense = {f"download, {p.workers:,} workers": p.dense_download / 1e6 for p in plans}
    return [
        *result,
        {"model": f"{model}, bfloat16", "our upload": one_bit.dense_upload / 1e6} | dense,
    ]


def main() -> None:
    args = measure.parser(__doc__, "paper_table").parse_args()
    table = [row for name, model in MODELS.items() for row in rows(name, *model)]
    measure.record(args.out, {"Megabytes a step for each worker": table})


if __name__ == "__main__":
    main()

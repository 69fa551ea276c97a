"""Writes a run of train_pretrained.py as a Hugging Face folder. It needs only the store.

python examples/export_pretrained.py s3://bucket/run my-model --step 20000
"""

import argparse
import logging
import sys
from pathlib import Path

import jax
from hf import run, weights

import demo_optax as dx


def export(args: argparse.Namespace) -> None:
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        raise ValueError(f"{args.out} is in the way. Give a new or an empty folder.")
    files = run.in_store(args.store).files
    weights.write(args.out.resolve(), dx.sites.load(args.store, step=args.step), files, args.dtype)
    print(f"Wrote {args.out}, which transformers' from_pretrained loads.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("store", help="a folder or a bucket's URL")
    add("out", type=Path, help="the folder to write")
    add("--step", type=int, help="a milestone's (the latest weights)")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="(%(default)s)")
    # One card may be too small for the whole model, and the cards may be training.
    jax.config.update("jax_platforms", "cpu")
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("demo_optax.sites").setLevel(logging.INFO)
    try:
        export(parser.parse_args())
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")

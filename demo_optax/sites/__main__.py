"""Shows, changes and exports a run, from its store alone."""

import argparse
import logging
import sys
from pathlib import Path

import msgspec

from demo_optax import refusals
from demo_optax.sites import _amend, _export, _report, _status


def _point(text: str) -> tuple[int, float]:
    try:
        step, rate = text.split("=")
        return int(step), float(rate)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not STEP=RATE, such as 70000=3e-3") from None


def _parser(prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog or "python -m demo_optax.sites", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, does: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=does, description=does)
        own.add_argument("store", help="a folder, or a URL that starts with s3://, gs:// or az://")
        return own

    add = (
        command("status", "the step, the loss and each site")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--json", action="store_true")
    add("--check", action="store_true", help="prints one line, and exits with 1 if it is an alarm")
    add = command("amend", "changes a live run").add_argument
    add("--rate", type=_point, nargs="+", metavar="STEP=RATE", help="a line through these points")
    add("--steps", type=int, help="the run's new length")
    add("--top-k", type=int)
    add("--quorum", type=int, help="the fewest sites in a round")
    add("--exclude", nargs="+", default=[], metavar="NAME", help="sites that get no weight")
    add("--include", nargs="+", default=[], metavar="NAME", help="sites that count again")
    add("--keep-every", type=int, metavar="STEPS", help="between milestones that stay for good")
    add("--rewind", type=int, metavar="STEP", help="a milestone to go back to")
    add = command("export", "writes the weights as safetensors").add_argument
    add("out", type=Path, nargs="?", default=Path("model.safetensors"), help="(%(default)s)")
    add("--step", type=int, help="a milestone's (the latest weights)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add = command("report", "writes the run's history as one HTML file").add_argument
    add("out", type=Path, nargs="?", default=Path("report.html"), help="(%(default)s)")
    return parser


def run(args: argparse.Namespace) -> str:
    """Carries out a command, and returns what to print."""
    if args.command == "status":
        status = _status.status(args.store)
        if args.check and status.alarm:
            sys.exit(status.alarm)
        if args.check:
            return status.summary()[0]
        return msgspec.json.encode(status).decode() if args.json else str(status)
    if args.command == "amend":
        names = ("steps", "top_k", "quorum", "exclude", "include", "rewind", "keep_every")
        changes = {name: getattr(args, name) for name in names}
        number = _amend.amend(args.store, rate=args.rate and dict(args.rate), **changes)
        return (
            f"Amendment {number} is written. The next round decides on it, and status shows that."
        )
    if args.command == "export":
        step = _export.export(args.store, args.out, args.step, args.dtype)
        return f"Wrote the weights of step {step:,} to {args.out}."
    _export.check_path(args.out)
    page = _report.report(args.store)
    with _export.whole_or_not_at_all(args.out) as path:
        path.write_text(page, encoding="utf-8")
    return f"Wrote {args.out}."


def show_the_log() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("demo_optax.sites").setLevel(logging.INFO)


def main(argv: list[str] | None = None, prog: str | None = None) -> None:
    with refusals.as_one_line():
        print(run(_parser(prog).parse_args(argv)))


if __name__ == "__main__":
    show_the_log()
    main()

"""Shows a run from outside: python -m demo_optax.sites status STORE"""

import argparse
import collections
import sys

from demo_optax.analysis.report import table
from demo_optax.sites import _ledger, _presence, _snapshots, _store
from demo_optax.sites._format import Name, Sender

_KINDS = {"p": "payloads", "w": "snapshots", "s": "snapshots"}


def status(location: _store.Location) -> str:
    store = _store.Store(_store.connect(location, create=False), _store.Runtime())
    run = _snapshots.read_run(store)
    if run is None:
        raise ValueError(f"{location} holds no run. Give the store that the sites joined.")
    count = _ledger.count_sealed(store)
    last = _ledger.read_manifest(store, count - 1) if count else None

    def row(name: Name, sender: Sender) -> tuple[str, ...]:
        number = last.last_seen.get(name) if last else None
        manifest = None if number is None else _ledger.read_manifest(store, number)
        steps = (
            [entry.steps for entry in manifest.entries if entry.name == name] if manifest else []
        )
        note = "has left" if _presence.read(store, sender).left else ""
        if last and name in last.left_out:
            note = f"left out: {last.left_out[name]}"
        return name, f"round {number}, {steps[0]} steps" if steps else "none", note

    sizes: collections.Counter[str] = collections.Counter()
    for path, size in store.sizes("").items():
        sizes[_KINDS.get(path.partition("/")[0], "records")] += size
    return "\n".join(
        [
            f"{count:,} rounds are sealed, up to step {count * run.every:,}.",
            table(
                ("site", "last contribution", ""),
                [row(*x) for x in _presence.newest(store).items()],
            ),
            table(("stored", "bytes"), [*sorted(sizes.items()), ("all", sizes.total())]),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo_optax.sites", description=__doc__)
    parser.add_argument("command", choices=["status"])
    parser.add_argument("store", help="a folder, or a URL that starts with s3://, gs:// or az://")
    try:
        print(status(parser.parse_args().store))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

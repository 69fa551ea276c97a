"""Several sites on this machine, each a process that runs the same command under its own name."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import urllib.parse

from etils import epath

NAMES = ("lima", "paris", "tokyo")


def own_folder(args: argparse.Namespace) -> epath.Path:
    return args.out / f"site-{urllib.parse.quote(args.name, safe='')}"


def start() -> None:
    # Otherwise the first one would take three quarters of an accelerator's memory.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    # So that the sites end with this process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended by SIGTERM."))
    with contextlib.ExitStack() as stack:
        sites = []
        for name in NAMES:
            command = [sys.executable, *sys.argv, "--name", name]
            sites.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(sites[-1].terminate)
        ids = ", ".join(f"{name} {site.pid}" for name, site in zip(NAMES, sites, strict=True))
        print(f"Kill one of these processes, and the others go on: {ids}", flush=True)
        codes = [site.wait() for site in sites]
        if 0 not in codes:
            sys.exit("error: no site finished. Their messages are above.")

"""Telling an error that the user can mend, which a command shows as one line, from a bug."""

import contextlib
import dis
import signal
import sys
from collections.abc import Callable, Iterator

import jax


def _is_raised_by_this_library(error: BaseException) -> bool:
    """Whether one of its `raise` statements made the error, and not a call that went wrong."""
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if innermost is None:
        return False
    frame = innermost.tb_frame
    package = frame.f_globals.get("__package__") or ""
    operation = dis.opname[frame.f_code.co_code[innermost.tb_lasti]]
    return package.partition(".")[0] == __package__ and operation == "RAISE_VARARGS"


def in_words(error: BaseException) -> str | None:
    """The message for a refusal, or for a failure of a disk or a network. None for a bug."""
    # A full disk is RESOURCE_EXHAUSTED too, in the words of Orbax.
    if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
        return f"{error}\nThe devices are out of memory. Lower --micro-batch, or use more of them."
    is_refusal = isinstance(error, ValueError | RuntimeError) and _is_raised_by_this_library(error)
    return str(error) if is_refusal or isinstance(error, OSError) else None


@contextlib.contextmanager
def as_one_line(escaped: Callable[[str], str] = str) -> Iterator[None]:
    """Exits with the message of such an error, and quietly on Ctrl-C. A bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        words = in_words(error)
        if words is None:
            raise
        sys.exit(f"error: {escaped(words)}")

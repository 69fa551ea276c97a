"""The processes of one site: the first talks to the store, and all hear of SIGTERM together."""

import concurrent.futures
import itertools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import jax
from jax.experimental import multihost_utils

from demo_optax._base import _host
from demo_optax.sites._runtime import Runtime

T = TypeVar("T")

# The longest that a process waits in one collective, or before it notices SIGTERM.
_SECONDS_A_LOOK = 0.25


class Interrupted(BaseException):
    """Cuts off a wait of `sync`."""


class Job:
    """`terminated` is whether SIGTERM has come. All processes see it change at the same call."""

    def __init__(self) -> None:
        self.terminated = self._catches = False
        self._handler: Callable[[int, FrameType | None], object] | int | None = None
        self._looks = itertools.count()

    def catch_sigterm(self) -> None:
        # With several processes JAX has its own handler, which tells them all.
        if jax.process_count() == 1:
            if threading.current_thread() is not threading.main_thread():
                raise ValueError("catch_sigterm=True needs the main thread. Call join from there.")
            self._handler = signal.signal(signal.SIGTERM, self._note)
        self._catches = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.terminated = True
        if callable(self._handler):
            self._handler(number, frame)

    def release_sigterm(self) -> None:
        ours = self._catches and signal.getsignal(signal.SIGTERM) == self._note
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler or signal.SIG_DFL)

    def must_end(self) -> bool:
        """All processes call it at the same places."""
        if self._catches and not self.terminated and jax.process_count() > 1:
            self.terminated = multihost_utils.reached_preemption_sync_point(next(self._looks))
        return self.terminated

    def lead(self, fn: Callable[[], T]) -> T:
        """Calls `fn` in the first process, and gives all of them its result or its exception."""
        return fn() if jax.process_count() == 1 else self._watch(fn, lambda: False)

    def lead_until_sigterm(self, fn: Callable[[], T]) -> T:
        return self._watch(fn, self.must_end) if self._catches else self.lead(fn)

    def _watch(self, fn: Callable[[], T], gives_up: Callable[[], bool]) -> T:
        """An accelerator's runtime may end a job whose collective has waited for minutes."""
        future = Runtime().spawn(fn) if jax.process_index() == 0 else None
        while True:
            outcome = None
            if future and concurrent.futures.wait([future], _SECONDS_A_LOOK).done:
                error = future.exception()
                outcome = (None if error else future.result()), error
            outcome = outcome if jax.process_count() == 1 else _host.from_first(outcome)
            if outcome is not None:
                result, error = outcome
                if error:
                    raise error
                return result  # type: ignore[return-value]
            if gives_up():
                raise Interrupted

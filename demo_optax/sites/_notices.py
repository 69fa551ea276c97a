"""Telling a site why its work does not count, and what to change."""

from collections.abc import Callable

from demo_optax.sites import _format, _rules
from demo_optax.sites._account import Flight
from demo_optax.sites._format import Name
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._runtime import log

_ROUNDS_BETWEEN_REPEATS = 64
# A site that computes for less than this share of a round is told so.
_MOSTLY_IDLE = 0.5
_OPPOSED = -0.04


class Notices:
    """`publish` puts a note where `status` shows it."""

    def __init__(self, run: Run, name: Name, publish: Callable[[str], None]) -> None:
        self.run, self.name, self.publish = run, name, publish
        self._told: dict[str, int] = {}

    def _tell(self, kind: str, number: int, text: str, own: bool = True) -> None:
        if own:
            self.publish(text)
        if number >= self._told.get(kind, -_ROUNDS_BETWEEN_REPEATS) + _ROUNDS_BETWEEN_REPEATS:
            self._told[kind] = number
            log.warning("%s", text)

    def landed(self, manifest: Manifest, void: Flight | None) -> None:
        number, own = manifest.round, manifest.sites.get(self.name)
        for name, reason in manifest.left_out.items():
            log.warning("Round %d left out the payload of %s: %s.", number, name, reason)
        if manifest.rewind is not None:
            log.warning("Round %d goes back to step %d.", number, manifest.rewind * self.run.every)
        if any(entry.name == self.name and entry.share for entry in manifest.entries):
            self.publish("")
        if own and _rules.uses_tokens(manifest.sites) and self.name in manifest.names:
            self._tokens(manifest)
        if void and void.ticket.made >= manifest.course.since and not manifest.last:
            self._void(manifest, void)
        for name, site in manifest.sites.items():
            if site.suspect and name in manifest.names:
                self._suspect(manifest, name)
        if own and own.score < _OPPOSED and not any(x.suspect for x in manifest.sites.values()):
            text = (
                f"{self.name} scores {own.score:.3f}, so the sites work against each other, and no "
                "majority says which is broken. Compare their losses in status."
            )
            self._tell("opposed", number, text)
        if self.name in manifest.course.exclude:
            text = f"{self.name} is excluded, so its work has no weight until it is included again."
            self._tell("excluded", number, text)

    def _void(self, manifest: Manifest, void: Flight) -> None:
        if self.name in manifest.names:  # with an earlier life's payload
            return
        limit = f"over {_format.OLDEST} rounds late" if self.run.format > 1 else "late"
        size = len(void.parcel.payload)
        seconds = manifest.seconds or _rules.round_seconds(self.run, manifest)
        rate = f" A payload a round needs {8e-6 * size / seconds:.3g} Mbit/s." if seconds else ""
        fix = (
            "amend the run to a lower top_k" if self.run.format > 1 else "raise grace at all sites"
        )
        self._tell(
            "void",
            manifest.round,
            f"The payload of {self.name} was {limit} and does not count, so it sends that work "
            f"again.{rate} If it was not paused, give it a faster uplink, or {fix}.",
        )

    def _suspect(self, manifest: Manifest, name: Name) -> None:
        others = [x.score for key, x in manifest.sites.items() if key != name and not x.away]
        outcome = (
            "It has no weight until it recovers"
            if self.run.guard
            else "If it is broken, exclude it"
        )
        self._tell(
            f"suspect {name}",
            manifest.round,
            f"In round {manifest.round}, {name} scores {manifest.sites[name].score:.3f}, and "
            f"others up to {max(others, default=0):.3f}. Check its data, its tokenizer and its "
            f"code. Quite other data looks the same. {outcome}.",
            own=name == self.name,
        )

    def _tokens(self, manifest: Manifest) -> None:
        own, length = manifest.sites[self.name], _rules.round_seconds(self.run, manifest)
        if not own.batch:
            text = f"Other sites give sync their tokens, and {self.name} does not. Pass tokens=."
            self._tell("tokens", manifest.round, text)
        elif 0 < (busy := own.pace * self.run.every) < _MOSTLY_IDLE * length:
            self._tell(
                "idle",
                manifest.round,
                f"{self.name} computes for {busy / length:.0%} of a round, and then waits. Raise "
                f"its batch, or accumulate gradients, about {length / busy:.0f}-fold.",
            )

"""A run's history as one HTML file."""

import html
import itertools
from collections.abc import Sequence

from demo_optax.sites import _amendments, _charts, _history, _status
from demo_optax.sites._charts import Axis
from demo_optax.sites._format import Name
from demo_optax.sites._objects import Location
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._runtime import Runtime
from demo_optax.sites._status import Status
from demo_optax.sites._store import Store

MOST_ROUNDS, _REQUESTS_AT_ONCE = 800, 16
_ON_TIME, _LATE, _NO_WEIGHT, _LEFT_OUT = "on time", "late", "guarded or excluded", "left out"
_COLOURS = {_ON_TIME: _charts.ACCENT, _LATE: "#8fbcf5", _NO_WEIGHT: "#f59f00", _LEFT_OUT: "#c92a2a"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff;
  max-width: 1000px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.6em 0 .2em } p { margin: .3em 0 }
svg { width: 100%; font-size: 11px; fill: #52606d } polyline { fill: none; stroke-linecap: round }
.grid { stroke: #e4e7eb } .mark { stroke: #1f2933; stroke-dasharray: 3 3 }
.legend span { margin-right: 1.2em; display: inline-block }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
.wide { overflow-x: auto } table { border-collapse: collapse; font-size: 13px }
th, td { text-align: left; padding: .2em 1em .2em 0; border-bottom: 1px solid #e4e7eb;
  vertical-align: top; white-space: nowrap }
td:last-child, td:first-child { white-space: normal; min-width: 6em }
"""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = row("th", header) + "".join(row("td", cells) for cells in rows)
    return f'<div class="wide"><table>{body}</table></div>'


def _sample(store: Store, run: Run, last: Manifest) -> list[Manifest]:
    count = last.round + 1
    # Sites that send in every second round would be missed by an even stride.
    stride = -(-count // MOST_ROUNDS) | 1
    rounds = sorted({*range(1, count, stride), count} - {0})
    return store.runtime.each(lambda n: _history.after(store, run, n), rounds, _REQUESTS_AT_ONCE)


def _part_in(manifest: Manifest, name: Name) -> str:
    for entry in manifest.entries:
        if entry.name == name:
            return _NO_WEIGHT if not entry.share else _LATE if entry.age else _ON_TIME
    return _LEFT_OUT if name in manifest.left_out else ""


def _spans(steps: list[int], manifests: list[Manifest], name: Name) -> list[tuple[int, int, str]]:
    parts = ((step, _part_in(x, name)) for step, x in zip(steps, manifests, strict=True))
    spans, start = [], 0
    for part, group in itertools.groupby(parts, lambda pair: pair[1]):
        end = list(group)[-1][0]
        spans += [(start, end, _COLOURS[part])] if part else []
        start = end
    return spans


def _site_colours(status: Status, manifests: list[Manifest]) -> dict[str, str]:
    """With many sites, only those that were ever suspect stand out."""
    suspects = {name for x in manifests for name, site in x.sites.items() if site.suspect}
    names = status.sites if len(status.sites) <= len(_charts.COLOURS) else sorted(suspects)
    return dict(
        zip(names, _charts.COLOURS if names is status.sites else _charts.COLOURS[1:], strict=False)
    )


def _sections(run: Run, status: Status, manifests: list[Manifest], axis: Axis) -> dict[str, str]:
    steps = [_history.step_after(run, manifest) for manifest in manifests]
    history, sections = list(zip(steps, manifests, strict=True)), {}

    def single(title: str, points: _charts.Points) -> None:
        sections[title] = axis.lines(title, {title: points}, {title: _charts.ACCENT})

    names = {name for manifest in manifests for name in manifest.metrics} - {"loss"}
    for name in ["loss", *sorted(names)[:15]]:
        values = ((step, manifest.metrics.get(name)) for step, manifest in history)
        single(f"Metric: {name}", [(step, x) for step, x in values if x is not None])
    rows = {name: _spans(steps, manifests, name) for name in status.sites}
    title = "Who was in which round"
    sections[title] = axis.bands(title, rows) + _charts.legend(_COLOURS)
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in status.sites}
    for step, manifest in history:
        for name in manifest.names:
            if name in scores and manifest.standings[name].scored:
                scores[name].append((step, manifest.standings[name].score))
    sections["Scores"] = axis.lines("Scores", scores, _site_colours(status, manifests))
    rates = ((step, manifest.numbers.get("learning_rate")) for step, manifest in history)
    single("Learning rate", [(step, rate) for step, rate in rates if rate is not None])
    single("Megabytes of payloads so far", [(step, x.sent / 1e6) for step, x in history if x.sent])
    return sections


def report(location: Location) -> str:
    store = Store(location, Runtime())
    run = _history.require_run(store)
    last = _history.latest(store, run)
    status, manifests = _status.read(store, run, last), _sample(store, run, last)
    amendments = _status.amendments(store, run, last, _amendments.verdicts(store, run, last))
    marks = [
        (min((x.round + 1) * run.every, status.step), str(x.number), x.change)
        for x in amendments
        if x.round is not None and x.outcome == "accepted"
    ]
    lines = status.summary()
    lines += (
        [f"The plots show {len(manifests):,} of the rounds."]
        if len(manifests) < status.rounds
        else []
    )
    lines += ["A dashed line is an amendment, with its number."] if marks else []
    sections = _sections(run, status, manifests, Axis(status.step, marks))
    sections["Sites"] = _table(*status.site_table())
    sections |= {"Amendments": _table(*_status.amendment_table(amendments))} if amendments else {}
    title = html.escape(f"The run in {store.label}")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
            "style-src 'unsafe-inline'\">",
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *(f"<p>{html.escape(line)}</p>" for line in lines),
            *(f"<h2>{html.escape(name)}</h2>{body}" for name, body in sections.items()),
            "</html>\n",
        ]
    )

"""Whether slow, small and late sites help a run, at equal tokens."""

import statistics
from pathlib import Path

from benchmarks import measure
from benchmarks.sites import tiny
from benchmarks.sites.company import Company, Member

QUICK = [Member("a", 12), Member("b", 12)]
RUNS = {
    "four even sites": [Member(name) for name in "abcd"],
    "two quick, one slow and one late": [*QUICK, Member("c", slower=2), Member("d", 4, upload=0.8)],
    "the quick ones alone": QUICK,
}


def main() -> None:
    parser = measure.parser(__doc__, "site_uneven")
    parser.add_argument("--text", type=Path, help="(Python's standard library)")
    parser.add_argument("--steps", type=int, default=640)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    task = tiny.Task(args.text, layers=1, context=32)
    company, rows = Company(task, tiny.recipe(0.01, args.steps), args.steps), []
    for name, members in RUNS.items():
        outcomes = [company.train(members, seed) for seed in range(args.seeds)]
        ages = [e.age for x in outcomes for m in x.manifests for e in m.entries if e.name == "d"]
        rows.append(
            {
                "sites": name,
                "tokens that counted": round(
                    statistics.mean(x.manifests[-1].tokens for x in outcomes)
                ),
                "d's late payloads": f"{statistics.mean(map(bool, ages)):.0%}" if ages else "",
                "loss": f"{statistics.mean(x.loss for x in outcomes):.3f}",
                "by seed": ", ".join(f"{x.loss:.3f}" for x in outcomes),
            }
        )
        print(rows[-1], flush=True)
    measure.record(args.out, {"Uneven sites": rows})


if __name__ == "__main__":
    main()

"""The docs' code blocks, the notebooks, the Linen example and the benchmark commands all run."""

import inspect
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import demo_optax as dx
from tests.launch import ROOT, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
slow = pytest.mark.slow


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def pages_with(language, pages=PAGES):
    found = [page for page in pages if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def run(folder, *command, **variables):
    variables["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    result = subprocess.run(command, cwd=folder, env=environment() | variables, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_the_api_page_has_every_public_module():
    listed = re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    modules = [name for name in dx.__all__ if inspect.ismodule(getattr(dx, name))]
    assert set(listed) == {
        "demo_optax",
        *(f"demo_optax.{name}" for name in [*modules, "nn", "sites"]),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_block_escapes(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / target).exists(), target
    # pycon blocks are the docstrings' doctests, and text blocks are not code.
    assert set(re.findall(r"(?m)^```(.*)", text)[::2]) <= {"python", "sh", "pycon", "text"}


@slow
@pages_with("python")
def test_python_blocks(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    run(tmp_path, sys.executable, "page.py", JAX_NUM_CPU_DEVICES="8")


@slow
@pages_with("sh", PAGES[1:])  # .ci/run runs the README's
def test_shell_blocks(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run(tmp_path, "bash", "-ec", "\n".join(blocks(page, "sh")))


@slow
@pytest.mark.parametrize("name", ["demo", "onebit", "domino"])
def test_notebooks_run_and_plot(name):
    convert = ("-m", "nbconvert", "--execute", "--to", "notebook", "--stdout", f"{name}.ipynb")
    assert "image/png" in run(ROOT / "notebooks", sys.executable, *convert)


@slow
def test_the_linen_example_learns_on_few_bytes(tmp_path):
    printed = run(tmp_path, sys.executable, ROOT / "examples/linen_batchnorm.py")
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.95
    sizes = re.findall(r"always +([\d,]+)", printed)
    assert 0 < sum(int(size.replace(",", "")) for size in sizes) < 3000


@slow
@pytest.mark.parametrize(
    "command, record",
    [
        ("speed --width 64 --rounds 1", "speed_jax_0.10"),
        ("speed --muon --width 64 --rounds 1", "speed_muon"),
        ("stages --width 64 --rounds 1", "stages"),
        ("compile_time --leaves 1", "compile_time"),
        ("domino_speed --layers 1 --rounds 1", "domino_speed"),
    ],
)
def test_benchmarks_give_the_recorded_rows_at_a_small_size(command, record, tmp_path):
    def rows(path):
        tables = json.loads(path.read_text(encoding="utf-8"))
        return [row for table in tables.values() if isinstance(table, list) for row in table]

    run(tmp_path, sys.executable, "-m", *f"benchmarks.{command} --out results.json".split())
    recorded = rows(ROOT / f"benchmarks/results/{record}.json")
    for new, old in zip(rows(tmp_path / "results.json"), recorded, strict=True):
        labels = {key: value for key, value in old.items() if not isinstance(value, float)}
        assert new.keys() == old.keys() and labels.items() <= new.items()
        figures = [new[key] for key in new.keys() - labels.keys()]
        assert all(0 <= x < math.inf for x in figures) and max(figures) > 0


@slow
def test_the_quality_tables_follow_from_the_recorded_runs(tmp_path):
    recorded = ROOT / "benchmarks/results"
    shutil.copy(recorded / "quality.jsonl", tmp_path)
    run(tmp_path, sys.executable, "-m", "benchmarks.quality", "--out", ".")
    assert (tmp_path / "quality.md").read_bytes() == (recorded / "quality.md").read_bytes()

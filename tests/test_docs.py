"""The examples in the README and the manual are true, and their links lead somewhere."""

import doctest
import re
import shutil

import pytest

import ndlayout as nl
from benchmarks import report
from tests.support.peers import require_onednn
from tests.support.process import PAGES, ROOT

CPUS = {"znver4": "AMD Zen 4", "znver5": "AMD Zen 5", "icelake-server": "Intel Ice Lake"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, request):
    if page.name == "onednn.md":
        require_onednn()
    if page.name == "gpu.md":
        request.getfixturevalue("gpu")
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8").replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_name():
    """Members of classes and of submodules need no list."""
    text = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "api")
    lists = " ".join(re.findall(r"members: \[([^]]*)]", text))
    listed = {*re.findall(r"\w+", lists), *re.findall(r"::: ndlayout\.(\w+)", text)}
    public = {name: getattr(nl, name) for name in dir(nl) if not name.startswith("_")}
    for name, value in public.items():
        home = getattr(value, "__module__", getattr(value, "__package__", ""))
        assert name in listed if home.startswith("ndlayout") else f"`{name}`" in text, name


def test_the_readme_repeats_the_current_means():
    readme, page = (
        (ROOT / "README.md").read_text("utf-8"),
        (report.DOCS / "performance.md").read_text("utf-8"),
    )
    for title in report.TITLES.values():
        row = re.search(rf"(?m)^\| \[{title}\].*", page)[0]
        _, _, limits, leads, cpu = row.strip("| ").split(" | ")
        assert f"| {title} | {limits} | {leads} |" in readme
        assert f"means from {CPUS[cpu]}," in readme


def test_a_benchmark_writes_each_figure_once(tmp_path, monkeypatch):
    names = "performance.md", "measurements.md"
    pages = [shutil.copyfile(report.DOCS / name, tmp_path / name) for name in names]
    monkeypatch.setattr(report, "DOCS", tmp_path)
    monkeypatch.setattr(report, "_hardware", lambda: "A CPU (model, 256-bit vectors)")
    cases = {name: {"ndlayout": 1, "copy": 1 / n, "NumPy": 7} for name, n in [("x", 100), ("y", 4)]}
    report.write("crops", report.markdown({1: cases, 8: cases}))
    rows = [["Idiom", "µs", "ratio"], ["---"] * 3, ["x", "1", "2"], ["**Worst**", "", "**2.00**"]]
    report.write("idioms", report.table(rows, ["NumPy"]))

    means, tables = (page.read_text("utf-8") for page in pages)
    assert "#crops) | 1, 8 | 20.00, 20.00 | 7.00, 7.00 | model |\n" in means
    assert "| Idiom | ratio | CPU |\n| --- | --- | --- |\n| Worst | 2.00 | model |\n" in means
    assert "| x | 1000000 | 100.00 | 7.00 | NumPy |" in tables
    assert "| **" not in tables
    with pytest.raises(LookupError, match="unknown"):
        report.write("unknown", "")

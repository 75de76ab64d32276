"""The sweep of `benchmarks/interfaces` forgets no public name. Nothing is timed here."""

import shutil

import pytest

import ndlayout as nl
from benchmarks import interfaces, report
from benchmarks.interfaces import case, names, tables
from ndlayout._cli import main


def test_every_public_name_has_a_case_or_a_reason():
    assert names.forgotten(interfaces.CASES) == []


def test_no_case_or_reason_is_stale():
    public, timed = {*names.public()}, names.timed(interfaces.CASES)
    assert (timed | names.EXCUSED) - public == {"exported C"}
    assert not timed & names.EXCUSED
    assert len({one.name for one in interfaces.CASES}) == len(interfaces.CASES)


def test_the_sweep_names_what_is_new(monkeypatch):
    monkeypatch.setattr(nl.image, "__all__", [*nl.image.__all__, "blur"])
    monkeypatch.setattr(nl.image, "blur", lambda: None, raising=False)
    monkeypatch.setattr(nl.Layout, "fold", lambda self: None, raising=False)
    commands = [*main.list_commands(None), "mend"]
    monkeypatch.setattr(main, "list_commands", lambda context: commands)
    monkeypatch.setattr(report, "table", lambda rows, peers: "A table\n\nA CPU")
    assert "reason: `Layout.fold`, `image.blur`, `ndlayout mend`." in interfaces.markdown({1: {}})


@pytest.mark.parametrize("peer", ["[1.0, 2.1]", "[[1.0, 2.0]]", "[1, 3]", "[1.0, 2.0] => _[::-1]"])
def test_a_case_whose_results_differ_is_refused(peer):
    right, wrong = case.cases(
        {"right": ("nl.arange(1, 3)", "[1.0, 2.0]"), "wrong": ("nl.arange(1, 3)", "[1, 2]", peer)},
        lambda size: {},
    )
    with case.checked(right, "small"):
        pass
    with pytest.raises(AssertionError, match="'wrong'"), case.checked(wrong, "small"):
        pass


def test_what_has_no_peer_stays_out_of_the_means(tmp_path, monkeypatch):
    titles = "performance.md", "measurements.md"
    pages = [shutil.copyfile(report.DOCS / title, tmp_path / title) for title in titles]
    monkeypatch.setattr(report, "DOCS", tmp_path)
    monkeypatch.setattr(report, "_hardware", lambda: "A CPU (model, 256-bit vectors)")
    pairs = {"add": (8e-6, 1e-6), "abs": (1e-6, 2e-6), "ndlayout formats": (0.25, None)}
    times = {name: dict.fromkeys(case.SIZES, pair) for name, pair in pairs.items()}
    report.write("interfaces", tables.markdown(times, []))

    means, rows = (page.read_text("utf-8") for page in pages)
    assert "| large | Python: geometric mean of 2, of which 1 are within twice | 2.00 |" in means
    assert "| small | `add` | 8 | 1 | 8.0 |" in rows
    assert "| `ndlayout formats` | 250,000 | 250,000 |" in rows

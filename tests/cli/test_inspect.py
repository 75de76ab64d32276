import json

import numpy as np
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from ndlayout._files import slabs
from tests.support import oracle

LOGICAL = np.arange(-20, 100, dtype=np.float32).reshape(2, 5, 3, 4)


@pytest.fixture(autouse=True)
def tiny_slabs_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slabs, "CHUNK", 64)
    monkeypatch.setattr(slabs, "LARGEST_SLAB", 64)


def inspect(line):
    result = CliRunner().invoke(main, f"inspect {line}", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def records(line):
    return json.loads(inspect(f"{line} --json"), parse_constant=pytest.fail)["tensors"]


@pytest.mark.parametrize(("fill", "dirty"), [(0, 0), (np.nan, 72), (-0.0, 72)])
def test_padding_is_reported_and_never_counted_among_the_values(fill, dirty):
    values = LOGICAL.copy()
    values[0, :4, 0], values[1, 4, 2, 3] = np.nan, np.inf
    oracle.pack(values, "aBcd4b", fill).tofile("dump.bin")
    finite = values[np.isfinite(values)].astype(float)
    said = "dump.bin --from nChw4c --shape 2x5x3x4 --from-dtype float"
    assert records(said) == [
        {"name": "array", "shape": [2, 5, 3, 4], "dtype": "float32", "layout": "nChw4c"}
        | {"format": "aBcd4b", "bytes": 768, "padding": 0.375, "dirty_padding": dirty}
        | {"min": finite.min(), "max": finite.max(), "mean": pytest.approx(finite.mean(), 1e-14)}
        | {"nans": 16, "infinities": 1}
    ]
    assert ("37.5%, 72 dirty" in inspect(said)) == bool(dirty)


def test_gaps_can_be_dirty_too():
    np.uint8([[1, 0, 0, 9], [3, 4, 0, 0]]).tofile("dump.bin")
    (found,) = records("dump.bin --from ab,stride=a:4 --shape 2,2 --from-dtype u8")
    assert (found["padding"], found["dirty_padding"], found["max"]) == (0.5, 1, 4)


def test_every_kind_of_dtype_and_shape():
    cases = {
        "bool": (np.array([True, False]), [False, True, 0.5]),
        "exact": (np.uint64([2**64 - 1, 2**64 - 3]), [2**64 - 3, 2**64 - 1, 2.0**64]),
        "huge": (np.full(32, 2.0**1023), [2.0**1023] * 3),
        "bfloat16": (np.ones(1000, oracle.BFLOAT16), [1, 1, pytest.approx(1, 1e-14)]),
        "float8": (nl.asarray([1, 2]).to(dtype="float8_e5m2"), [1, 2, 1.5]),
        "complex": (np.complex64([3 + 4j, 1]), [1, 5, 3]),
        "scalar": (np.float16(2), [2, 2, 2]),
        "empty": (np.zeros((0, 3)), [None] * 3),
        "nan": (np.array([np.nan]), [None] * 3),
    }
    nl.save("a.safetensors", {name: values for name, (values, _) in cases.items()})
    found = {r["name"]: [r["min"], r["max"], r["mean"]] for r in records("a.safetensors")}
    assert found == {name: expected for name, (_, expected) in cases.items()}
    assert inspect("a.safetensors").endswith("9 tensors, 1,042 elements, 2,302 bytes.\n")


def test_names_stay_text_and_values_can_be_left_unread():
    nl.save("a.safetensors", {"\x1b[2J[red]:smile:\n": LOGICAL, "b": LOGICAL})
    heading, row, _ = inspect("a.safetensors --skip b --no-values").splitlines()
    assert heading.split() == ["name", "shape", "dtype", "layout"]
    assert row.startswith(r"\x1b[2J[red]:smile:\n ")


def test_a_file_without_tensors():
    nl.save("a.safetensors", {})
    assert inspect("a.safetensors") == "0 tensors, 0 elements, 0 bytes.\n"

"""A conversion that destroys values needs `--lossy`."""

import os
from pathlib import Path

import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.command import run
from tests.support.systems import needs_links

pytestmark = pytest.mark.usefixtures("in_own_folder")

INDEX = "model.safetensors.index.json"
WEIGHTS = {"norm": np.ones((1, 1), "f4"), "w": np.float32([[0.5] * 7 + [-0.01, 3]])}
NORMAL = np.random.default_rng(0).normal(size=4000).astype("f4")
RANGE, ZERO = "out of its range", "flushed to 0"


def folder():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("out", ["a.safetensors", "b.safetensors", "b.npz", "b.gguf", INDEX])
def test_the_refusal_has_the_count_and_the_fix(out):
    nl.save("a.safetensors", {n: x.astype(oracle.BFLOAT16) for n, x in WEIGHTS.items()})
    before = folder()
    message = run(f"convert a.safetensors {out} --dtype i8", 2).stderr
    assert "tensor 'w': in int8, 8 of 9 values are flushed to 0" in message and "--lossy" in message
    assert folder() == before
    run(f"convert a.safetensors {out} --dtype i8 --lossy")
    assert nl.load(out)["w"].tolist() == [[0] * 8 + [3]]


@pytest.mark.parametrize(
    ("held", "values", "options", "harm"),
    [
        ("f4", [*NORMAL, 1e5], "f16", f"1 of 4,001 values is {RANGE}, such as 100000"),
        ("f4", [np.nan, -65520], "f16", f"1 of 2 values is {RANGE}"),
        ("f4", [3.4e38], "bf16", RANGE),
        ("f8", [1e39], "f32", RANGE),
        ("i4", [70000], "f16", RANGE),
        ("f4", NORMAL * 1e-9, "f16", ZERO),
        ("f4", [1, 1e-9, 1e-9], "f16", ZERO),
        ("f2", [0.5, 1, 2, 3], "i32", ZERO),
        ("f2", [-1, 255.5, 256, 3], "u8", f"2 of 4 values are {RANGE}"),
        ("f2", [0.9, 7, 8, -8], "i4", f"{RANGE}, such as 8 and 1 of 4 values is {ZERO}"),
        ("f4", [1, np.nan], "i8", RANGE),
        ("f4", [2.0**31], "i32", RANGE),
        ("f4", [448, 500], "e4m3", f"1 of 2 values is {RANGE}"),
        ("f4", [1, np.inf], "e4m3", RANGE),
        ("f4", [1, np.nan], "fp4", RANGE),
        ("f4", [1, -2], "e8m0", RANGE),
        ("i4", [0, 1, 2], "bool", RANGE),
        ("f4", [0.2, 0.9], "bool", RANGE),
        ("i8", [50256, 7], "i16", RANGE),
        ("i8", [-(2**31) - 1], "i32", RANGE),
        ("i1", [-128, 7], "u8", RANGE),
        ("u1", [8, 7], "i4", RANGE),
        ("u8", [2**63, 7], "i64", RANGE),
        ("c8", [1, 2j], "f32", "imaginary"),
        ("c16", [1e300j], "c64", RANGE),
        ("f4", NORMAL, "i8 --scale 1e-6", RANGE),
        ("f4", NORMAL, "u8 --scale 0.05", RANGE),
        ("f4", [1, 2], "i8 --scale 0.1 --zero-point 120", RANGE),
        ("f4", NORMAL, "e4m3 --scale 1e-3", RANGE),
        ("f4", NORMAL, "i8 --scale 100", ZERO),
        ("f4", NORMAL, "i8 --scale 1e30", ZERO),
        ("i1", [127], "f16 --scale 1000", RANGE),
    ],
)
def test_what_destroys_values(held, values, options, harm):
    np.save("a.npy", np.array(values, held))
    assert harm in run(f"convert a.npy b.npy --dtype {options}", 2).stderr
    assert os.listdir() == ["a.npy"]


@pytest.mark.parametrize(
    ("held", "values", "options"),
    [
        ("f4", [65519, np.inf, -np.inf, np.nan, 0], "f16"),
        ("f4", [1, 2, 3, 1e-10], "f16"),
        ("f4", NORMAL * 1e-5, "f16"),
        ("f4", [0, 0, -128, 127], "i8"),
        ("f4", [-(2.0**31)], "i32"),
        ("f4", [0.5] + [2.5] * 199, "u8"),
        ("f4", [0.5, -0.25, np.nan], "e4m3"),
        ("f4", [], "i8"),
        ("f4", 0, "i8"),
        ("i8", [-32768, 32767], "i16"),
        ("i8", [2**40 + 1], "f32"),
        ("u8", [0, 2**63 - 1], "i64"),
        ("f4", [0, 1], "bool"),
        ("?", [True, False], "i4"),
        ("c8", [1, 2], "f16"),
        ("f4", [1, -1], "i8 --scale 0.0078125"),
        ("f4", NORMAL, "i4 --scale 0.6"),
        ("f4", [0.9] + [1e-4] * 999, "u8 --scale 0.004"),
        ("i1", [127, 0], "f16 --scale 0.5"),
    ],
)
def test_rounding_is_silent_even_in_place(held, values, options):
    np.save("a.npy", np.array(values, held))
    assert run(f"convert a.npy a.npy --dtype {options}").stderr == ""
    assert nl.load("a.npy").dtype != held


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_masks_and_idle_biases_do_not_stop_a_model(dtype):
    """As in GPT-Neo and DETR."""
    model = {
        "attention.masked_bias": np.float32(-1e9),
        "causal_mask": np.float32([0, np.finfo("f4").min]),
        "k_proj.bias": NORMAL * np.float32(1e-8),
    }
    nl.save("a.safetensors", model)
    run(f"convert a.safetensors b.safetensors --dtype {dtype}")
    with np.errstate(over="ignore"):
        for name, x in nl.load("b.safetensors").items():
            assert x.tolist() == model[name].astype(x.dtype).tolist() and x.dtype == dtype


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [
        ("mask", [1e9], "f16"),
        ("mask", [-1e9], "e4m3"),
        ("mask_head.weight", [-1e9], "f16"),
        ("fc.bias", [1e-4], "e4m3"),
        ("fc.weight", [1e-9], "f16"),
    ],
)
def test_a_name_excuses_nothing_else(name, values, dtype):
    nl.save("a.safetensors", {name: np.float32(values)})
    assert "--lossy" in run(f"convert a.safetensors b.safetensors --dtype {dtype}", 2).stderr


def test_every_slab_is_counted():
    values = np.ones((1100, 1000), "f4")
    values[0, 0] = values[-1, -1] = 1e5
    np.save("a.npy", values)
    assert "2 of 1,100,000" in run("convert a.npy b.bin --dtype f16 --to F", 2).stderr


@pytest.mark.parametrize(
    "out",
    ["a.bin", "hard.bin", *(pytest.param(n, marks=needs_links) for n in ("l.bin", "l/a.bin"))],
)
@pytest.mark.parametrize(("options", "lost"), [("--offset 16 --shape 4", 384), ("--offset 8", 8)])
def test_a_part_of_a_dump_does_not_replace_it(out, options, lost):
    NORMAL[:100].tofile("a.bin")
    os.link("a.bin", "hard.bin")
    if out.startswith("l"):
        os.symlink("a.bin", "l.bin")
        os.symlink(".", "l")
    command = f"convert a.bin {{}} --from-dtype f32 {options}"
    assert f"would lose {lost} bytes" in run(command.format(out), 2).stderr
    run(command.format("new.bin"))
    run(command.format(f"{out} --lossy"))
    assert os.path.getsize(out) == os.path.getsize("new.bin") == 400 - lost


@pytest.mark.parametrize("name", ["a.safetensors", INDEX])
def test_an_extract_does_not_replace_its_source(name):
    nl.save(name, WEIGHTS)
    assert "would lose 1 tensor" in run(f"convert {name} {name} --only w --extract", 2).stderr
    assert list(nl.load(name)) == list(WEIGHTS)

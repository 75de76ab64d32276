"""`ndlayout compare` and `inspect` on folders and on files of many tensors."""

import itertools
import json
import os
import re
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from PIL import Image

import ndlayout as nl
from tests.support import oracle
from tests.support.command import run
from tests.support.systems import WINDOWS, needs_links


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X = normal(1, 32, 5, 6)


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("device")
    os.mkdir("golden")


def compared(options="", status=0, sides="device golden"):
    output = run(f"compare {sides} {options} --json", status).stdout
    return json.loads(output, parse_constant=pytest.fail)


def layers(count=4, broken=lambda values: values, dtype="i1"):
    """The third is broken."""
    for number in range(count):
        np.save(f"golden/l{number}.npy", values := normal(1, 32, 5, 6, seed=number))
        values = broken(values) if number == 2 else values
        stored = np.rint(values / 0.04).clip(-128, 127) if dtype == "i1" else values
        oracle.pack(stored.astype(dtype), "aBcd16b").tofile(f"device/l{number}.bin")


def test_names_pair_across_formats_and_mangling():
    names = ["/a/Conv_0", "b/Relu:0", "c/Relu:0", "d.1", "e/f", "g/h:1", "i.0.conv", "j", "k"]
    np.savez("golden.npz", **dict.fromkeys([*names, "fused"], X))
    os.mkdir("device/g")
    nested = "g/h_1.raw" if WINDOWS else "g/h:1.raw"  # Windows has no colon in a name
    for name in "_a_Conv_0.bin", "b_Relu_0.raw", "c_Relu.dat", nested, "i.0.conv", "extra.bin":
        X.tofile(f"device/{name}")
    np.savetxt("device/d_1.txt", X.reshape(32, -1))
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "device/e%2Ff.pb")
    np.savez("device/j.npz", X)
    torch.save(torch.from_numpy(X), "device/k.pt")
    for name in ".DS_Store", "run.log", "graph.json":
        Path("device", name).touch()
    report = compared("", 1, "device golden.npz")
    assert [(row["partner"], row["equal"]) for row in report["tensors"].values()] == [
        (name, True) for name in names
    ]
    assert (report["only_in_a"], report["only_in_b"]) == (["extra"], ["fused"])
    assert compared("--ignore-unpaired", 0, "device golden.npz")["passed"]
    assert list(compared("--only /a/*", 0, "device golden.npz")["tensors"]) == ["_a_Conv_0"]


def test_a_spelling_that_fits_two_names_pairs_neither():
    np.savez("a.npz", **{"x_1": 1, "y_1": 2, "y.1": 3})
    np.savez("b.npz", **{"x.1": 1, "x/1": 1, "y.1": 3, "y/1": 2})
    report = compared("", 1, "a.npz b.npz")
    assert {n: row["partner"] for n, row in report["tensors"].items()} == {
        "y_1": "y/1",
        "y.1": "y.1",
    }
    assert report["only_in_a"] == ["x_1"]
    run("compare a.npz b.npz --only y/1")


def test_the_order_is_natural_unless_a_file_has_its_own():
    tensors = {"stem": X, "layer2": X, "layer10": X, "layer2.steps": np.arange(3)}
    for name, values in tensors.items():
        np.save(f"device/{name}.npy", values)
    np.savez("run.npz", **tensors)
    safetensors.numpy.save_file(tensors, "sorted.safetensors")
    natural = ["layer2", "layer2.steps", "layer10", "stem"]
    for sides, order in {
        "device device": natural,
        "device sorted.safetensors": natural,
        "device run.npz": list(tensors),
        "run.npz sorted.safetensors": list(tensors),
    }.items():
        assert list(compared("", 0, sides)["tensors"]) == order


def test_each_row_has_numpys_figures():
    codes = np.rint(X / 0.01 + 20).clip(-128, 127).astype("i1")
    oracle.pack(codes, "acdb").tofile("device/a.bin")
    np.savetxt("device/fc.csv", [[1, 2, 3]], "%d", ",")
    np.savez("golden.npz", a=X, fc=np.float32([[0.5, 1, 1.5]]))
    Path("s.json").write_text('{"a": {"scale": 0.01, "zero_point": 20}, "fc": 0.5}')
    lines = run("compare device golden.npz --from nhwc --from-dtype i8 --scales s.json", 1).stdout
    values = (codes - 20.0) * 0.01
    error, norm = values - X, np.linalg.norm
    *figures, _, at, _, unit, result = lines.splitlines()[2].split()
    assert (at, unit, result) == ("at", "dB", "FAIL")
    assert figures == [
        "a",
        f"{np.vdot(values, X) / norm(values) / norm(X):.6f}",
        f"{20 * np.log10(norm(X) / norm(error)):.1f}",
        f"{np.sqrt(np.mean(error**2)):.3g}",
        f"{abs(error).max():.3g}",
        f"{np.mean(abs(error) > 0.01):.2%}",
    ]
    assert lines.splitlines()[3].split() == ["fc", "1.000000", "inf", "0", "0", "0.00%", "ok"]


def test_a_minimum_replaces_only_the_default_tolerances():
    noise, nan = normal(*X.shape, seed=1), np.where(X > 3, np.nan, X)
    np.savez("a.npz", fine=X + noise / 100, noisy=X + noise / 5, doubled=2 * X, zero=0 * X, nan=nan)
    np.savez("b.npz", **dict.fromkeys(["fine", "noisy", "doubled", "zero", "nan"], X))
    for options, passed in {
        "": [],
        "--min-cosine 0.99": ["fine"],
        "--min-sqnr 10": ["fine", "noisy"],
        "--min-cosine 0.9 --atol 0.1": ["fine"],
    }.items():
        rows = compared(options, 1, "a.npz b.npz")["tensors"]
        assert [name for name, row in rows.items() if row["passed"]] == passed
    ranked = compared("--sort --min-cosine 0.99", 1, "a.npz b.npz")
    assert list(ranked["tensors"]) == ["nan", "doubled", "zero", "noisy", "fine"]
    assert ranked["first_failure"] == "noisy"
    np.save("fine.npy", X + noise / 100)
    assert compared("--only fine --min-cosine 0.99", 0, "fine.npy b.npz")["passed"]


def test_unit_axes_are_forgiven_only_among_many():
    np.save("device/a.npy", X[0, :, :, None])
    np.save("golden/a.npy", X)
    assert "shape (32, 5, 1, 6) is taken as (1, 32, 5, 6)" in run("compare device golden").stdout
    run("compare device/a.npy golden/a.npy", 1)
    np.save("device/a.npy", X.reshape(32, 30))
    assert "the shapes are" in run("compare device golden --min-cosine 0", 1).stdout


@pytest.mark.parametrize(
    ("broken", "dtype", "note"),
    [
        (lambda x: np.roll(x, 16, 1), "i1", "nothing fits"),
        (lambda x: x * 0, "i1", "nothing fits"),
        (lambda x: x[:, :, ::-1], "i1", "would fit with axis 2 flipped"),
        (
            lambda x: x / np.arange(1, 33)[:, None, None] ** 0.5,
            "i1",
            "would fit with scales along axis 1",
        ),
        (lambda x: x * 2, "f2", "would fit with scale 0.5 and zero point 0"),
    ],
)
def test_guessing_does_not_explain_a_fault_away(broken, dtype, note):
    layers(4, broken, dtype)
    rows = compared("--guess", 1)["tensors"]
    assert [row["passed"] for row in rows.values()] == [True, True, False, True]
    first, *others = rows["l2"]["notes"]
    assert first.startswith(note)
    assert others == ["int8 with no scale"] * (note == "nothing fits")


def test_guessing_follows_each_dump():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 9, 3), np.uint8)
    Image.fromarray(pixels).save("device/0.png")
    np.save("golden/0.npy", ((pixels - [120, 110, 100]) / [58, 57, 60]).transpose(2, 0, 1)[None])
    oracle.pack(X.astype(">f2"), "acdb").tofile("device/1.bin")
    np.savetxt("device/2.txt", oracle.pack(np.rint(X * 30), "aBcd8b").ravel(), "%d")
    np.save("device/3.npy", oracle.pack(np.rint(X * 30 + 128).astype("u1"), "aBcd4b"))
    np.save("device/4.npy", X)
    for number in 1, 2, 3, 4:
        np.save(f"golden/{number}.npy", X)
    rows = compared("--guess")["tensors"].values()
    formats = [row["read_as"] and row["read_as"]["format"] for row in rows]
    assert formats == ["nhwc", "nhwc", "nChw8c", "nChw4c", None]


def test_guessing_is_not_misled_by_the_dumps_before():
    ramp = np.random.default_rng(0).uniform(1, 4, X.shape).astype("f4")
    np.savez("golden.npz", zeros=0 * X, counts=ramp, floats=ramp, lost=X)
    stored = {
        "zeros": 0 * X,
        "counts": np.rint(ramp * 1000).astype("i2"),
        "floats": ramp.astype("f2"),
    }
    for name, values in (stored | {"lost": X[0, 0]}).items():
        values.tofile(f"device/{name}.bin")
    report = compared("--guess", 1, "device golden.npz")
    read = {
        name: row["read_as"]["dtype"] for name, row in report["tensors"].items() if row["passed"]
    }
    assert read == {name: values.dtype.name for name, values in stored.items()}
    assert "the dump has 120 bytes" in report["problems"]["lost"]


def test_a_declared_zero_point_settles_the_sign():
    np.save("golden/a.npy", np.maximum(X, 0))
    np.rint(np.maximum(X, 0) / 0.04 + 128).astype("u1").tofile("device/a.bin")
    Path("s.json").write_text('{"a": {"scale": 0.04, "zero_point": 128}}')
    assert compared("--guess --scales s.json")["tensors"]["a"]["read_as"]["dtype"] == "uint8"


@pytest.mark.parametrize("style", ["%d", "%.18e"])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -20), ("uint8", 200)])
def test_whole_numbers_in_text_are_codes(style, dtype, zero_point):
    limits, golden = np.iinfo(dtype), {"a": X, "b": -2 - abs(X) / 2, "dead": 0 * X}
    for name, values in golden.items():
        np.save(f"golden/{name}.npy", values)
        codes = np.rint(values / 0.04 + zero_point).clip(limits.min, limits.max)
        np.savetxt(f"device/{name}.txt", oracle.pack(codes, "aBcd16b").ravel(), style)
    scale = {"scale": 0.04, "zero_point": zero_point}
    Path("s.json").write_text(json.dumps(dict.fromkeys(golden, scale)))
    clipped = np.count_nonzero((limits.max + 1 - zero_point) * 0.04 < X)
    for options in "--from nChw16c --scales s.json", "--guess --scales s.json":
        assert compared(f"{options} --min-sqnr 20")["tensors"]["a"]["saturated"] == clipped
    assert (
        compared("--guess --min-sqnr 20 --skip dead")["tensors"]["a"]["read_as"]["dtype"] == dtype
    )
    run(f"compare device/b.txt golden/b.npy --from nChw16c --scale 0.04 --zero-point {zero_point}")


def test_scales_are_only_for_quantised_sides():
    Path("s.json").write_text('{"l0": 0.04, "l2": 0.04}')
    layers(3, lambda x: x * 2, "f2")
    rows = compared("--guess --scales s.json", 1)["tensors"]
    assert (rows["l0"]["notes"], rows["l2"]["passed"]) == ([], False)
    layers(3, lambda x: x + 0.4)
    rows = compared("--guess --scales s.json", 1)["tensors"]
    notes = [[], ["not in the scales"], ["its zero point is 0, but 10 would fit"]]
    assert [row["notes"] for row in rows.values()] == notes
    assert [row["passed"] for row in rows.values()] == [True, False, False]
    compared("--from-dtype i8 --scales s.json", 0, "device device")


def test_swapped_channels_between_two_floats_are_a_fault():
    np.save("golden/input.npy", X[:, :3])
    X[:, 2::-1].tofile("device/input.bin")
    assert "as BGR is for RGB" in compared("--guess", 1)["tensors"]["input"]["notes"][0]
    compared("--guess --reorder 1:2,1,0")


def test_swapped_channels_of_a_quantised_picture_are_a_fault_too():
    np.save("golden/input.npy", X[:, :3])
    np.rint(X[:, 2::-1] / 0.04).astype("i1").tofile("device/input.bin")
    compared("--guess", 1)
    compared("--guess --reorder 1:2,1,0")


def test_one_transposed_layer_is_no_layout():
    for number in range(3):
        np.save(f"golden/l{number}.npy", values := normal(1, 32, 6, 6, seed=number))
        oracle.pack(values.mT if number == 0 else values, "aBcd16b").tofile(f"device/l{number}.bin")
    rows = compared("--guess", 1)["tensors"]
    assert [row["passed"] for row in rows.values()] == [False, True, True]
    assert "axes are swapped" in rows["l0"]["failure"]


@pytest.mark.parametrize("broken", [0, 1])
def test_a_badly_broken_dump_keeps_the_dtype_of_the_others(broken):
    for number in range(3):
        values = (normal(1, 32, 12, 12, seed=number).cumsum(3) / 2.5).clip(0)
        np.save(f"golden/l{number}.npy", values)
        values += (number == broken) * 0.9 * values.std() * normal(*values.shape, seed=9)
        codes = np.rint(values / 0.02 - 128).clip(-128, 127).astype("i1")
        oracle.pack(codes, "aBcd16b").tofile(f"device/l{number}.bin")
    rows = compared("--guess --min-cosine 0.99", 1)["tensors"].values()
    assert [row["read_as"]["dtype"] for row in rows] == ["int8"] * 3
    assert [row["passed"] for row in rows] == [number != broken for number in range(3)]


def test_a_fitted_scale_is_said_to_be_unchecked():
    layers(2)
    assert "The size of 2 tensors is unchecked" in run("compare device golden --guess").stdout


@pytest.mark.parametrize("extension", ["npy", "txt"])
def test_two_sets_of_codes_hide_nothing_behind_their_zero_point(extension):
    a, b = (np.rint(normal(4000, seed=seed).clip(0) * 12) for seed in (0, 1))
    for folder, steps in ("device", a), ("golden", b):
        save = np.save if extension == "npy" else np.savetxt
        save(f"{folder}/relu.{extension}", (steps - 128).astype("i1"))
    Path("s.json").write_text('{"relu": {"scale": 0.02, "zero_point": -128}, "typo": 1}')
    report = compared("--scales s.json --min-cosine 0.99", 1)
    expected = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert report["tensors"]["relu"]["cosine"] == pytest.approx(expected) and expected < 0.35
    assert report["unused_scales"] == ["typo"]
    assert "not compared: 'typo'" in run("compare device golden --scales s.json", 1).stdout
    for options in "--min-cosine 0.5", "--min-sqnr 3":
        assert abs(compared(options, 1)["tensors"]["relu"]["cosine"]) < 0.05


@pytest.mark.parametrize(
    ("names", "first"),
    [
        (["stem", "block", "head"], None),
        (["conv1", "pool2", "fc3"], None),
        (["1_stem", "2_block", "10_head"], "1_stem"),
        (["out8", "out9", "out10"], "out8"),
    ],
)
def test_only_a_known_order_has_a_first_to_fail(names, first):
    for name in names:
        np.save(f"device/{name}.npy", -X)
        np.save(f"golden/{name}.npy", X)
    report, output = compared("", 1), run("compare device golden", 1).stdout
    assert (report["first_failure"], report["ordered"]) == (first, bool(first))
    assert ("first to fail" in output) == ("largest drop" in output) == bool(first)
    if not first:
        assert "No order of the layers is known" in output
        assert "start each name" in run("compare device golden --allow-noise", 2).stderr


def test_sorted_names_are_no_order_wherever_they_are():
    tensors = {"block10": X, "block2": X.astype("f2"), "stem": X}
    assert not nl.compare(tensors, tensors).to_dict()["ordered"]
    for folder in "device", "golden":
        np.savez(f"{folder}/run.npz", **tensors)
    assert not compared()["ordered"]
    np.savez("golden/run.npz", **dict(reversed(tensors.items())))
    assert list(compared()["tensors"]) == ["stem", "block2", "block10"]


def test_the_library_gives_what_the_command_does():
    golden = {"stem": X, "block/relu:0": X.clip(0), "head": X[0, 0], "fused": X}
    device = {"stem": np.rint(X / 0.04).astype("i1"), "block_relu": X, "head": 9 * X[0, 0]}
    np.savez("a.npz", **device)
    np.savez("b.npz", **golden)
    Path("s.json").write_text('{"stem": 0.04}')
    options = "--scales s.json --min-cosine 0.99"
    for scales in "s.json", {"stem": np.float64(0.04)}:
        report = nl.compare(device, golden, scales=scales, min_cosine=0.99)
        assert report.to_dict() == compared(options, 1, "a.npz b.npz")
        assert f"{report}\n" == run(f"compare a.npz b.npz {options}", 1).stdout


def test_dumps_of_another_size_point_to_guessing():
    layers(2)
    assert "--guess may find" in run("compare device golden", 2).stdout
    assert "or --guess" in run("compare device/l0.bin golden/l0.npy", 2).stderr
    assert "compare --guess" in run("guess device golden", 2).stderr


@pytest.mark.parametrize(
    "said",
    ["[[1], [1, 2]]", "true", '{"scale": [1], "axis": "c"}', '{"scale": 1, "block_size": "8"}'],
)
def test_a_malformed_scale_is_named(said):
    layers(1)
    Path("s.json").write_text(f'{{"l0": {said}}}')
    assert "'l0' must have" in run("compare device golden --guess --scales s.json", 2).stderr


@needs_links
def test_an_unreadable_file_gets_its_row_and_the_rest_go_on():
    layers(6, lambda x: -x, "f4")
    Path("device/l0.bin").write_bytes(b"short")
    Path("golden/l3.npy").write_bytes(b"")
    os.remove("device/l4.bin")
    os.symlink("nowhere", "device/l4.bin")
    Path("device/other.npz").write_bytes(b"no zip")
    report = compared("--from nChw16c", 2)
    assert report["unreadable"] == ["l0", "l3", "l4", "other"] and not report["equal"]
    assert (list(report["tensors"]), report["first_failure"]) == (["l1", "l2", "l5"], "l2")
    output = run("compare device golden --from nChw16c --plot a.svg", 2).stdout
    assert re.search(r"(?m)^l3 .* unreadable", output) and "'golden/l3.npy': it is not" in output
    assert output.endswith("1 tensor before it could not be read.\n")


def test_names_stay_text_and_bars_follow_the_errors():
    names = ["</text><script>&", "[red]\x1b[2J\né", "Same"]
    np.savez("a.npz", **dict(zip(names, [X * 1.1, X * 1.001, X])))
    np.savez("b.npz", **dict.fromkeys(names, X))
    output = run("compare a.npz b.npz --min-sqnr 30 --plot a.svg", 1).stdout
    assert "\x1b" not in output and "[red]\\x1b[2J\\né" in output
    svg = ElementTree.parse("a.svg")
    assert not svg.findall(".//{*}script")
    bars = {
        g.find("{*}text").text: float(g.find("{*}rect").get("width")) for g in svg.findall("{*}g")
    }
    assert list(bars) == [names[0], "[red]\\x1b[2J\\né", "Same"]
    large, small, none = bars.values()
    assert large > small > none == 0


def test_model_folders_are_compared_by_their_weights():
    tensors = {f"{name}.weight": normal(8, 128) / 50 for name in ("up", "down")}
    encoded = {name: nl.weights.encode(own, "gguf:Q8_0") for name, own in tensors.items()}
    nl.save("device/model.safetensors.index.json", encoded, shard_size=1)
    for number, (name, own) in enumerate(tensors.items()):
        torch.save({name: torch.from_numpy(own)}, f"golden/pytorch_model-{number}.bin")
    for side in "device", "golden":
        Path(side, "config.json").write_text("{}")
        Path(side, "merges.txt").write_text("a b")
    rows = compared("--min-sqnr 40")["tensors"]
    assert sorted(rows) == sorted(tensors)
    # A block of 32 values has 34 bytes.
    weight = {"scheme": "gguf:Q8_0", "nbytes": 32 * 34, "bits": 8.5}
    assert rows["up.weight"]["weights"] == [weight, None]
    assert re.search(r"ok +gguf:Q8_0 +1,088 +8.50", run("compare device golden --atol 1").stdout)


def test_text_on_either_side_takes_the_others_shape():
    np.savetxt("a.txt", X.ravel())
    np.savetxt("b.csv", X.reshape(32, -1), delimiter=",")
    np.save("x.npy", X)
    X.tofile("x.bin")
    for line in "a.txt x.npy", "x.npy b.csv", "a.txt b.csv", "x.bin b.csv --from-dtype f32":
        run(f"compare {line}")


def test_only_one_pair_is_held_at_a_time():
    peaks = []
    for count in 2, 2, 12:
        for number in range(count):
            for side in "device", "golden":
                np.savez_compressed(f"{side}/{number}.npz", np.zeros(1 << 17, ">f4"))
        tracemalloc.start()
        try:
            run("compare device golden")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + (1 << 19)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--min-cosine 99", "such as 0.99"),
        ("--rtol -1", "rtol=-1"),
        ("--guess --from nhwc", "drop it or them"),
        ("--scale 0.5", "--scales"),
        ("--plot a.png", "end the name with .svg"),
        ("--plot new/a.svg", "no folder 'new'"),
        ("--scales other.json", "has none of the tensors"),
        ("--scales odd.json", "'l0' must have a number"),
        ("--scales golden/l0.npy", "is not JSON"),
        ("--reorder 210", "1:2,1,0"),
        ("--only typo", "matches none"),
    ],
)
def test_a_bad_option_is_one_error(options, message):
    layers(2)
    Path("other.json").write_text('{"x": 1}')
    Path("odd.json").write_text('{"l0": {"scale": 1, "offset": 3}}')
    result = run(f"compare device golden {options}", 2)
    assert message in result.stderr and not result.stdout


def test_nothing_to_compare_is_no_success():
    assert "has no tensors" in run("compare device golden", 2).stderr
    np.save("device/a.npy", X)
    np.save("golden/b.npy", X)
    assert "Nothing was compared" in run("compare device golden --ignore-unpaired", 1).stdout


def test_inspect_takes_folders_and_several_files():
    layers(2)
    np.savez("m.npz", w=X, b=X[0])
    Path("golden/l1.npy").write_bytes(b"damaged")
    records = json.loads(run("inspect device golden m.npz --json", 2).stdout)["tensors"]
    assert [(Path(r["file"]).as_posix(), r["name"], r.get("dtype")) for r in records] == [
        ("device/l0.bin", "l0", "bytes"),
        ("device/l1.bin", "l1", "bytes"),
        ("golden/l0.npy", "l0", "float32"),
        ("golden/l1.npy", "l1", None),
        ("m.npz", "w", "float32"),
        ("m.npz", "b", "float32"),
    ]
    assert records[2]["max"] == X.max() and "not a .npy file" in records[3]["error"]
    assert "unreadable" in run("inspect golden", 2).stdout
    lines = run("inspect device golden --from-dtype i8 --only l0").stdout.splitlines()
    assert "int8" in lines[1] and "float32" in lines[2] and lines[3].startswith("2 tensors")


def test_inspect_goes_on_past_what_it_cannot_list():
    np.save("golden/a.npy", X.transpose(0, 2, 3, 1))
    np.save("golden/fc.npy", X[0, 0])
    X.tofile("golden/raw.bin")
    output = run("inspect device missing.npy golden --from nhwc", 2).stdout
    assert "'device' has no tensors" in output and re.search(r"'missing.npy': .*[fF]ile", output)
    assert re.search(r"\(1, 32, 5, 6\) +float32 +nhwc .*\n.*\(5, 6\) +float32 +C ", output)
    assert output.endswith(f"3 tensors, 990 elements, {4 * 990 + X.nbytes:,} bytes.\n")
    assert "--from-dtype" in run("inspect golden --shape 960", 2).stdout
    run("inspect golden missing.npy --only fc", 2)
    for files in "golden/a.npy golden/raw.bin", "golden/raw.bin golden/a.npy":
        records = json.loads(run(f"inspect {files} --from-dtype i8 --json").stdout)["tensors"]
        assert {r["name"]: r["dtype"] for r in records} == {"a": "float32", "raw": "int8"}


def test_an_onnx_tensor_pairs_by_its_own_name():
    onnx.save_tensor(onnx.numpy_helper.from_array(X, "/conv1/Conv_output_0"), "golden/output_0.pb")
    X.tofile("device/_conv1_Conv_output_0.raw")
    assert compared()["tensors"]["_conv1_Conv_output_0"]["partner"] == "output_0"


def test_a_training_checkpoint_pairs_with_its_model():
    tensors = {"conv.weight": X, "fc.weight": X[0, 0]}
    safetensors.numpy.save_file(tensors, "golden/model.safetensors")
    wrapped = {f"module.{name}": torch.from_numpy(own) for name, own in tensors.items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, "device/last.pth")
    for sides in "device golden", "device/last.pth golden/model.safetensors":
        assert [row["partner"] for row in compared("", 0, sides)["tensors"].values()] == [*tensors]
        assert len(compared("--only fc.weight", 0, sides)["tensors"]) == 1


def test_files_of_a_few_tensors_may_outnumber_the_descriptors():
    resource = pytest.importorskip("resource")
    for side, number in itertools.product(["device", "golden"], range(60)):
        np.savez(f"{side}/{number}.npz", output=X[0, 0] + number, state=X[0, 1])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        assert len(compared()["tensors"]) == 120
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_dump_that_stops_halfway_is_read_as_the_one_before():
    values = np.random.default_rng(0).normal(size=(1, 64, 12, 12)).astype("f4").clip(0)
    for name, kept in ("a", 1), ("b", 0.25):
        np.save(f"golden/{name}.npy", values)
        codes = oracle.pack(np.rint(values / 0.02 - 128).astype("i1"), "aBcd16b").ravel()
        codes[int(kept * codes.size) :] = 0
        codes.tofile(f"device/{name}.bin")
    rows = compared("--guess --min-cosine 0.99", 1)["tensors"]
    assert rows["b"]["read_as"]["format"] == rows["a"]["read_as"]["format"] == "nChw16c"

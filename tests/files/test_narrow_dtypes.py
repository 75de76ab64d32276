"""float8 and 4-bit items in files, and scales. Slabs are tiny, and so start anywhere in a byte."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from ndlayout._files import regions, slabs, streaming
from ndlayout._layout import slabs as compared
from tests.support import oracle

INT4, UINT4 = oracle.NIBBLES
RNG = np.random.default_rng(0)
CODES = RNG.integers(-8, 8, (3, 11, 9)).astype(np.int8)
REAL = RNG.normal(size=CODES.shape).astype(np.float32)
TAGS = ["abc", "cba", "aBc3b", "BCa2c4b"]


@pytest.fixture(autouse=True)
def tiny_slabs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"CHUNK": 64, "LARGEST_SLAB": 100, "SMALL_GAP": 1}.items():
        monkeypatch.setattr(slabs, name, value)
    monkeypatch.setattr(streaming, "CHUNK", 64)
    monkeypatch.setattr(regions, "BATCH", 40)
    monkeypatch.setattr(compared, "SLAB", 64)


def run(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def packed(codes, tag, fill=0):
    return oracle.two_to_a_byte(oracle.pack(codes, tag, fill))


@pytest.mark.parametrize("held", TAGS)
def test_a_packed_dump_streams_to_any_layout(held):
    packed(CODES, held, fill=5).tofile("in.bin")
    said = f"--from {held} --shape 3,11,9 --from-dtype i4"
    for wanted in TAGS:
        run(f"convert in.bin out.bin {said} --to {wanted}")
        assert np.array_equal(np.fromfile("out.bin", "u1"), packed(CODES, wanted))
    run(f"convert in.bin out.npy {said} --dtype f32")
    assert np.array_equal(np.load("out.npy"), CODES)
    run(f"compare in.bin out.npy {said} --rtol 0 --atol 0")
    (found,) = json.loads(run(f"inspect in.bin {said} --json"))["tensors"]
    assert (found["min"], found["max"], found["mean"]) == (-8, 7, pytest.approx(CODES.mean()))
    assert found["dirty_padding"] == oracle.pack(CODES, held).size - CODES.size
    assert found["bytes"] == packed(CODES, held).size


def test_a_pitch_counts_packed_bytes():
    np.save("in.npy", CODES)
    run("convert in.npy out.bin --to abc,align=b:8 --dtype int4")
    rows = np.pad(CODES, [(0, 0), (0, 0), (0, 7)])
    assert np.array_equal(np.fromfile("out.bin", "u1"), oracle.two_to_a_byte(rows))
    run("convert in.npy out.npy --to abc,align=b:8 --dtype int4")
    run("compare out.npy in.npy --from abc,align=b:8")


@pytest.mark.parametrize("dtype", oracle.NIBBLES + oracle.FLOAT8, ids=str)
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_views_and_odd_sizes_are_saved_and_loaded(dtype, name):
    values = CODES.astype(dtype)
    x = nl.asarray(values).to("aBc3b")
    for key in np.s_[...], np.s_[1, 1, 1:], np.s_[1, 0, 1, ...], np.s_[:0]:
        nl.save(name, {"x": x[key]} if name != "a.npy" else x[key])
        for mmap in False, True:
            loaded = nl.load(name, mmap=mmap)
            oracle.assert_same_bits(loaded if name == "a.npy" else loaded["x"], values[key])
        if name == "a.npy":
            oracle.assert_same_bits(np.load(name), values[key])


@pytest.mark.parametrize("dtype", [INT4, *oracle.FLOAT8], ids=str)
def test_numpys_untyped_items_are_named_and_described(dtype):
    values = CODES.astype(dtype)
    np.save("in.npy", np.asfortranarray(oracle.pack(values, "aBc3b")))
    assert "--from-dtype" in run("inspect in.npy", 2)
    run(f"convert in.npy out.npy --from aBc3b --shape 3,11,9 --from-dtype {dtype} --to cba")
    oracle.assert_same_bits(np.load("out.npy"), values.T.copy())
    oracle.assert_same_bits(nl.load("out.npy", layout="cba"), values)
    assert "shape" in run("inspect out.npy --from cba --shape 3,9,11", 2)


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_bytes_in_numpys_files_are_read_as_packed(save):
    name = "in.npy" if save is np.save else "in.npz"
    save(name, packed(CODES, "abc"))
    run(f"convert {name} out.npy --shape 3,11,9 --from-dtype int4")
    oracle.assert_same_bits(np.load("out.npy"), CODES.astype(INT4))
    assert "cannot be read as int8" in run("inspect out.npy --from-dtype i8", 2)


def test_a_dump_without_a_shape_has_two_items_for_each_byte():
    nl.save("a.bin", np.array([1, -2, 7], INT4))
    assert Path("a.bin").read_bytes() == b"\xe1\x07"
    assert nl.load("a.bin", dtype="int4").tolist() == [1, -2, 7, 0]
    assert nl.load("a.bin", dtype="uint4", shape=1, offset=1).tolist() == [7]


def samples():
    codes = np.arange(15).reshape(3, 5)
    return {
        "odd": nl.asarray((codes - 8).astype(INT4)),
        "blocked": nl.asarray(codes.astype(UINT4)).to("Ab4a"),
        "float8": nl.asarray(codes.astype(ml_dtypes.float8_e4m3fn)),
    }


def test_safetensors_hold_packed_bytes_under_version_2():
    nl.save("a.safetensors", samples())
    with safetensors.safe_open("a.safetensors", "numpy") as file:
        ours = json.loads(file.metadata()["ndlayout"])
        odd, blocked = file.get_tensor("odd"), file.get_tensor("blocked")
    codes = np.arange(15, dtype=np.int8).reshape(3, 5)
    oracle.assert_same_bits(odd, packed(codes - 8, "ab"))
    oracle.assert_same_bits(blocked, packed(codes, "Ab4a").reshape(1, 5, 2))
    assert (ours["version"], ours["tensors"]["odd"]["dtype"]) == (2, "int4")
    run("convert a.safetensors b.safetensors --only float8 --extract")
    assert b'\\"version\\":1' in Path("b.safetensors").read_bytes()


def test_a_version_2_file_opens():
    loaded = nl.load(Path(__file__).parents[1] / "data" / "arrays-v2.safetensors")
    for name, x in samples().items():
        assert loaded[name].layout == x.layout
        oracle.assert_same_bits(loaded[name], x)


def scales(kind):
    """The options, and the scale and zero point of each element."""
    if kind == "tensor":
        return "--scale 0.25 --zero-point -3", np.float32(0.25), -3
    shape = (11,) if kind == "axis" else (3, 4, 9)
    scale = np.linspace(0.2, 0.5, np.prod(shape), dtype=np.float32).reshape(shape)
    zero = np.arange(scale.size).reshape(shape) % 5 - 2
    np.save("zero.npy", zero.astype(np.int8))
    np.save("scale.npy", scale)
    options = "--axis 1 --zero-point zero.npy --scale"
    if kind == "axis":
        return f"{options} {','.join(map(str, scale.tolist()))}", scale[:, None], zero[:, None]
    spread = (np.repeat(values, 3, axis=1)[:, :11] for values in (scale, zero))
    return f"{options} scale.npy --block-size 3", *spread


@pytest.mark.parametrize("kind", ["tensor", "axis", "block"])
def test_convert_and_compare_apply_scales_slab_by_slab(kind):
    options, scale, zero = scales(kind)
    np.save("real.npy", REAL)
    codes = (np.rint(REAL / scale) + zero).clip(-8, 7).astype(np.int8)
    run(f"convert real.npy q.bin --to BCa2c4b --dtype int4 {options} --lossy")
    assert np.array_equal(np.fromfile("q.bin", "u1"), packed(codes, "BCa2c4b"))

    said = f"--from BCa2c4b --shape 3,11,9 --from-dtype int4 {options}"
    expected = (codes - zero).astype(np.float32) * scale
    run(f"convert q.bin back.npy {said}")
    oracle.assert_same_bits(np.load("back.npy"), expected)
    assert "are the same" in run(f"compare q.bin back.npy {said}")


def test_a_quantised_side_may_differ_by_one_step():
    q = np.rint(REAL / 0.04 + 3).astype(np.int8)
    for pair in (q, REAL), (REAL, q):
        assert nl.compare(*pair, scale=0.04, zero_point=3).atol == 0.04
        assert nl.compare(*pair, scale=0.04, zero_point=3)
        assert not nl.compare(*pair, scale=0.04, zero_point=3, atol=0.01)
    q[0, 0] += 9
    report = nl.compare(q, REAL, scale=0.04, zero_point=3)
    assert (report.mismatches, report.suspect_layout) == (9, False)
    assert nl.compare((REAL * 50).astype(oracle.FLOAT8[0]), REAL, scale=0.02)
    with pytest.raises(TypeError, match="one tensor"):
        nl.compare({"a": q}, {"a": REAL}, scale=0.04)


def test_a_scale_is_for_the_one_chosen_tensor():
    nl.save("in.safetensors", {"q": CODES, "rest": CODES})
    assert "--only NAME" in run("convert in.safetensors out.npz --scale 2", 2)
    run("convert in.safetensors out.npz --scale 2 --only q --dtype f16")
    oracle.assert_same_bits(np.load("out.npz")["q"], (CODES * 2).astype("f2"))
    oracle.assert_same_bits(np.load("out.npz")["rest"], CODES)
    assert "--only NAME" in run("compare in.safetensors out.npz --scale 2", 2)
    run("compare in.safetensors out.npz --scale 2 --only q")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert q.npy out.npy --scale inf", "scale is inf"),
        ("convert q.npy out.npy --scale x", "neither numbers nor"),
        ("convert q.npy out.npy --scale absent.npy", "'absent.npy': "),
        ("convert q.npy out.npy --scale 1,2,3", "pass --axis"),
        ("convert q.npy out.npy --scale 1,2,3 --axis 1", "needs shape (11,)"),
        ("convert q.npy out.npy --scale 1,2,3 --axis 3", "axis 3"),
        ("convert q.npy out.npy --scale 1 --block-size 2", "with --axis"),
        ("convert q.npy out.npy --scale 1 --zero-point 128", "from -128 to 127"),
        ("convert q.npy out.npy --zero-point 1", "no scale for --zero-point"),
        ("convert q.npy out.npy --scale 1 --dtype e4m3", "convert twice"),
        ("convert real.npy out.npy --scale 1", "needs a quantised --dtype"),
        ("convert real.npy out.npy --scale 1 --from-dtype u32 --dtype i8", "not uint32"),
        ("compare real.npy real.npy --scale 1", "neither is"),
    ],
)
def test_what_is_ambiguous_is_refused(line, message):
    np.save("q.npy", CODES)
    np.save("real.npy", REAL)
    assert message in run(line, 2)
    assert not Path("out.npy").exists()

"""Text, ONNX, PyTorch and pictures, each written by the tool that users write it with."""

import argparse
import os
import struct
import sys
import zlib
from pathlib import Path

import cv2
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image, PngImagePlugin

import ndlayout as nl
from tests.support import oracle
from tests.support.command import run

X = np.random.default_rng(0).standard_normal((3, 4)).astype("f4")
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(content, **said):
    Path("a.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return nl.load("a.txt", **said)


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ", ", ";", "   "])
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "latin-1"), ("\r\n", "utf-8-sig")])
def test_rows_as_numpy_saves_them(delimiter, newline, encoding):
    options = {"newline": newline, "encoding": encoding, "header": "in µV, 1,5", "footer": "end"}
    np.savetxt("a.CSV", X, delimiter=delimiter, **options)
    oracle.assert_same_bits(nl.load("a.CSV"), X.astype("f8"))
    oracle.assert_same_bits(nl.load("a.CSV", dtype="f4", shape=(2, 6)), X.reshape(2, 6))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1\n-2\n\n+3", [1, -2, 3]),
        ("// conv1\n1, 2, 3,\n4, 5,\n", [1, 2, 3, 4, 5]),
        ("1,\r2,\r", [1, 2]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("1,2\n3,-4\n", [[1, 2], [3, -4]]),
        ("1;2;3\n;;\n4;5;6\n;;\n", [[1, 2, 3], [4, 5, 6]]),
        ('"1.5","2"\n"3","4"\n', [[1.5, 2], [3, 4]]),
        ("1e-3 -inf  # why\n", [0.001, -np.inf]),
        ("9007199254740993", [2**53 + 1]),
    ],
)
def test_text_as_programs_print_it(content, expected):
    oracle.assert_same_bits(text(content), np.array(expected))


@pytest.mark.parametrize(
    ("content", "said", "message"),
    [
        ("# a\n3\n1,5\n", {}, "line 3, '1,5', may have a decimal comma"),
        ("1,5\n-2,25e-3\n", {"shape": 2}, "decimal comma"),
        ("1,5\t2,5\n", {"shape": 4}, "line 1: .* decimal points"),
        ("1,5;2,5\n", {}, "'1,5' .* decimal points"),
        ('"1,5","2,5"\n', {}, "'1,5' .* decimal points"),
        ('1.5,2.5\n3.5,"1,234.5"\n', {}, "line 2: .* '1,234.5'"),
        ('1.5\n""\n2.5\n', {}, "line 2: .* no empty cell"),
        ("1\n2\nx\x1b\n", {}, r"line 3: .* 'x\\x1b'"),
        ("1 2\n3\n4 5\n", {}, "line 2 has 1 values, but line 1 has 2"),
        ("1.0,2\n3,,4\n", {}, "line 2: .* no empty cell"),
        ("1\n300\n", {"dtype": "int8"}, "value 2, 300, does not fit int8"),
        ("1.5\n", {"dtype": "int8"}, "1.5, does not fit"),
        ("1\n" + "9" * 30, {}, "line 2: .* to int64"),
        ("1\n#DIV/0!\n", {}, "line 2: .* '#DIV/0!'"),
        ("1.#INF\n", {}, "line 1: .* '1.#INF'"),
        ("# nothing\n", {}, "no numbers"),
        ("1\n2\n".encode("utf-16"), {}, "UTF-8"),
        ("1\n2\n3\n", {"shape": (2, 2)}, "has 3 values, but .* needs 4"),
    ],
)
def test_text_that_is_unclear_is_refused(content, said, message):
    with pytest.raises(ValueError, match=message):
        text(content, **said)


def test_text_takes_a_description():
    assert text("1,2\n3,4\n", dtype="int8").tolist() == [[1, 2], [3, 4]]
    assert text("1,2\n3,4\n", shape=(2, 2)).tolist() == [[1, 2], [3, 4]]
    assert text("1\n2\n3\n4\n", layout="ba", shape=(2, 2), dtype="int4").tolist() == [
        [1, 3],
        [2, 4],
    ]
    assert text("12", dtype="uint8", offset=0).tolist() == [49, 50]


@pytest.mark.parametrize("dtype", ["f4", "i8", "?", ml_dtypes.bfloat16, ml_dtypes.int4])
def test_an_onnx_tensor(dtype):
    onnx.save_tensor(numpy_helper.from_array((X * 3).astype(dtype), "a/b:0"), "output_0.pb")
    oracle.assert_same_bits(nl.load("output_0.pb"), (X * 3).astype(dtype))


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_models_initialisers(external):
    dense = [
        numpy_helper.from_array(X, "/conv/W"),
        helper.make_tensor("steps", onnx.TensorProto.INT64, [], [7]),
        helper.make_tensor("labels", onnx.TensorProto.STRING, [1], [b"cat"]),
    ]
    values, places = (numpy_helper.from_array(np.array(own), "s") for own in ([5.0], [[1, 0]]))
    sparse = [helper.make_sparse_tensor(values, places, [2, 2])]
    model = helper.make_model(helper.make_graph([], "g", [], [], dense, sparse_initializer=sparse))
    onnx.save(model, "m.onnx", save_as_external_data=external, size_threshold=0)
    loaded = nl.load("m.onnx")
    oracle.assert_same_bits(loaded["/conv/W"], X)
    assert (loaded["steps"].item(), loaded["labels"].dtype) == (7, "STRING")
    assert loaded["s"].tolist() == [[0, 0], [5, 0]]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("name", "zipped"), [("a.pt", True), ("a.pth", False), ("pytorch_model-1-of-2.bin", True)]
)
def test_a_pytorch_checkpoint(name, zipped, mmap):
    x = torch.from_numpy(X)
    model = {"w": torch.nn.Parameter(x.T), "h": x.bfloat16(), "s": x.to_sparse()}
    saved = {"model": model, "rows": [x[1]], "epoch": 3}
    torch.save(saved, name, _use_new_zipfile_serialization=zipped)
    loaded = nl.load(name, mmap=mmap)
    expected = {"model.w": X.T, "model.h": X.astype(oracle.BFLOAT16), "model.s": X, "rows.0": X[1]}
    assert list(loaded) == list(expected)
    for key, values in expected.items():
        oracle.assert_same_bits(loaded[key], values)
    torch.save({"x": x, "odd": x.to(torch.uint8).view(torch.bits8)}, name := "b.pt")
    assert nl.load(name)["odd"].dtype == "torch.bits8"
    torch.save(x, name)
    oracle.assert_same_bits(nl.load(name), X)


def test_no_code_is_run_for_a_checkpoint():
    class Touching:
        def __reduce__(self):
            return open, ("touched", "w")

    for saved, name in (Touching(), "open"), (argparse.Namespace(), "argparse.Namespace"):
        torch.save({"w": torch.ones(1), "other": saved}, "a.pt")
        error = run("inspect a.pt", 2).stderr
        assert name in error and "state_dict()" in error and "weights_only" not in error
    assert not Path("touched").exists()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "a.pt", "a.pb", "a.png"])
def test_a_described_dump_stays_one(name):
    X.tofile(name)
    np.save("golden.npy", X)
    oracle.assert_same_bits(nl.load(name, dtype="f4", shape=X.shape), X)
    run(f"compare {name} golden.npy --from-dtype f32")
    assert "float32" in run(f"guess {name} golden.npy --from-dtype f32").stdout


@pytest.mark.parametrize("extension", ["png", "bmp", "ppm", "tiff", "jpg"])
def test_a_picture_is_what_opencv_reads(extension):
    cv2.imwrite(name := f"a.{extension}", cv2.GaussianBlur(PIXELS, (5, 5), 0))
    oracle.assert_same_bits(nl.load(name), cv2.imread(name)[..., ::-1])


def test_other_kinds_of_picture():
    deep = PIXELS.astype("u2") * 251
    cv2.imwrite("depth.png", deep[..., 0])
    oracle.assert_same_bits(nl.load("depth.png"), deep[..., 0])
    Image.fromarray(PIXELS).quantize(8).save("palette.png")
    oracle.assert_same_bits(nl.load("palette.png"), cv2.imread("palette.png")[..., ::-1])
    cv2.imwritemulti("pages.tif", list(PIXELS))
    oracle.assert_same_bits(nl.load("pages.tif"), PIXELS)
    Path("bits.pbm").write_text("P1 3 1\n1 0 1\n")
    assert nl.load("bits.pbm").tolist() == [[0, 255, 0]]


@pytest.mark.parametrize(
    ("name", "channels", "options"),
    [
        ("a.png", 3, []),
        ("a.png", 4, []),
        ("a.ppm", 3, []),
        ("a.ppm", 3, [cv2.IMWRITE_PXM_BINARY, 0]),
        ("a.tif", 3, []),
        ("a.tif", 3, [cv2.IMWRITE_TIFF_COMPRESSION, 1]),
    ],
)
def test_colours_keep_their_16_bits(name, channels, options):
    deep = np.random.default_rng(0).integers(0, 2**16, (9, 7, channels), np.uint16)
    cv2.imwrite(name, deep[..., [2, 1, 0, 3][:channels]], options)
    oracle.assert_same_bits(nl.load(name), deep)


def test_grey_and_alpha_keep_their_16_bits():
    deep = np.random.default_rng(0).integers(0, 2**16, (3, 5, 2), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)
    with open("a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBB3x", 5, 3, 16, 4))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
        PngImagePlugin.putchunk(file, b"IEND")
    oracle.assert_same_bits(nl.load("a.png"), deep)


def test_pages_that_differ_are_named():
    pages = [PIXELS, PIXELS[:2, :3, 0].copy(), PIXELS.astype("u2") * 251]
    os.mkdir("scans")
    cv2.imwritemulti("scans/a.tif", [page[..., ::-1] if page.ndim == 3 else page for page in pages])
    loaded = nl.load("scans/a.tif")
    assert list(loaded) == ["page0", "page1", "page2"]
    for page, expected in zip(loaded.values(), pages):
        oracle.assert_same_bits(page, expected)
    assert "page2" in run("inspect scans").stdout
    run("compare scans scans")


@pytest.mark.parametrize(("largest", "dtype"), [(100, "u1"), (1023, ">u2"), (65535, ">u2")])
def test_a_pgm_keeps_its_numbers(largest, dtype):
    values = np.arange(largest + 1)[None]
    header = f"{values.size} 1 {largest}\n"
    Path("a.pgm").write_bytes(f"P5 {header}".encode() + values.astype(dtype).tobytes())
    np.savetxt("b.pgm", values, "%d", header=f"P2 {header}", comments="")
    assert nl.load("a.pgm").tolist() == nl.load("b.pgm").tolist() == values.tolist()


@pytest.mark.parametrize("dtype", ["i1", "i2"])
def test_a_tiff_keeps_its_signs(dtype):
    cv2.imwrite("a.tif", values := PIXELS[..., 0].view("i1").astype(dtype))
    assert nl.load("a.tif").tolist() == values.tolist()


def test_a_picture_is_a_physical_array_without_its_batch_axis():
    Image.fromarray(PIXELS).save("a.png")
    found = nl.load("a.png", layout="nhwc", shape=(1, 3, 5, 7))
    oracle.assert_same_bits(found, PIXELS.transpose(2, 0, 1)[None])


@pytest.mark.parametrize("content", [b"", b"\x08\x01 not this format" * 9])
@pytest.mark.parametrize("name", ["a.pb", "a.onnx", "a.pt", "a.png", "a.txt"])
def test_a_damaged_file_gets_one_line(name, content):
    Path(name).write_bytes(content)
    error = run(f"inspect {name}", 2).stderr
    assert name in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("a.pb", "onnx", "onnx"), ("a.pt", "torch", "torch"), ("a.png", "PIL.Image", "pillow")],
)
def test_a_missing_package_is_named(name, module, package, monkeypatch):
    Path(name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {package}" in run(f"inspect {name}", 2).stderr

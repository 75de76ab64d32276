"""What exported functions take at run time: planes, regions, batches and parts."""

import collections
import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ndlayout as nl
from ndlayout.image import Frame, Preprocessor, to_tensor
from tests.support.command import run
from tests.support.frames import noise, yuv_frame
from tests.support.guard import guarded
from tests.support.peers import CC, EMULATOR, require_tool
from tests.support.process import ROOT

RNG = np.random.default_rng


class Library:
    """The exported file, whose outputs and workspace lie at guard pages and start out dirty."""

    def __init__(self, folder, *examples, **options):
        require_tool(CC)
        if examples:
            nl.export(folder / "f", *examples, **options)
        self.header = (folder / "f.h").read_text()
        for compiler in ["cc", "-std=c99"], ["c++", "-xc++"]:
            flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-include", "f.h"]
            subprocess.run(
                [*compiler, *flags, f"-x{compiler[0].replace('cc', 'c')}", "/dev/null"],
                cwd=folder,
                check=True,
            )
        subprocess.run([CC, "-shared", "f.o", "-lm", "-o", "f.so"], cwd=folder, check=True)
        self.code = ctypes.CDLL(str(folder / "f.so"))
        self.macros = {
            k: int(v)
            for k, v in re.findall(r"#define f_(\w+) \D*?(?:64_C\()?(\d+)\)?\n", self.header)
        }

    def dirty(self, macro, count=1):
        buffer = guarded(self.macros[macro] * count, at_end=True)
        buffer[:] = 0xA5
        return buffer

    def __call__(self, *args, part=None):
        args = [
            *args,
            *(part or ()),
            *([self.dirty("WORKSPACE_BYTES")] if "WORKSPACE_BYTES" in self.macros else ()),
        ]
        words = (own.ctypes.data if isinstance(own, np.ndarray) else own or 0 for own in args)
        return (self.code.f_part if part else self.code.f)(*map(ctypes.c_int64, words))

    def shares(self, parts, *args, count=1):
        """The result. No byte of it is written by two parts. Also how many parts wrote any."""
        total, busy = self.dirty("OUT0_BYTES", count), 0
        for part in RNG(0).permutation(parts).tolist():
            own = self.dirty("OUT0_BYTES", count)
            assert self(own, *args, part=(part, parts)) == 0
            written = own != 0xA5
            assert (total[written] == 0xA5).all()
            total[written], busy = own[written], busy + written.any()
        return total.tobytes(), busy


def plane_arguments(frame):
    planes = map(np.asarray, frame.planes)
    return [n for p in planes for n in (p, p.strides[0], (len(p) - 1) * p.strides[0] + p[0].nbytes)]


def stored(array):
    return nl.asarray(array).storage.tobytes()


@pytest.mark.parametrize(
    ("pixel", "settings"),
    [
        (
            "nv12",
            {"size": (70, 50), "fit": "letterbox", "fill": 9, "layout": "nhwc", "dtype": "f2"},
        ),
        ("i420", {"size": 96, "shortest_edge": 101, "antialias": True, "rotate": 90, "mean": 0.4}),
        ("yuyv", {"quantize": (0.1, -3), "dtype": "int4", "size": (100, 34), "resample": "area"}),
    ],
)
def test_planes_pitches_and_regions_come_at_run_time(tmp_path, pixel, settings):
    step, rng = Preprocessor(**settings), RNG(0)
    f = Library(tmp_path, yuv_frame(rng, pixel, (121, 163))[0], function=step)
    for region in None, (7, 9, 100, 121), (162, 0, 163, 2), (0, 0, 50, 70):
        frame, box = yuv_frame(rng, pixel, (121, 163))[0], region and np.int32(region)
        assert f(out := f.dirty("OUT_BYTES"), *plane_arguments(frame), box) == 0
        assert out.tobytes() == stored(step(frame, roi=region)), region
    result, busy = f.shares(3, *plane_arguments(frame), box)
    assert result == out.tobytes() and busy > 1


@pytest.mark.parametrize(
    ("pixel", "settings"),
    [
        ("nv12", {"size": (70, 50), "fit": "letterbox", "fill": 9, "layout": "nhwc"}),
        ("i420", {"size": 32, "shortest_edge": 37, "antialias": True, "rotate": 90}),
        ("yuyv", {"size": (20, 34), "fit": "crop", "resample": "bicubic", "mirror": True}),
    ],
)
def test_one_function_serves_frames_of_any_size(tmp_path, pixel, settings):
    step, rng = Preprocessor(**settings), RNG(0)
    f = Library(tmp_path, yuv_frame(rng, pixel, (2, 2))[0], function=step, any_size=True)
    sizes = [(1, 16), (4096, 16), (3, 4096), *rng.integers((1, 16), 400, (12, 2)).tolist()]
    for number, size in enumerate(sizes):
        frame, region = yuv_frame(rng, pixel, size)[0], (3, 0, 14, size[0]) if number % 2 else None
        arguments = *plane_arguments(frame), *size, region and np.int32(region)
        out, matrix = f.dirty("OUT_BYTES"), f.dirty("PLACEMENT_BYTES")
        for part in range(2):
            assert f(out, matrix, *arguments, part=(part, 2)) == 0
        assert out.tobytes() == stored(step(frame, roi=region)), size
        expected = step.placement(frame, roi=region).matrix
        assert np.array_equal(matrix.view("f8").reshape(2, 3), expected)


def test_a_wrong_size_returns_an_error_and_writes_nothing(tmp_path):
    options = "--frame 2,2 --any-size --batch --size 10 --fit letterbox"
    run(["export", str(tmp_path / "f"), *options.split()])
    f, planes = Library(tmp_path), plane_arguments(Frame("rgb", noise(RNG(0), (20, 40, 3))))
    out, matrix = f.dirty("OUT_BYTES", 2), f.dirty("PLACEMENT_BYTES", 2)
    for size, region, name in [
        *((size, None, "BAD_SIZE") for size in [(0, 40), (20, 15), (4097, 40), (-(2**63), 2**62)]),
        ((21, 40), None, "SHORT_PLANE"),
        ((10, 200), None, "BAD_PITCH"),
        ((10, 40), np.int32([0, 0, 40, 11]), "OUTLYING_REGION"),
        ((10, 40), np.int32([0, 0, -1, -1]), "EMPTY_REGION"),
        ((10, 40), np.int32([0, 0, -(2**31), 5]), "EMPTY_REGION"),
    ]:
        assert f(out, matrix, *planes, *size, region, 1) == f.macros[name], size
        assert (out == 0xA5).all() and (matrix == 0xA5).all()
    assert f(out, matrix, *planes, 20, 40, np.int32([(0, 0, 40, 20), (8, 0, 13, 20)]), 2) == 0
    assert matrix.view("f8").tolist() == [0.25, 0, 0, 0, 0.25, 2, 0.4, 0, 4 - 0.4 * 8, 0, 0.5, 0]
    with pytest.raises(ValueError, match="need a Preprocessor with a size"):
        nl.export(tmp_path / "g", np.zeros((2, 2, 3), "u1"), function=Preprocessor(), any_size=True)


def test_a_warp_of_frames_of_any_size(tmp_path):
    step = Preprocessor(size=20, affine=[[0.5, 0.1, -3], [0, 0.4, 2]])
    f = Library(tmp_path, np.zeros((2, 2, 3), "u1"), function=step, any_size=True)
    for size in (9, 16), (70, 33):
        frame = Frame("rgb", noise(RNG(0), (*size, 3)))
        assert f.shares(1, *plane_arguments(frame), *size, None)[0] == stored(step(frame))


@pytest.mark.parametrize("pixel", ["gray10le", "0bgr", "yuva422p10le"])
def test_an_export_knows_its_frames_white_and_alpha(tmp_path, pixel):
    planes = {"gray10le": [(6, 8)], "0bgr": [(6, 32)]}.get(pixel, [(6, 8), (6, 4), (6, 4), (6, 8)])
    dtype, levels = ("u1", 256) if pixel == "0bgr" else ("u2", 1024)
    frame = Frame(pixel, [RNG(0).integers(0, levels, n, dtype) for n in planes], size=(6, 8))
    step = Preprocessor(size=5, background="white")
    f = Library(tmp_path, frame, function=step)
    assert f.shares(1, *plane_arguments(frame), None)[0] == stored(step(frame))


def test_wrong_arguments_return_an_error_and_write_nothing(tmp_path):
    frame, _ = yuv_frame(RNG(0), "nv12", (20, 30))
    f = Library(tmp_path, frame, function=Preprocessor(size=8), batch=True)
    good = [*plane_arguments(frame), np.int32([0, 0, 30, 20]), 1]
    for place, wrong, name in [
        (0, None, "BAD_ARGUMENT"),
        (7, -1, "BAD_ARGUMENT"),
        *((1, pitch, "BAD_PITCH") for pitch in (29, -30, 2**62)),
        *((at, good[at] - 1, "SHORT_PLANE") for at in (2, 5)),
        (4, good[4] + 1, "SHORT_PLANE"),
        *(
            (6, np.int32(box), "OUTLYING_REGION")
            for box in ([0, 0, 31, 20], [-(2**31), 0, 9, 2**31 - 1])
        ),
        (6, np.int32([5, 5, 5, 9]), "EMPTY_REGION"),
    ]:
        out = f.dirty("OUT_BYTES")
        assert f(out, *good[:place], wrong, *good[place + 1 :]) == f.macros[name], (place, wrong)
        assert (out == 0xA5).all()
    for part in (2, 2), (-1, 2), (0, 0):
        assert f(out, *good, part=part) == f.macros["BAD_ARGUMENT"]
    assert f(out, *good[:-1], 0) == 0 and (out == 0xA5).all()


def test_any_number_of_regions_or_matrices(tmp_path):
    frame, boxes = (
        noise(RNG(0), (50, 60, 3), spare=5),
        np.int32([(0, 0, 9, 9), (5, 6, 60, 50), (1, 1, 30, 4)]),
    )
    arguments = plane_arguments(Frame("rgb", frame))
    (tmp_path / "warp").mkdir()
    f = Library(tmp_path, frame, function=Preprocessor(size=(40, 20)), batch=True, layout="nChw8c")
    for parts in 1, 2, 5:
        assert f.shares(parts, *arguments, boxes, 3, count=3)[0] == stored(
            to_tensor(frame, roi=boxes, size=(40, 20), layout="nChw8c")
        )

    f = Library(
        tmp_path / "warp", frame, function=Preprocessor(size=20, affine=np.eye(2, 3)), batch=True
    )
    matrices = RNG(0).uniform(-1, 1, (2, 2, 3))
    assert f.shares(2, *arguments, matrices, 2, count=2)[0] == stored(
        to_tensor(frame, affine=matrices, size=20)
    )
    assert f(f.dirty("OUT_BYTES"), *arguments, np.ones(6), 1) == f.macros["SINGULAR_MATRIX"]


X = RNG(0).standard_normal((5, 20, 30, 31), "f4")
BIAS = np.arange(20, dtype="f4").reshape(1, 20, 1, 1)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x, {"layout": "nChw16c", "dtype": "f2"}),
        (lambda x: nl.softmax(x + BIAS, 1), {}),
        (lambda x: x.max((2, 3)), {}),
        (lambda x: nl.concat([x[:, [3, 1]], nl.zeros_like(x)], axis=1), {"dtype": "int4"}),
        (lambda x: to_tensor(x[:, 0], pixel="gray", size=(9, 11), scale=1), {}),
    ],
)
def test_an_open_batch(tmp_path, function, options):
    f = Library(tmp_path, X[:2], function=function, batch=True, **options)
    for count, parts in (1, 1), (5, 1), (5, 3), (2, 7):
        expected = nl.fuse(function)(X[:count]).to(options.get("layout"), options.get("dtype"))
        result = np.frombuffer(f.shares(parts, X, count, count=count)[0], "u1")
        actual = nl.from_physical(result, expected.layout, dtype=expected.dtype)
        assert np.allclose(actual.to("C", "f4"), expected.to("C", "f4"), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x[::-1] + x,
        lambda x: x - x[0],
        lambda x: x / len(x),
        lambda x: x[1:],
        lambda x: nl.roll(x, 1, 0),
        lambda x: x.sum(),
        lambda x: x + np.arange(len(x), dtype="f4")[:, None, None, None],
        lambda x: x[:, 0, 0, 0, None] * x[:, 0, 0, 0],
    ],
)
def test_a_batch_whose_items_mix_is_refused(tmp_path, function):
    with pytest.raises(ValueError, match="the batch cannot be left open"):
        nl.export(tmp_path / "f", X[:1], function=function, batch=True)


@pytest.mark.parametrize(
    ("function", "is_shared"),
    [
        (lambda x: x.T.astype("f2"), True),
        (lambda x: x - x.max(1, keepdims=True), True),
        (lambda x: x / x.max(), True),
        (lambda x: x.max(1), None),
        (lambda x: (x[:, :-2] * 3).astype("int4"), None),
    ],
)
def test_parts_make_up_the_whole(tmp_path, function, is_shared):
    x = RNG(0).standard_normal((600, 1001), "f4")
    f = Library(tmp_path, x, function=function, layout="C")
    f(whole := f.dirty("OUT0_BYTES"), x)
    result, busy = f.shares(4, x)
    assert result == whole.tobytes() == stored(nl.fuse(function)(x, layout="C"))
    assert busy == 4 or not is_shared


def test_a_check_of_values_returns_an_error(tmp_path):
    f = Library(tmp_path, x := np.arange(4), function=lambda x: x**x)
    assert f(out := f.dirty("OUT0_BYTES"), x) == 0 and out.view("i8").tolist() == [1, 1, 4, 27]
    assert f(out, -x) == f.macros["CHECK1"] and "exponent is negative" in f.header


def assert_fails(f, words, *args, outputs=1):
    """Whole and in parts, with a code whose message has these words, and with nothing written."""
    outs = [f.dirty(f"OUT{n}_BYTES") for n in range(outputs)]
    (code,) = {f(*outs, *args), f(*outs, *args, part=(0, 3))}
    (name,) = (name for name, n in f.macros.items() if n == code and name.startswith("CHECK"))
    assert re.search(rf'f_{name}\) return ".*{words}', f.header)
    assert all((out == 0xA5).all() for out in outs)


@pytest.mark.parametrize(
    ("function", "axis"),
    [
        (lambda x, i: x[:, i], 1),
        (lambda x, i: np.take(x, i, 0), 0),
        (lambda x, i: np.take_along_axis(x, i[None], 1), 1),
        (lambda x, i: x[i].max(1), 0),
        (lambda x, i: x[(x[:3, 0] * 0).astype("i8") + i + (x.max(1).argmax() > 999)], 0),
    ],
)
def test_an_index_out_of_range_returns_an_error(tmp_path, function, axis):
    def both(x, i):  # the first result needs no index, and is large enough to go slab by slab
        return x - x.max(1, keepdims=True), function(x, i)

    x = RNG(0).standard_normal((600, 1001), "f4")
    extent = x.shape[axis]
    f = Library(tmp_path, x, good := np.int64([extent - 1, -extent, 2]), function=both, layout="C")
    assert f(*(outs := [f.dirty("OUT0_BYTES"), f.dirty("OUT1_BYTES")]), x, good) == 0
    assert [out.tobytes() for out in outs] == [result.tobytes() for result in both(x, good)]
    for wrong in extent, -extent - 1, 2**32, -(2**63):
        words = f"axis {axis} with size {extent}"
        assert_fails(f, words, x, np.int64([0, 1, wrong]), outputs=2)


def test_a_batch_stops_at_the_item_with_a_wrong_index(tmp_path):
    table, tokens = X[0, 0], np.int32([[1, 2], [29, -30], [30, 0], [0, 0]])
    f = Library(tmp_path, tokens, function=lambda i: nl.take(table, i, 0), batch=True)
    out = f.dirty("OUT0_BYTES", 4)
    assert f(out, tokens, 4) == f.macros["CHECK1"]
    written, rest = np.split(out, 2)
    assert written.tobytes() == table[tokens[:2]].tobytes() and (rest == 0xA5).all()


def test_wrong_scales_and_zero_points_return_an_error(tmp_path):
    def function(x, scales, zero_point):
        return nl.quantize(x, scales, zero_point, axis=0, dtype="uint8")

    scales, zero_point = np.float32([1, 2, 3, 4, 5]), np.array(255, "i4")
    f = Library(tmp_path, X, scales, zero_point, function=function)
    assert f(f.dirty("OUT0_BYTES"), X, scales, zero_point) == 0
    for wrong in 0, np.nan, -np.inf:
        assert_fails(f, "a scale must", X, np.float32([1, 2, 3, 4, wrong]), zero_point)
    for wrong in -1, 256:
        assert_fails(f, "a zero point", X, scales, np.array(wrong, "i4"))


def test_a_computed_scale_is_checked_before_any_result(tmp_path):
    x = RNG(0).standard_normal((600, 1001), "f4")
    f = Library(tmp_path, x, function=lambda x: nl.quantize(x, abs(x).max(1) / 127, axis=0))
    x[-1] = 0
    assert_fails(f, "a scale must", x)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x, _: x[:, [3, -1]], 0),
        (lambda x, i: nl.take(x, i, 1, mode="clip"), np.int32([99])),
        (lambda x, i: x.reshape(-1, 300)[:, i], np.uint8([255])),
        (lambda x, zero_point: nl.quantize(x, 0.5, zero_point), np.uint8(3)),
    ],
)
def test_what_cannot_be_wrong_is_not_checked(tmp_path, function, example):
    header = nl.export(tmp_path / "f", X, example, function=function).header.read_text()
    assert "void f(" in header and "CHECK" not in header


def test_a_wrong_index_that_is_built_in_is_refused(tmp_path):
    with pytest.raises(IndexError, match="index 20 is out of bounds for axis 1"):
        nl.export(tmp_path / "f", X, function=lambda x: x[:, [3, 20]])
    assert not list(tmp_path.iterdir())


def test_results_keep_their_names(tmp_path):
    Pair = collections.namedtuple("Pair", "boxes scores")
    names = ["max", "int", "a b*/", "in0", "A_b", "", "é"]

    def function(x):
        return Pair(x + 1, x.sum()), dict.fromkeys(names, x * 2)

    f = Library(tmp_path, X[0, 0], function=function)
    assert (
        "(float *boxes, float *scores, float *max, float *out_int_, float *a_b, float *out_in0_,"
        in f.header
    )
    assert f.macros["SCORES_BYTES"] == f.macros["OUT1_BYTES"] == 4


def test_encoded_weights_export(tmp_path):
    weight = nl.weights.encode(X.reshape(-1)[: 8 * 256].reshape(8, 256), "gguf:Q8_0")
    f = Library(tmp_path, weight, function=lambda w: w.decode())
    assert f.shares(2, weight.tensors["data"])[0] == stored(weight.decode())


def test_the_command_takes_scales_and_configs(tmp_path):
    (tmp_path / "config.json").write_text('{"input_size": [3, 16, 16], "crop_pct": 0.9}')
    run(
        [
            "export",
            str(tmp_path / "f"),
            "--frame",
            "30,40",
            "--pixel",
            "bgr",
            "--config",
            str(tmp_path),
            "--std",
            "1/4",
        ]
    )
    f, frame = Library(tmp_path), noise(RNG(0), (30, 40, 3))
    expected = Preprocessor.from_config(tmp_path, std=0.25)(frame, pixel="bgr")
    assert f.shares(1, *plane_arguments(Frame("bgr", frame)), None)[0] == stored(expected)
    (folder := tmp_path / "scaled").mkdir()
    options = "--shape 1,20,30,31 --to nhwc --scale 0.1 --zero-point 3 --batch"
    run(["export", str(folder / "f"), *options.split()])
    assert Library(folder).shares(2, X, 5, count=5)[0] == stored(
        nl.quantize(X, 0.1, 3, layout="nhwc")
    )


@pytest.mark.skipif(bool(EMULATOR), reason="it needs the installed command")
def test_the_example_runs_on_an_arm_board(tmp_path):
    for tool in "cmake", "aarch64-linux-gnu-gcc", "qemu-aarch64":
        require_tool(tool)
    options = [
        "--toolchain=aarch64.cmake",
        "-DBOARD_CPU=cortex-a76",
        f"-DNDLAYOUT={Path(sys.executable).with_name('ndlayout')}",
    ]
    subprocess.run(["cmake", "-S", ROOT / "examples/board", "-B", tmp_path, *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    data = RNG(0).bytes(2048 * 1088 * 3 // 2)
    frame = Frame.from_buffer(data, "nv12", (1080, 1920), pitch=2048, rows=1088, matrix="bt709")
    levels = {
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "quantize": (0.0187, -14),
    }
    step = Preprocessor(size=224, shortest_edge=256, antialias=True, layout="nChw16c", **levels)

    def board(*words):
        command = ["qemu-aarch64", "-cpu", "cortex-a76", tmp_path / "board", *map(str, words)]
        return subprocess.run(command, input=data, capture_output=True)

    for region in (), (101, 33, 500, 900):
        assert board(2048, 1088, *region).stdout == stored(step(frame, roi=region or None))
    assert b"too short" in board(4096, 1088).stderr

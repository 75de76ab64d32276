"""Exported kernels, linked into C programs: on this machine, and on AArch64 under qemu."""

import platform
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from ndlayout._platform import kernel_triple
from tests.support import oracle
from tests.support.arrays import dirty
from tests.support.peers import CC, EMULATOR, require_tool

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 21, 9, 11), np.float32)
TABLE = np.linspace(1, 2, 11, dtype=np.float32)
MACHINES = {
    "here": ({}, [CC], EMULATOR),
    "x86-64-v2": ({"cpu": "x86-64-v2"}, ["cc"], []),
    "aarch64": (
        {"target": "aarch64-linux-gnu", "cpu": "cortex-a72"},
        ["aarch64-linux-gnu-gcc", "-static"],
        ["qemu-aarch64"],
    ),
    "apple": (  # the code that a Mac's kernels get
        {"target": kernel_triple("arm64-apple-darwin24.0.0"), "cpu": "apple-m1"},
        ["aarch64-linux-gnu-gcc", "-static"],
        ["qemu-aarch64"],
    ),
}


@pytest.fixture(params=MACHINES)
def machine(request):
    if request.param == "x86-64-v2" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("this is no x86 machine")
    options, compiler, emulator = MACHINES[request.param]
    for tool in compiler[0], *emulator[:1]:
        require_tool(tool)
    return options, compiler, emulator


def run_in_c(files, inputs, outputs, compiler=(CC,), emulator=EMULATOR, misalignment=0):
    """Each output's bytes. Outputs and the workspace start out dirty."""
    require_tool(compiler[0])
    name, header = files.header.stem, files.header.read_text()
    labels = [f"OUT{n}" for n in range(outputs)] + [f"IN{n}" for n in range(len(inputs))]
    labels += ["WORKSPACE"] * ("WORKSPACE" in header)
    sizes = {label: f"{name}_{label}_BYTES" for label in labels}
    lines = [f"char *{label} = dirty({size});" for label, size in sizes.items()]
    read = {label: size for label, size in sizes.items() if "IN" in label}
    lines += [f"if (!fread({label}, {size}, 1, stdin)) return 1;" for label, size in read.items()]
    lines += [f"{name}({', '.join(f'(void *){label}' for label in labels)});"]
    lines += [f"fwrite({k}, {size}, 1, stdout);" for k, size in sizes.items() if "OUT" in k]
    source, program = files.header.with_name("main.c"), files.header.with_name("main")
    source.write_text(
        f'#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n#include "{name}.h"\n'
        "static char *dirty(size_t n) { char *start = aligned_alloc(64, n / 64 * 64 + 128);"
        f" return memset(start + {misalignment}, 0xFF, n); }}\n"
        f"int main(void) {{ {' '.join(lines)} return 0; }}\n"
    )
    flags = ["-std=c11", "-Wall", "-Werror", "-Wl,--fatal-warnings", "-lm", "-o", program]
    subprocess.run([*compiler, source, files.object_file, *flags], check=True)
    data = b"".join(nl.asarray(x).storage.tobytes() for x in inputs)
    return subprocess.run([*emulator, program], input=data, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("source", "tag", "dtype"),
    [
        (X, "aBcd16b", "bfloat16"),
        (X.astype(np.float16), "acdb", "float64"),
        (RNG.integers(0, 256, (1, 50, 37, 3), np.uint8).transpose(0, 3, 1, 2), "abcd", "float16"),
    ],
    ids=["blocks", "transpose", "pixels"],
)
def test_conversions(machine, tmp_path, source, tag, dtype):
    options, *tools = machine
    files = nl.export(tmp_path / "convert", source, layout=tag, dtype=dtype, **options)
    assert run_in_c(files, [source], 1, *tools) == oracle.pack(source.astype(dtype), tag).tobytes()


def test_fused_functions_with_views_constants_and_reductions(machine, tmp_path):
    def function(x, y, shift, power):
        scaled = x[:, 1:] * TABLE + y[:, :0:-1] * shift
        return (scaled - scaled.max(1, keepdims=True)) * 2**power, scaled.argmax(1), x % 0.25

    options, *tools = machine
    args = dirty(X, "aBcd8b"), dirty(X * X, "acdb"), np.float32(0.5)
    files = nl.export(
        tmp_path / "fused.o", *args, 3, function=nl.fuse(function), layout="C", **options
    )
    expected = function(X, X * X, np.float32(1.5), 3)
    assert run_in_c(files, [*args[:2], np.float32(1.5)], 3, *tools) == b"".join(
        part.tobytes() for part in expected
    )


def test_quantising_and_float8(machine, tmp_path):
    def function(x):
        q = nl.quantize(x, TABLE / 50, 3, axis=3)
        return q, nl.dequantize(q, 0.5).to(dtype="float8_e4m3fn")

    options, *tools = machine
    files = nl.export(tmp_path / "quantise", X, function=function, **options)
    q = np.clip(np.rint(X / (TABLE / 50)) + 3, -128, 127)
    expected = q.astype("i1").tobytes() + (q / 2).astype(oracle.FLOAT8[0]).tobytes()
    assert run_in_c(files, [X], 2, *tools) == expected


@pytest.mark.parametrize("source", ["f4", "f8"])
def test_a_signalling_nan_becomes_zero(machine, tmp_path, source):
    options, *tools = machine
    dtypes = [np.dtype(name) for name in ("u1", "u2", "u4", "u8", "i1", "i4")]
    x = (np.full(37, np.inf, source).view(f"u{source[1]}") + 1).view(source)
    files = nl.export(
        tmp_path / "casts", x, function=lambda x: list(map(x.astype, dtypes)), **options
    )
    assert run_in_c(files, [x], 6, *tools) == bytes(37 * sum(d.itemsize for d in dtypes))


def test_scales_and_zero_points_stay_parameters(machine, tmp_path):
    def function(x, scale, zero_point, columns):
        q = nl.quantize(x, scale * 2, zero_point, dtype="uint8")
        return q, nl.dequantize(q, scale), nl.dequantize(q, columns, zero_point, axis=3)

    options, *tools = machine
    examples = np.float32(1), np.uint8(0), np.ones_like(TABLE)
    files = nl.export(tmp_path / "requantise", X, *examples, function=function, **options)
    scale = np.float32(0.01)
    q = np.clip(np.rint(X / (scale * 2)) + 100, 0, 255)
    expected = q.astype("u1"), q * scale, (q - 100) * TABLE
    assert run_in_c(files, [X, scale, np.uint8(100), TABLE], 3, *tools) == b"".join(
        part.tobytes() for part in expected
    )


def test_a_python_scale_is_checked_and_built_in(tmp_path):
    files = nl.export(tmp_path / "halves", X, 0.5, function=nl.quantize)
    assert run_in_c(files, [X], 1) == np.rint(X * 2).astype("i1").tobytes()
    with pytest.raises(ValueError, match="scale is 0"):
        nl.export(tmp_path / "nothing", X, 0.0, function=nl.quantize)


def test_the_scales_of_blocks_as_a_parameter(tmp_path):
    def function(x, scales):
        return nl.quantize(x, scales, axis=3, block_size=6)

    scales = abs(X[..., :2]) + 0.1
    files = nl.export(tmp_path / "blocks", X, scales, function=function)
    expected = np.rint(X / scales.repeat(6, 3)[..., :11]).astype("i1")
    assert run_in_c(files, [X, scales], 1) == expected.tobytes()


def test_gathers_and_pieces(tmp_path, machine):
    def function(x, chosen):
        return nl.pad(x[:, chosen], ((0, 0), (0, 0), (1, 0), (0, 2)), "edge")

    options, *tools = machine
    files = nl.export(tmp_path / "chosen", X, np.zeros(4, "i4"), function=function, **options)
    expected = np.asarray(function(X, [3, -1, 20, -21]))
    assert run_in_c(files, [X, np.int32([3, -1, 20, -21])], 1, *tools) == expected.tobytes()


def test_what_a_captured_view_skips_is_not_built_in(tmp_path):
    pairs = np.frombuffer(b"".join(bytes([n]) * 4 + b"mine" for n in range(11)), "u4")
    for table in pairs[::2], pairs.copy()[::2], np.broadcast_to(pairs[::2], (9, 11)):
        files = nl.export(tmp_path / "adds", X, function=lambda x: x + table)  # noqa: B023
        assert b"mine" not in files.object_file.read_bytes()
        assert run_in_c(files, [X], 1) == (X + table).tobytes()


def test_a_numpy_scalar_that_cannot_be_a_parameter_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"example 1, .* pass a Python number"):
        nl.export(tmp_path / "row", X, np.int64(1), function=lambda x, n: x[n] * 2)
    files = nl.export(tmp_path / "row", X, 1, function=lambda x, n: x[n] * 2)
    assert run_in_c(files, [X], 1) == (X[1] * 2).tobytes()


def test_our_own_functions_are_accurate_there_too(machine, tmp_path):
    def function(x):
        return np.exp(x), np.log(abs(x)), np.tanh(x), np.sin(x * 1e6), abs(x) ** x, x.sum()

    options, *tools = machine
    files = nl.export(tmp_path / "maths", X, function=function, **options)
    with np.errstate(all="ignore"):
        expected = np.concatenate([np.ravel(part) for part in function(X)])
    np.testing.assert_allclose(np.frombuffer(run_in_c(files, [X], 6, *tools), "f4"), expected, 2e-6)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it names an x86 CPU")
@pytest.mark.parametrize("misalignment", [0, 4])
def test_a_large_output_may_lie_anywhere(tmp_path, misalignment):
    x = RNG.integers(0, 256, (2048, 1024), np.uint8)
    files = nl.export(tmp_path / "large", x, dtype="float32", cpu="x86-64-v2")
    assert run_in_c(files, [x], 1, misalignment=misalignment) == x.astype(np.float32).tobytes()


def test_a_large_output_with_ragged_rows(machine, tmp_path):
    options, *tools = machine
    x = RNG.integers(0, 256, (1801, 1803), np.uint8)
    files = nl.export(tmp_path / "ragged", x, layout="ba", dtype="float32", **options)
    assert run_in_c(files, [x], 1, *tools) == x.T.astype(np.float32).tobytes()


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").write_text("def add(x, y):\n    return x + y\n")
    for command, inputs, expected in [
        ("--shape 2,21,9,11 --to nhwc", [X], oracle.pack(X, "acdb")),
        ("--function ops.py:add --input C 2x21x9x11 f32 --input C 11 f32", [X, TABLE], X + TABLE),
    ]:
        done = CliRunner().invoke(main, ["export", "kernel", *command.split()])
        assert done.output == "Wrote kernel.o and kernel.h.\n"
        files = nl._export.Exported(tmp_path / "kernel.o", tmp_path / "kernel.h")
        assert run_in_c(files, inputs, 1) == expected.tobytes()
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", "kernel.h"], check=True)
    for command in "", "--shape 2 --function ops.py:absent", "--shape 2 --target mips":
        assert CliRunner().invoke(main, ["export", "bad", *command.split()]).exit_code == 2


@pytest.mark.parametrize(
    ("example", "options", "error", "words"),
    [
        (X, {"name": "x*/y"}, ValueError, "C identifier"),
        (X, {"name": "new"}, ValueError, "another name"),
        (X, {"name": "sinf", "function": np.sin}, ValueError, "C library"),
        (X, {"target": 'aarch64-"'}, ValueError, "triple"),
        (X, {"target": "aarch64-linux-gnu", "cpu": "haswell"}, ValueError, "cortex"),
        (X, {"function": np.arctan}, TypeError, "no kernel for arctan"),
        (X, {"layout": "hwc"}, nl.LayoutError, "hwc"),
        (X[:0], {}, ValueError, "empty"),
        (np.sin, {}, TypeError, "function="),
    ],
)
def test_mistakes_write_nothing(tmp_path, example, options, error, words):
    with pytest.raises(error, match=words):
        nl.export(tmp_path / "kernel", example, **options)
    assert not list(tmp_path.iterdir())


def test_packed_arrays(tmp_path, machine):
    def function(codes):
        return (codes.astype("f4") * 0.5).astype("float6_e2m3fn"), codes.sum(1)

    options, *tools = machine
    values = np.random.default_rng(0).integers(-8, 8, (5, 37)).astype("int4")
    files = nl.export(
        tmp_path / "narrow", codes := nl.asarray(values), function=function, **options
    )
    expected = oracle.bit_stream(function(values)[0]), values.astype("i8").sum(1)
    actual = run_in_c(files, [codes], 2, *tools)
    assert actual[:138] == expected[0][:138].tobytes() and actual[139:] == expected[1].tobytes()
    assert actual[138] & 0x3F == expected[0][138]  # the rest of that byte is not the array's

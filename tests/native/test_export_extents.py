"""Exports with open extents, against NumPy on sizes that were not exported."""

import ctypes
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import ndlayout as nl
from ndlayout._cli import main
from tests.support import oracle
from tests.support.generate import SEEDS
from tests.support.guard import guarded
from tests.support.peers import CC, EMULATOR, require_tool

pytestmark = pytest.mark.skipif(bool(EMULATOR), reason="it loads the code into this process")
EDGES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 257, 1025]


class Exported:
    def __init__(self, files, ranks):
        require_tool(CC)
        library, name = files.header.with_suffix(".so"), files.header.stem
        check = files.header.with_name("check.c")
        check.write_text(f'#include "{name}.h"\n')
        flags = ["-std=c11", "-Wall", "-Werror", "-shared", "-lm", "-o", library]
        subprocess.run([CC, check, files.object_file, *flags], check=True)
        self.library, self.name, self.ranks = ctypes.CDLL(str(library)), name, ranks

    def sizes(self, *extents):
        """Each array's bytes and shape, and the workspace's bytes; None if they are refused."""
        words = np.zeros(sum(self.ranks) + len(self.ranks) + 1, np.int64)
        if self._call("_sizes", *extents, words):
            return None
        *arrays, (workspace,) = np.split(words, np.cumsum(np.add(self.ranks, 1)))
        return [(int(nbytes), tuple(shape)) for nbytes, *shape in arrays], int(workspace)

    def __call__(self, inputs, *extents, parts=None):
        """The status, and each result's bytes. Every buffer ends at a guard page."""
        arrays, workspace_bytes = self.sizes(*extents)
        buffers = [guarded(nbytes, True) for nbytes, _ in (*arrays, (workspace_bytes, ()))]
        *buffers, workspace = buffers
        for buffer, given in zip(buffers[-len(inputs) :], inputs):
            buffer[:] = np.frombuffer(given.tobytes(), np.uint8)
        calls = [("_part", part, parts) for part in range(parts)] if parts else [("",)]
        statuses = [self._call(end, *buffers, *extents, *rest, workspace) for end, *rest in calls]
        return max(statuses), buffers[: -len(inputs)]

    def _call(self, ending, *args):
        words = [a.ctypes.data if isinstance(a, np.ndarray) else int(a) for a in args]
        return getattr(self.library, self.name + ending)(*map(ctypes.c_int64, words))


def sizes_to_try(count, seed, most=1 << 19):
    rng = np.random.default_rng(seed)
    for number in range(20 * SEEDS):
        sizes = rng.choice(EDGES, count) if number % 2 else rng.integers(1, 300, count)
        if np.prod(sizes) <= most:
            yield rng, sizes.tolist(), 3 if number % 5 == 0 else None


@pytest.mark.parametrize(
    ("source", "tag", "dtype", "axes", "cpu"),
    [
        ("abcd", "acdb", "f4", (2, 3), None),
        ("acdb", "abcd", "f2", (0, 3), "x86-64-v2"),
        ("abcd", "aBcd8b", "f4", (1, 2), None),
        ("aBcd4b", "acdb", "i1", (1,), None),
    ],
)
def test_conversions(tmp_path, source, tag, dtype, axes, cpu):
    if cpu and nl._llvm.host.target().is_arm:
        cpu = None
    usual = [2, 20, 24, 24]
    example, names = nl.empty(usual, dtype="f4", layout=source), {n: f"n{n}" for n in axes}
    files = nl.export(tmp_path / "f", example, layout=tag, dtype=dtype, extents=names, cpu=cpu)
    function = Exported(files, (4, 4))
    for rng, sizes, parts in sizes_to_try(len(axes), len(tag), most=1 << 14):
        shape = [dict(zip(axes, sizes)).get(axis, extent) for axis, extent in enumerate(usual)]
        values = rng.integers(-100, 100, shape).astype("f4")
        status, (result,) = function([oracle.pack(values, source)], *sizes, parts=parts)
        assert (status, result.tobytes()) == (0, oracle.pack(values.astype(dtype), tag).tobytes())
        assert function.sizes(*sizes)[0][0] == (len(result), tuple(shape))


def test_reductions_along_open_axes_and_their_counts(tmp_path):
    def normalised(x, weight):
        return (x - x.mean(-1, keepdims=True)) * weight / x.shape[0], x.max(0)

    examples = nl.empty((40, 100), dtype="f4"), nl.empty(100, dtype="f4")
    extents = [{0: "tokens", 1: "width"}, {0: "width"}]
    files = nl.export(tmp_path / "f", *examples, function=normalised, extents=extents)
    assert "int64_t tokens, int64_t width, void *workspace);" in files.header.read_text()
    function = Exported(files, (2, 1, 2, 1))
    for rng, sizes, parts in sizes_to_try(2, 1):
        x, weight = rng.random(sizes, np.float32), rng.random(sizes[1], np.float32)
        status, results = function([x, weight], *sizes, parts=parts)
        assert status == 0
        for result, expected in zip(results, normalised(x.astype("f8"), weight)):
            np.testing.assert_allclose(result.view("f4"), expected.ravel(), atol=1e-6)


def test_multiples_slices_and_checks(tmp_path):
    def chosen(x, rows):
        return x.reshape(-1, 14, 3)[:, 2:].sum(1)[rows]

    examples = nl.empty((28, 3), dtype="i4"), nl.empty(5, dtype="i4")
    extents = [{0: "14*patches"}, {0: "count"}]
    files = nl.export(tmp_path / "f", *examples, function=chosen, extents=extents)
    function = Exported(files, (2, 2, 1))
    for rng, (patches, count), parts in sizes_to_try(2, 2):
        x = rng.integers(0, 100, (14 * patches, 3), np.int32)
        rows = rng.integers(-patches, patches, count, np.int32)
        status, (result,) = function([x, rows], patches, count, parts=parts)
        assert (status, result.tobytes()) == (0, chosen(x, rows).tobytes())
        rows[-1] = patches
        assert function([x, rows], patches, count)[0] == 2


def test_sizes_that_it_cannot_take_are_refused_at_run_time(tmp_path):
    example = nl.empty((8, 8), dtype="f4")
    files = nl.export(tmp_path / "f", example, function=lambda x: x[5], extents={0: "n", 1: "m"})
    function = Exported(files, (1, 2))
    assert function.sizes(6, 1) and function.sizes(100_000, 100_000)
    for sizes in (5, 8), (0, 8), (8, -1), (2**31, 8), (2**31 - 1, 2**31 - 1):
        assert function.sizes(*sizes) is None


def test_a_slice_of_a_table_up_to_its_end_and_a_constant_scale(tmp_path):
    def embedded(x, table):
        return nl.quantize(x + table[: x.shape[0]], 0.5, 3)

    table = np.arange(77 * 4, dtype="f4").reshape(77, 4) % 50
    files = nl.export(tmp_path / "f", table[:16], table, function=embedded, extents={0: "n"})
    function = Exported(files, (2, 2, 2))
    assert [n for n in range(1, 100) if function.sizes(n)] == list(range(1, 78))
    status, (result,) = function([table, table], 77)
    assert (status, result.tobytes()) == (0, embedded(table, table).tobytes())


def test_a_size_that_divides_by_zero_is_refused_at_run_time(tmp_path):
    def scaled(x):
        return x * (1 / (x.shape[0] - 5))

    files = nl.export(tmp_path / "f", nl.empty(8, dtype="f4"), function=scaled, extents={0: "n"})
    function = Exported(files, (1, 1))
    assert function.sizes(4) and function.sizes(7) and function.sizes(5) is None


@pytest.mark.parametrize(
    ("function", "extents", "message"),
    [
        (lambda x: x * np.arange(len(x))[:, None], {0: "n"}, "uses it as a fixed number"),
        (lambda x: x / nl.ones(len(x)).sum(), {0: "n"}, "uses it as a fixed number"),
        (
            lambda x: x * (2 if type(len(x[0])) is type(x.shape[0]) else 3),
            {0: "n"},
            "something else",
        ),
        (lambda x: x + np.zeros((512, 8), "f4")[: x.shape[0]], {0: "n"}, "pass a table"),
        (lambda x: x + (x.shape[0] in {1, 2}), {0: "n"}, "uses it as a fixed number"),
        (lambda x: x + np.zeros((6, 8), "f4"), {0: "n"}, "also that of another example"),
        (nl.negative, {1: "n", -1: "m"}, "names one axis twice"),
        (nl.negative, ["n"], "must have a dict"),
        (lambda x: x.argmax(0), {0: "n"}, "a table as long as an open extent"),
        (nl.negative, {0: "n", 1: "n"}, r"axis 1 of an example of shape \(6, 8\) is not 'n'"),
        (nl.negative, {0: "4*n"}, r"is not '4\*n'"),
        (nl.negative, {0: "int"}, "'int' cannot name an extent in C"),
        (nl.negative, {0: "n); exit(1"}, "an open extent is a name"),
        (nl.negative, {2: "n"}, "axis 2 is out of bounds"),
        (nl.negative, [{0: "n"}, {0: "n"}], "one or None for each example"),
    ],
)
def test_refusals(tmp_path, function, extents, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nl.export(tmp_path / "f", nl.empty((6, 8), dtype="f4"), function=function, extents=extents)
    assert not list(tmp_path.iterdir())


def test_from_the_command_line(tmp_path):
    arguments = [
        "--shape",
        "4,6",
        "--to",
        "ba",
        "--extent",
        "1=columns",
        "--target",
        "aarch64-linux-gnu",
    ]
    assert CliRunner().invoke(main, ["export", str(tmp_path / "f"), *arguments]).exit_code == 0
    assert "int f_sizes(int64_t columns, f_sizes_t *sizes);" in (tmp_path / "f.h").read_text()

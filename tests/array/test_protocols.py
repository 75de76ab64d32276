"""NumPy's functions, ndarray's methods and the array API, on blocked arrays."""

import collections
import subprocess
import sys

import einops.array_api
import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import assert_holds, dirty

A = np.random.default_rng(0).integers(1, 50, (6, 6)).astype(np.float64)
CALLS = {
    "method": lambda x: [x.cumsum(1), x.argsort(0), x.take([1, 8]), x.repeat(2, 0), x.dot(x)],
    "more methods": lambda x: [x.trace(), x.diagonal(1), *x.nonzero(), x.compress([0, 1], 1)],
    "copies": lambda x: [x.flatten("F"), x.ravel(), x.astype("i2"), x.view("i8"), x.swapaxes(0, 1)],
    "orders": lambda x: [x.ravel("K"), x.copy("A"), x.astype("f4", "C"), x.flat > 9, x.flat.copy()],
    "stacks": lambda x: [np.hstack([x, x]), np.hstack([x[0], x[1]]), (x * (0.11 + 0.7j)).round(1)],
    "complex": lambda x: [(x * 1j).imag, x.real, x.imag, (x * 1j).conj()],
    "ufunc methods": lambda x: [np.add.reduce(x), np.maximum.accumulate(x), *np.modf(x / 4)],
    "options": lambda x: [
        np.sum(x, where=x > 9),
        np.max(x, 0, initial=40),
        np.add(x, 1, dtype="f4"),
    ],
    "statistics": lambda x: [np.median(x), np.percentile(x, 30, axis=0), *np.histogram(x)],
    "shapes": lambda x: [np.pad(x, 1), np.vstack(collections.deque([x, x])), np.block([[x, x]])],
    "linalg": lambda x: [
        np.linalg.inv(x),
        np.einsum("ij,kj", x, x),
        np.fft.fft(x),
        *np.where(x > 9),
    ],
    "like": lambda x: [np.zeros_like(x), np.full_like(x, 3, "i1"), np.ones_like(x, shape=3)],
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys_as_arrays(name):
    for result, expected in zip(CALLS[name](dirty(A, "aB4b")), CALLS[name](A), strict=True):
        assert isinstance(result, nl.Array)
        oracle.assert_same_bits(result, expected)


def test_elementwise_results_keep_the_layout():
    x = dirty(A, "aB4b")
    calls = np.exp, np.sinh, np.nan_to_num, np.zeros_like, np.copy, lambda x: np.isclose(x, 1)
    for call in (*calls, lambda x: np.clip(x, a_min=1, a_max=2), lambda x: np.where(x, A, 0)):
        assert call(x).layout == x.layout
    assert nl.sort(x, layout="Ab2a").layout.format == "Ab2a"


def test_facts_and_views_copy_nothing():
    x = dirty(A, "aB4b")

    def look():
        assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, 1)) == ((6, 6), 2, 36, "f8")
        assert np.shares_memory(np.flip(np.transpose(x), 0), x)

    assert "nothing ran" in nl.explain(look)


WRITES = {
    "copyto": lambda x: np.copyto(x, 3),
    "masked copyto": lambda x: np.copyto(dst=x, src=0, where=A > 20),
    "put": lambda x: np.put(x, [0, 7], [-1, -2]),
    "putmask": lambda x: np.putmask(x, A > 20, 0),
    "place": lambda x: np.place(x, A > 20, [1, 2]),
    "put_along_axis": lambda x: np.put_along_axis(x, np.argmax(A, 1, keepdims=True), 0, 1),
    "fill_diagonal": lambda x: np.fill_diagonal(x, np.nan),
    "nan_to_num": lambda x: np.nan_to_num(np.multiply(x, np.nan, out=x), copy=False),
    "at": lambda x: np.add.at(x, ([0, 0], [1, 1]), 1),
    "where": lambda x: np.negative(x, out=x, where=A > 20),
    "keyword out": lambda x: np.cumsum(x, 0, out=x),
    "positional out": lambda x: np.cumsum(x, 0, None, x),
    "matmul": lambda x: np.matmul(A, A, out=x),
    "two outs": lambda x: np.modf(A / 4, out=(None, x)),
    "sort": lambda x: x.sort(0),
    "partition": lambda x: x.partition(2),
    "put method": lambda x: x.put([3], [0]),
    "fill": lambda x: x.fill(2),
    "a view": lambda x: np.swapaxes(x, 0, 1)[1].fill(0),
}


@pytest.mark.parametrize("tag", ["ba", "aB4b"])
@pytest.mark.parametrize("name", WRITES)
def test_no_write_is_lost(name, tag):
    x, a = nl.asarray(A).to(tag), A.copy()
    WRITES[name](x)
    WRITES[name](a)
    assert not np.array_equal(a, A)
    assert_holds(x, a)
    with pytest.raises(ValueError, match="read-only"):
        WRITES[name](x.broadcast_to(x.shape))


def test_a_write_to_numpys_view_of_a_snapshot_raises():
    with pytest.raises(ValueError, match="read-only"):
        np.atleast_3d(dirty(A, "aB4b"))[0] = 1


def test_out_is_returned():
    x, plain = dirty(A, "aB4b"), np.empty((6, 6))
    for out in x, plain:
        assert np.cumsum(x, 0, out=out) is np.sqrt(x, out=out) is nl.sort(x, out=out) is out
    with pytest.raises(TypeError, match="same_kind"):
        np.copyto(nl.zeros(3, dtype="int8"), 0.5)


def test_other_array_types_have_their_say():
    class Other:
        __array_ufunc__ = None

        def __radd__(self, other):
            return "theirs"

    x, masked = dirty(A, "aB4b"), np.ma.masked_greater(A, 20)
    assert x + Other() == "theirs"
    for result in x + masked, np.add(x, masked):
        assert result.mask.tolist() == masked.mask.tolist()
    assert not (x == None).any() and (x != "text").all()  # noqa: E711


def test_0d_results_act_as_numbers():
    x = nl.asarray([1.5, 2.25])
    assert (f"{x.sum():.1f}", round(x.max()), [5, 6][x.argmax()]) == ("3.8", 2, 6)
    assert f"{nl.asarray(123456789.125)} {x.astype('f4').sum() * 4}" == "123456789.125 15.0"
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)


def test_the_standard_where_it_differs_from_numpy():
    x = nl.asarray([1, 3, 3, 2])
    xp = x.__array_namespace__(api_version="2024.12")
    assert xp.sort(x, descending=True).tolist() == [3, 3, 2, 1]
    assert xp.argsort(x, descending=True).tolist() == [1, 2, 3, 0]
    assert complex(xp.expm1(complex(xp.inf, 0))) == complex(xp.inf, 0)
    assert xp.unique_counts(x).counts.tolist() == [1, 1, 2]
    assert xp.linalg.eig(xp.eye(2)).eigenvalues.dtype == xp.complex128
    assert xp.fft.fftfreq(4, dtype=xp.float32).dtype == xp.float32
    assert xp.finfo(xp.bfloat16).eps == 2**-7 and xp.isdtype(xp.bfloat16, "real floating")
    assert xp.__array_namespace_info__().capabilities()["max dimensions"] == 32
    assert xp.arange(4, dtype="bf16", layout="A8a").storage.size == 16
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.01")


def test_einops():
    a = np.arange(2 * 6 * 4 * 4, dtype=np.float32).reshape(2, 6, 4, 4)

    def run(x):
        ops = einops.array_api
        packed, shapes = ops.pack([x, x[:, 0]], "n * h w")
        return [
            ops.rearrange(x, "n (a b) h w -> n a (h b) w", a=2),
            ops.reduce(x, "n c (h 2) (w 2) -> n c h w", "max"),
            ops.repeat(x, "n c h w -> n c h (w 3)"),
            *ops.unpack(packed, shapes, "n * h w"),
        ]

    for result, expected in zip(run(dirty(a, "aBcd4b")), run(a), strict=True):
        assert isinstance(result, nl.Array)
        oracle.assert_same_bits(result, expected)


def test_small_arrays_load_nothing_heavy():
    code = (
        "import sys, ndlayout as nl; x = nl.ones(8); (x + x).sum(); "
        "assert not {'llvmlite', 'ml_dtypes', 'numpy.ma', 'numpy.fft'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""Packed functions, with real C++ on the other side."""

import contextlib
import enum
import gc
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import ndlayout as nl
from examples import native_kernel
from tests.support import generate, oracle
from tests.support.arrays import dirty, disguised
from tests.support.lifetimes import assert_no_growth, survives
from tests.support.peers import require_tool
from tests.support.process import run_python

A = np.arange(30, dtype=np.int32).reshape(3, 10)
echo = nl.ffi.get("ndlayout.echo")


class Custom(ValueError):
    pass


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    require_tool("c++")
    return native_kernel.build(
        Path(__file__).with_name("kernels.cc"), tmp_path_factory.mktemp("so")
    )


def test_the_example(capsys):
    require_tool("c++")
    native_kernel.main()
    assert "aBcd4b" in capsys.readouterr().out


def test_values_come_back_with_their_types():
    values = [
        None,
        True,
        2**63 - 1,
        -(2**63),
        2**64 - 1,
        -0.0,
        "",
        "né\0" * 9,
        b"\0\xff" * 9,
        (),
        {},
    ]
    values += [{"a": [1, (0.5, None)], (1, "b"): {2: b"c"}, None: [[]], 2.5: 2**70}]
    for value in values:
        assert repr(echo(value)) == repr(nl.ffi.unbox(nl.ffi.box(value))) == repr(value)
    assert echo([enum.Enum("Tag", {"a": "nhwc"}, type=str).a]) == ["nhwc"]
    scalars = np.int64(2**53 + 1), np.bool_(True), np.float16(0.5), oracle.BFLOAT16.type(3)
    assert repr(echo(scalars)) == repr((2**53 + 1, True, 0.5, 3.0))


def test_containers_as_native_code_sees_them(native):
    assert native.length([1, 2, 3]) == native.length((1, 2, 3)) == 3
    for key in "a long key" * 3, 7, b"bytes", 0.5, 2**70:
        assert native.look_up({key: 1, "other": 2}, pickle.loads(pickle.dumps(key))) == 1


def test_functions_and_arrays_travel_inside_containers():
    x = dirty(A, "aB4b")
    function, back = echo({"items": [lambda n: (n, n), x]})["items"]
    assert function([1]) == ([1], [1])
    assert back.layout == x.layout and back.storage.ctypes.data == x.storage.ctypes.data


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e5m2", "complex64"])
def test_arrays_come_back_on_the_same_memory(dtype):
    x = nl.asarray(A).to(dtype=dtype)
    frozen = x.broadcast_to((2, 3, 10))
    for array in x, x[::-1], x[0, 0], x[:0], x.to("ncnn:pack4"), x.to("aB4b")[:, 7:1:-2], frozen:
        back = echo(array)
        oracle.assert_same_bits(back, array)
        assert back.layout.same_mapping(array.layout) and back.layout.format == array.layout.format
        assert not array.size or back.storage.ctypes.data == array.storage.ctypes.data
        assert back.storage.flags.writeable == (array is not frozen)


def test_only_a_writable_strided_array_passes_for_a_tensor(native):
    x = nl.asarray(A.copy())
    raw = native.first_stride.__tvm_ffi_object__()
    assert [call(v) for call in (native.first_stride, raw) for v in (x, x.T)] == [10, 1] * 2
    for other in x.to("aB4b"), x.broadcast_to(x.shape), x[::-1]:
        for call in native.first_stride, raw:
            with pytest.raises(TypeError, match=r"ndlayout\.Array"):
                call(other)
        assert np.shares_memory(nl.asarray(tvm_ffi.get_global_func("ndlayout.echo")(other)), other)


def test_the_header_views_any_layout(native):
    rng = np.random.default_rng(0)
    for _ in range(30):
        logical = generate.values(rng, generate.shape(rng, 2, most=100), np.int32)
        x = nl.asarray(logical).to(generate.tag(rng, 2))[::-1] if rng.random() < 0.5 else None
        x = disguised(rng, logical) if x is None else x[::-1]
        x = x.copy() if x.storage.ctypes.data % 4 else x
        assert [native.read(x, *index) for index in np.ndindex(x.shape)] == logical.ravel().tolist()
        native.write(x, 0, 0, 5)
        assert x.item(0) == 5


def test_the_header_refuses(native):
    x = nl.asarray(A).to("aB4b")
    for call, error, words in [
        (lambda: native.write(x.broadcast_to(x.shape), 0, 0, 1), ValueError, "read-only"),
        (lambda: native.read(x.astype("float32"), 0, 0), TypeError, "int32, but got float32"),
        (lambda: native.read(x, 0, 10), IndexError, "index 10"),
        (lambda: native.read(x[None], 0, 0), IndexError, "2 indices"),
        (lambda: native.read("text", 0, 0), TypeError, "expected an array"),
        (lambda: native.read(x, "text", 0), TypeError, "argument #1"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_native_code_uses_our_engine(native):
    result = native.unblocked(dirty(A, "aB4b"))
    assert result.layout.order == "F"
    oracle.assert_same_bits(result, A.astype(np.float32))
    target = nl.zeros(A.shape, layout="Ab2a")
    nl.ffi.get("ndlayout.copyto")(target, A)
    assert target.tolist() == A.tolist() and nl.ffi.get("ndlayout.nop")(1, target) is None
    with pytest.raises(ValueError, match="read-only"):  # it would write to a copy
        nl.ffi.get("ndlayout.copyto")(A.astype(">i4"), A)
    with pytest.raises(nl.LayoutError, match="nchw"):
        nl.ffi.get("ndlayout.convert")(A, "nchw")


def test_native_code_keeps_an_array_alive(native):
    for layout in "C", "A8a":
        survives(
            lambda layout=layout: native.swap_kept(nl.full(48, 7.0, layout=layout)),
            lambda _: native.swap_kept(None),
            lambda: nl.zeros(48),
        )


def test_the_registry():
    @nl.ffi.register("tests.twice")
    def twice(value):
        return value * 2

    assert twice(2) == 4 and nl.ffi.get("tests.twice")([1]) == [1, 1]
    assert "tests.twice" in nl.ffi.names()
    with pytest.raises(ValueError, match="override=True"):
        nl.ffi.register("tests.twice")(abs)
    nl.ffi.register("tests.twice", override=True)(abs)
    assert nl.ffi.get("tests.twice")(-1) == 1
    with pytest.raises(KeyError, match=r"nearest are tests\.twice"):
        nl.ffi.get("tests.twyce")
    with pytest.raises(TypeError, match="string"):
        nl.ffi.register(twice)


@pytest.mark.parametrize("kind", [Custom, KeyboardInterrupt, SystemExit, StopIteration])
def test_an_exception_arrives_as_the_same_object(native, kind):
    exception = kind("why")

    def fail(_):
        raise exception from KeyError("cause")

    for call in native.call, native.call_on_a_thread:
        with pytest.raises(kind) as caught:
            call(lambda value: native.call(fail, value), 1)
        assert caught.value is exception and isinstance(exception.__cause__, KeyError)
    assert "fail" in [frame.name for frame in traceback.extract_tb(exception.__traceback__)]
    assert pickle.loads(pickle.dumps(exception)).args == ("why",) and not vars(exception)
    assert native.swallow(fail, 1) == ("ValueError" if kind is Custom else "RuntimeError")


def test_failures_hold_no_references(native):
    x = nl.zeros(3, layout="A4a")

    def fail(value):
        raise Custom

    def calls():
        for call in lambda: native.call(fail, x), lambda: native.first_stride(x):
            try:  # noqa: SIM105
                call()
            except (Custom, TypeError):
                pass
        native.swallow(fail, x)

    gc.disable()
    try:
        calls()
        before = sys.getrefcount(x), sys.getrefcount(x._owner)
        for _ in range(300):
            calls()
        assert (sys.getrefcount(x), sys.getrefcount(x._owner)) == before
    finally:
        gc.enable()


def test_no_leaks():
    x, y, nop = nl.zeros(3, layout="A4a"), nl.zeros(3), nl.ffi.get("ndlayout.nop")
    assert_no_growth(lambda: (nop(x, y), echo(["a long text" * 3, y])), x, y, y._owner)


def test_failing_callbacks_leak_nothing():
    """TVM FFI walks the native stack for each error, which on Windows also lists every DLL.

    So there are few errors, and each is so large that its leak would show.
    """

    def fail(y):
        raise ZeroDivisionError("long" * 100_000)

    def failing():
        with contextlib.suppress(ZeroDivisionError):
            callback(y)

    y, callback = nl.zeros(3), nl.ffi.unbox(nl.ffi.box(fail))
    assert_no_growth(failing, y, y._owner, fail, count=10)


def test_what_cannot_be_passed():
    loop, deep = [], []
    loop.append({"again": loop})
    for _ in range(199):
        deep = [deep]
    assert echo(deep) == deep
    for value, error, words in [
        (loop, ValueError, "holds itself"),
        ([deep], ValueError, "200"),
        ({1, 2}, TypeError, "set"),
        ([1j], TypeError, "complex"),
    ]:
        with pytest.raises(error, match=words):
            echo(value)


def test_a_forged_handle_is_refused():
    real = nl.ffi.box(nl.zeros(6, layout="A4a"))
    fields = {name: getattr(real, name) for name in type(real).__annotations__}
    for change in {"base": 100}, {"digits": (8, 0, 1)}, {"shape": (99,)}:
        with pytest.raises(nl.LayoutError):
            nl.ffi.unbox(type(real)(**fields | change))


def test_libraries_that_do_not_load(tmp_path, native):
    (tmp_path / "text.so").write_text("no code")
    for name in "text.so", "absent.so":
        with pytest.raises(OSError, match=name):
            nl.ffi.load(tmp_path / name)
    with pytest.raises(AttributeError, match="absent"):
        native.absent()


def test_without_the_package_the_error_says_how_to_get_it():
    printed = run_python(
        """
        import sys
        sys.modules["tvm_ffi"] = None
        try:
            nl.ffi
        except ImportError as error:
            print(error)
        """
    )
    assert "pip install 'ndlayout[ffi]'" in printed

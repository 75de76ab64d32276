"""Exchange with the real ncnn."""

import ncnn
import numpy as np
import pytest

import ndlayout as nl
from tests.support import oracle
from tests.support.arrays import assert_holds, dirty
from tests.support.guard import guarded
from tests.support.lifetimes import assert_no_growth, survives
from tests.support.process import run_python

INNER = [(), (3,), (3, 5), (2, 3, 3)]


def values(shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def repacked(mat, pack):
    result = ncnn.Mat()
    ncnn.convert_packing(mat, result, pack)
    assert result.elempack == pack
    return result


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float32", "int32"])
@pytest.mark.parametrize("pack", [1, 4, 8, 16])
@pytest.mark.parametrize("inner", INNER, ids=str)
def test_both_ways_agree_with_ncnns_own_packing(inner, pack, dtype):
    logical = values((3 * pack, *inner), dtype)
    plain = ncnn.Mat(logical.shape[::-1], elemsize=logical.itemsize)
    plain.numpy().view(dtype)[...] = logical
    x = nl.ncnn.from_mat(repacked(plain, pack), dtype)
    oracle.assert_same_bits(x, logical)
    assert x.layout == nl.Layout(f"ncnn:pack{pack}", logical.shape, dtype)

    mat = nl.ncnn.to_mat(dirty(logical, "abcd"[: logical.ndim][::-1]), pack, batch=False)
    assert (mat.elempack, mat.refcount) == (pack, 1)
    oracle.assert_same_bits(repacked(mat, 1).numpy().view(dtype), logical)
    assert_holds(nl.ncnn.from_mat(mat, dtype), logical)
    assert nl.ncnn.to_mat(x).elempack == pack


def test_a_mat_is_shared():
    mat = ncnn.Mat((3, 3, 2))
    x = nl.asarray(mat)
    x[...] = np.arange(18).reshape(2, 3, 3)
    assert x.layout.strides == (12, 3, 1) and mat.numpy()[1, 0, 0] == 9
    assert nl.asarray(mat.channel(1)).tolist() == x[1].tolist()


@pytest.mark.parametrize("take", [nl.asarray, nl.ncnn.from_mat])
def test_a_mat_that_does_not_own_its_memory_is_copied(take):
    logical = values((3, 4, 5))
    a, whole = logical.copy(), nl.ncnn.to_mat(logical)
    arrays = take(ncnn.Mat(a)), take(whole.channel(1))
    a[...] = whole.numpy()[...] = -1  # as whoever gets their memory next may do
    for x, expected in zip(arrays, (logical, logical[1])):
        assert np.array_equal(x, expected)
        with pytest.raises(ValueError, match="read-only"):
            x[...] = 0
    with pytest.raises(BufferError, match=r"does not own .* the whole Mat"):
        nl.asarray(whole.channel(1), copy=False)
    nl.asarray(whole.channel(1), copy=True)[...] = 0
    assert (whole.numpy() == -1).all()


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4), (4, 4, 4, 4)])
def test_the_batch_is_kept_where_it_is_known_and_never_guessed(shape):
    logical = values(shape)
    x = nl.asarray(nl.ncnn.to_mat(logical, batch=True))
    formatted, borrowed = nl.asarray(logical).to("ncnn:batch"), ncnn.Mat(logical, batch_index=0)
    for batch in x[1:], x[::-1], x[..., :2], formatted, nl.asarray(borrowed)[:2]:
        mat = nl.ncnn.to_mat(batch)
        assert (mat.n, mat.dims) == (len(batch), len(shape) - 1)
        assert np.array_equal(mat.batch(1).numpy(), batch[1])
    with pytest.raises(nl.LayoutError, match="batch=True"):
        nl.ncnn.to_mat(x.T)


def test_a_mat_of_four_axes_stays_one():
    x = nl.asarray(nl.ncnn.to_mat(values((4, 4, 4, 4)), batch=False))
    mat = nl.ncnn.to_mat(x[1:])
    assert (mat.n, mat.dims, mat.c) == (1, 4, 3)
    with pytest.raises(nl.LayoutError, match="batch=True"):
        nl.ncnn.to_mat(x.T)


@pytest.mark.parametrize("shape", [(5,), (3, 3), (2, 3, 3), (3, 1, 3, 3)])
def test_a_mat_over_an_ndarray_has_its_steps_and_no_more_memory(shape):
    a = guarded(4 * int(np.prod(shape)), at_end=True).view(np.float32).reshape(shape)
    a[...] = values(shape)
    x = nl.asarray(ncnn.Mat(a))
    assert x.storage.tobytes() == a.tobytes() and x.tolist() == a.tolist()


@pytest.mark.parametrize("pack", [1, 4])
@pytest.mark.parametrize("inner", INNER, ids=str)
def test_batches(inner, pack):
    logical = values((3, 8, *inner))
    oracle.assert_same_bits(nl.asarray(ncnn.Mat(logical, batch_index=0)), logical)
    mat = nl.ncnn.to_mat(logical, pack, batch=True)
    for n in range(3):
        oracle.assert_same_bits(repacked(mat.batch(n), 1).numpy(), logical[n])
    assert_holds(nl.asarray(mat), logical)
    again = nl.ncnn.to_mat(nl.asarray(mat))
    assert (again.n, again.dims, again.elempack) == (3, len(inner) + 1, pack)
    single = nl.ncnn.to_mat(logical[:1], pack, batch=True)
    oracle.assert_same_bits(nl.asarray(single), logical[0])


def test_the_caller_names_the_dtype():
    mat = nl.ncnn.to_mat(np.array([0x3F80], np.uint16))
    assert [nl.ncnn.from_mat(mat, d).item() for d in ("bfloat16", "float16")] == [1, 1.875]
    assert nl.asarray(mat, dtype="bfloat16").item() == 1
    with pytest.raises(TypeError, match="no dtype"):
        nl.asarray(mat)
    with pytest.raises(TypeError, match="2-byte"):
        nl.ncnn.from_mat(mat, "float32")
    assert nl.asarray(nl.ncnn.to_mat([1.5], dtype="float32"), dtype="int32").item() == 1


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((6, 2, 2), {"elempack": 4}, r"does not divide the 6.*\(1,\)"),
        ((6, 2, 2), {"elempack": 3}, "one of"),
        ((1, 4, 2, 2), {}, "batch=True"),
        ((), {}, "1 to 4 axes"),
        ((4, 0), {}, "empty"),
        ((4,), {"batch": True}, "1 to 4 axes"),
    ],
)
def test_what_a_mat_cannot_hold(shape, options, words):
    with pytest.raises(nl.LayoutError, match=words):
        nl.ncnn.to_mat(np.zeros(shape, np.float32), **options)


def test_lifetimes():
    def overwrite():
        return nl.ncnn.to_mat(np.zeros((4, 4, 4), np.float32))

    def released():
        mat = nl.ncnn.to_mat(nl.full((4, 4, 4), 7, dtype="float32"), 4)
        x = nl.asarray(mat)[1:]
        mat.release()
        return x

    survives(lambda: nl.ncnn.to_mat(nl.full((3, 4, 4), 7, dtype="f4")), ncnn.Mat.numpy, overwrite)
    survives(released, np.array, overwrite)


def test_no_leaks(engine):
    a = values((2, 4, 3, 3))
    mat = nl.ncnn.to_mat(a, 4, batch=True)
    assert_no_growth(lambda: nl.ncnn.from_mat(mat), mat)
    assert_no_growth(lambda: nl.ncnn.to_mat(a[0], 4), a)
    assert mat.refcount == 1


def test_a_net_runs_on_our_packed_input_and_we_read_its_packed_output(tmp_path):
    """Its first layer works in place, which crashes on a Mat that does not own its memory."""
    (tmp_path / "net.param").write_text(
        "7767517\n3 3\nInput in 0 1 in\nReLU relu 1 1 in positive\n"
        "Convolution conv 1 1 positive out 0=32 1=1 6=512\n"
    )
    folder = tmp_path.as_posix()
    printed = run_python(
        f"""
        import gc, ncnn
        rng = np.random.default_rng(0)
        image, weights = (rng.integers(-4, 5, s).astype("f4") for s in [(16, 5, 7), (32, 16)])
        open("{folder}/net.bin", "wb").write(bytes(4) + weights.tobytes())
        for pack in 1, 4, 8, 16:
            net = ncnn.Net()
            net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
            assert not net.load_param("{folder}/net.param") + net.load_model("{folder}/net.bin")
            extractor, given = net.create_extractor(), nl.ncnn.to_mat(image, pack)
            extractor.input("in", given)
            status, mat = extractor.extract("out", type=1)
            result, packed = nl.asarray(mat), mat.elempack > 1
            del extractor, mat, net, given
            gc.collect()
            others = [nl.ncnn.to_mat(np.zeros((32, 5, 7), "f4")) for _ in range(20)]
            print(packed and np.array_equal(result, np.tensordot(weights, image.clip(0), 1)))
        """
    )
    assert printed.split() == ["True"] * 4


def test_inputs_that_crash_ncnns_own_binding():
    printed = run_python(
        """
        import ncnn
        a = np.arange(24, dtype="f4").reshape(4, 2, 3)
        mat, x = nl.ncnn.to_mat(a, 4), nl.zeros(a.shape, dtype="f4")
        x[...] = mat
        for result in x, x * 0 + mat, nl.asarray([mat])[0], nl.sort(mat), nl.fuse(abs)(mat):
            print(np.array_equal(result, a))
        print(nl.asarray(nl.ncnn.to_mat(a.T[::-1])).tolist() == a.T[::-1].tolist())
        print(nl.asarray(ncnn.Mat()).shape == (0,))
        for call in lambda: nl.ncnn.to_mat(a.astype("f8")), lambda: nl.from_physical(mat, "C"):
            try:
                call()
            except TypeError:
                print(True)
        """
    )
    assert printed.split() == ["True"] * 9

"""Each operation, cast and quantisation on a GPU, over the values where they are hard."""

import itertools

import numpy as np
import pytest

import ndlayout as nl
from tests.support import generate, oracle
from tests.support.accuracy import FUNCTIONS, any_bits, arguments, power_arguments, specials, ulps
from tests.support.arrays import assert_holds
from tests.support.generate import SEEDS, choice
from tests.support.gpu import REAL, fetched

pytestmark = pytest.mark.usefixtures("gpu", "quiet_oracle")

EVERY = 1 if REAL else 7  # the simulator is slow


def sample(values):
    """The special values come last, and all stay."""
    return np.concatenate([values[::EVERY], values[-800:]])


def on_gpu(values):
    return nl.asarray(values, device="cuda")


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_functions_are_within_4_ulp(dtype):
    x = sample(arguments(dtype))
    errors = {ufunc.__name__: ulps(ufunc, x, device="cuda").max() for ufunc in FUNCTIONS}
    errors["power"] = ulps(np.power, *map(sample, power_arguments(dtype)), device="cuda").max()
    assert max(errors.values()) <= 4, errors


def test_the_doubles_that_come_closest_to_a_quarter_turn():
    x = np.array([6381956970095103 * 2.0**797, 1e22, 5.319372648326541e255, 2.0**1023, 2.0**20])
    for ufunc in np.sin, np.cos:
        assert ulps(ufunc, np.concatenate([x, -x]), device="cuda").max() <= 4


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_arithmetic_has_numpys_bits(dtype):
    """Nothing is flushed, a product is rounded before it is added, and remainders are exact."""

    def function(x, y):
        exact = x + y, x - y, x * y, x / y, x * y + x, np.sqrt(x), np.fmod(x, y), x % y, x // y
        return *exact, x < y, np.rint(x), np.floor(x), np.isnan(x * y)

    rng = np.random.default_rng(0)
    pairs = [
        any_bits(rng, dtype, 4000).reshape(2, -1),
        rng.standard_normal((2, 1000)).astype(dtype),
        np.array(list(itertools.product(specials(dtype), repeat=2))).T.astype(dtype),
    ]
    x, y = np.concatenate(pairs, axis=1)
    for result, expected in zip(nl.fuse(function)(on_gpu(x), on_gpu(y)), function(x, y)):
        assert_holds(fetched(result), expected)


@pytest.mark.parametrize("dtype", [*oracle.COMPILED, *oracle.FLOAT8], ids=str)
def test_casts_have_the_cpus_bits(jit, dtype):
    rng, targets = np.random.default_rng(0), [*oracle.COMPILED, *oracle.FLOAT8]
    x = np.concatenate([generate.values(rng, (1000,), dtype), any_bits(rng, dtype, 1000)])
    x = x.view("u1") > 100 if dtype.kind == "b" else x
    casts = nl.fuse(lambda x: [x.astype(to) for to in targets])
    for ours, cpus in zip(casts(on_gpu(x)), casts(x)):
        oracle.assert_same_bits(fetched(ours), np.asarray(cpus))


def _parameters(rng, shape, dtype):
    axis, kind = int(rng.integers(len(shape))), rng.integers(3)
    options = [{}, {"axis": axis}, {"axis": axis, "block_size": int(choice(rng, [2, 8, 32]))}][kind]
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // options.get("block_size", 1))
    own = [(), shape[axis], blocks][kind]
    zero_point = np.zeros(own) if "float" in dtype else rng.integers(0, 5, own)
    return [rng.uniform(0.01, 0.3, own).astype("f4"), zero_point.astype(dtype)], options


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "float8_e4m3fn"])
def test_quantising_has_the_cpus_bits(either_order, dtype, seed):
    rng = np.random.default_rng([seed, either_order, len(dtype)])
    shape = tuple(rng.integers(1, 40, rng.integers(1, 4)).tolist())
    x = nl.asarray(rng.normal(0, 3, shape).astype("f4")).to(generate.tag(rng, len(shape)))
    given, options = _parameters(rng, shape, dtype)
    there = [on_gpu(own) for own in given] if rng.integers(2) else given
    options["layout"] = generate.tag(rng, len(shape))
    codes = nl.quantize(x, *given, dtype=dtype, **options)
    ours = nl.quantize(x.to_device("cuda"), *there, dtype=dtype, **options)
    assert fetched(ours).storage.tobytes() == codes.storage.tobytes()
    options["layout"] = generate.tag(rng, len(shape))
    floats = np.asarray(nl.dequantize(codes, *given, **options))
    assert_holds(fetched(nl.dequantize(ours, *there, **options)), floats)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_4_bit_views_keep_their_neighbours(either_order, seed):
    rng = np.random.default_rng([seed, either_order])
    shape = generate.shape(rng, most=3000)
    host = nl.asarray(rng.integers(-8, 8, shape)).to(generate.tag(rng, len(shape)), "int4")
    x, key = host.to_device("cuda"), generate.key(rng, shape)
    given = nl.asarray(rng.integers(-8, 8, host[key].shape)).astype(choice(rng, ["int4", "i1"]))
    host[key], x[key] = given, given.to_device("cuda")
    assert fetched(x).storage.tobytes() == host.storage.tobytes()
    assert np.array_equal(x[key].astype("f4").to_device("cpu"), given.astype("f4"))


@pytest.mark.parametrize(("pixel", "shape"), [("bgr", (30, 46, 3)), ("nv12", (45, 46))])
def test_frames_that_need_no_resize(jit, pixel, shape):
    frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    options = {"pixel": pixel, "mean": (0.4, 0.5, 0.6), "std": 0.25, "layout": "nChw4c"}
    for geometry in {}, {"size": (46, 46), "fit": "letterbox"}:
        tensor = nl.image.to_tensor(frame, **options, **geometry)
        ours = nl.image.to_tensor(on_gpu(frame), **options, **geometry)
        assert_holds(fetched(ours), np.asarray(tensor))
    pixels = nl.image.from_tensor(ours, out=nl.empty((1, 46, 46, 3), dtype="u1", device="cuda"))
    assert_holds(fetched(pixels), nl.image.from_tensor(tensor))
    with pytest.raises(TypeError, match=r"resampling an image .* no GPU kernel"):
        nl.image.to_tensor(on_gpu(frame), pixel=pixel, size=(20, 20))


@pytest.mark.parametrize("layout", ["nhwc", "nChw4c"])
def test_arranging_and_activations(layout):
    values = np.random.default_rng(0).standard_normal((2, 6, 4, 5), np.float32)
    x, widths = on_gpu(values).to(layout), ((0, 0), (1, 2), (2, 1), (0, 3))
    for mode in "constant", "edge", "reflect", "symmetric", "wrap":
        assert_holds(fetched(nl.pad(x, widths, mode)), np.pad(values, widths, mode))
    assert_holds(fetched(nl.roll(x, (1, 2), (1, 3))), np.roll(values, (1, 2), (1, 3)))
    assert_holds(fetched(nl.tile(x, (2, 2))), np.tile(values, (2, 2)))
    assert_holds(fetched(nl.repeat(x, 2, 3)), np.repeat(values, 2, 3))
    for function in nl.sigmoid, nl.erf:
        np.testing.assert_allclose(fetched(function(x)), function(values), 1e-6)

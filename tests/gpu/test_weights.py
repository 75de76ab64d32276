"""Every scheme decodes on a GPU to the bits that it has on the CPU."""

import copy
import pickle

import numpy as np
import pytest

import ndlayout as nl
from ndlayout.weights import encode, wrap
from ndlayout.weights._encoded import overwrite
from ndlayout.weights._ggml import BLOCKS
from ndlayout.weights._schemes import _FAMILIES
from tests.support import oracle
from tests.support.weights import OTHERS

pytestmark = pytest.mark.usefixtures("gpu", "quiet_oracle")

SHAPE = 32, 512
SCHEMES = [
    *_FAMILIES,
    *list(OTHERS)[1:3],
    *("gptq:bits=3,group=32", "awq:bits=5", "compressed-tensors:sym=0", "mlx:bits=6"),
    *("onnx:MatMulNBits,bits=2", "nvfp4:tiled=1", "fp8:block=128x128", "int8:block=1x32"),
]


def back(x):
    assert x.device == "cuda:0"
    return np.asarray(x.to_device("cpu"))


def random_weight(scheme, shape=SHAPE):
    """GGUF's blocks have any bytes, and GPTQ's groups are shuffled."""
    rng = np.random.default_rng(0)
    if block := BLOCKS.get(scheme.removeprefix("gguf:")):
        nbytes = shape[-1] // block.size * block.record.itemsize
        return wrap(scheme, {"data": rng.integers(0, 256, (*shape[:-1], nbytes), "u1")}, shape)
    tensors = encode(rng.standard_normal(shape).astype("f2"), scheme).tensors
    if "group=32" in scheme and "g_idx" in tensors:
        rng.shuffle(tensors["g_idx"])
    return wrap(scheme, tensors, shape)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_whole_and_by_rows(scheme):
    host = random_weight(scheme)
    weight, values, ids = (
        host.to_device("cuda"),
        np.asarray(host.decode()),
        [[31, 0, -2], [7, 7, 9]],
    )
    assert (weight.device, weight.nbytes, weight.scheme) == ("cuda:0", host.nbytes, host.scheme)
    oracle.assert_same_bits(back(weight.decode("bfloat16")), np.asarray(host.decode("bfloat16")))
    oracle.assert_same_bits(back(weight[nl.asarray(ids, device="cuda")]), values[ids])
    oracle.assert_same_bits(back(weight[3:22]), values[3:22])


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("gguf:Q4_0", (3, 5, 64)),
        ("compressed-tensors:group=32,sym=0", (2, 12, 75)),
        ("onnx:MatMulNBits", (7, 70)),
        ("modelopt:int4,group=8", (6, 27)),
        ("awq:group=16", (24, 33)),
        ("bnb:nf4", (7, 9)),
    ],
)
def test_stacks_ragged_shapes_and_every_kind_of_key(scheme, shape):
    host = random_weight(scheme, shape)
    weight, values = host.to_device("cuda"), np.asarray(host.decode())
    oracle.assert_same_bits(back(weight.decode(layout="F")), values)
    for key in 1, -1, [1, 0], [], np.arange(len(host)) > 0, np.s_[::-1], np.s_[[1, 0], 2:], (0, 1):
        oracle.assert_same_bits(back(weight[key]), values[key], key)
    for ids in np.array([[1], [0]]), np.array(-1), np.empty(0, "i4"):
        oracle.assert_same_bits(back(weight[nl.asarray(ids, device="cuda")]), values[ids], ids)


@pytest.mark.parametrize("scheme", ["gguf:Q4_K", "gptq:group=32", "bnb:nf4"])
def test_it_shares_tensors_that_are_there_already_and_comes_back(scheme):
    host = random_weight(scheme)
    tensors = {name: nl.asarray(tensor, device="cuda") for name, tensor in host.tensors.items()}
    weight = wrap(scheme, tensors, SHAPE)
    assert weight.to_device("cuda:0") is weight and "cuda:0" in repr(weight)
    assert all(weight.tensors[name] is tensor for name, tensor in tensors.items())
    oracle.assert_same_bits(weight.to_device("cpu").decode(), np.asarray(host.decode()))
    oracle.assert_same_bits(back(copy.deepcopy(weight).decode()), np.asarray(host.decode()))
    codes = max(tensors, key=lambda name: tensors[name].nbytes)
    tensors[codes][...] = host.tensors[codes][...] = 17
    oracle.assert_same_bits(back(weight.decode()), np.asarray(host.decode()))


def test_between_gpus_and_within_a_fused_function(simulator):
    host = random_weight("gptq")
    weight = host.to_device("cuda").to_device("cuda:1")
    assert np.array_equal(weight.decode().to_device("cpu"), host.decode())
    function = nl.fuse(lambda w, ids: (w.decode() * 2, w[ids] + 1))
    results = function(host.to_device("cuda"), nl.asarray([5, 2], device="cuda"))
    for result, expected in zip(results, function(host, np.array([5, 2]))):
        assert np.array_equal(back(result), expected)


def test_refusals(tmp_path):
    host = random_weight("gptq")
    weight = host.to_device("cuda")
    for call in (
        lambda: weight.to("awq"),
        lambda: host[nl.asarray([1], device="cuda")],
        lambda: pickle.dumps(weight),
        lambda: encode(host.decode(), like=weight),
        lambda: encode(weight.decode(), "gptq"),
        lambda: nl.save(tmp_path / "w.safetensors", {"w": weight}),
        lambda: weight[nl.ones(32, dtype=bool, device="cuda")],
    ):
        with pytest.raises(TypeError, match=r"to_device\('cpu'\)"):
            call()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"to_device\('cuda'\)"):
        host.to("cuda")
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        wrap("gptq", host.tensors | {"scales": weight.tensors["scales"]}, SHAPE)
    with pytest.raises(IndexError, match="32"):
        weight[[32]]
    with pytest.raises(IndexError, match="index 32 is out of bounds"):
        weight[nl.asarray([32], device="cuda")].tolist()


def test_overwriting_reaches_the_fields_that_are_copies():
    first = random_weight("gptq:bits=3,group=32")
    second = encode(-np.asarray(first.decode()), like=first)
    weight = first.to_device("cuda")
    assert overwrite(weight, second.to_device("cuda"))
    assert not overwrite(weight, encode(first.decode(), first.scheme).to_device("cuda"))
    oracle.assert_same_bits(back(weight.decode()), np.asarray(second.decode()))

"""What is written without a chosen layout means the same to other libraries."""

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch

import ndlayout as nl
from tests.support.command import run

pytestmark = pytest.mark.usefixtures("in_own_folder")

BASE = np.arange(120, dtype="f4").reshape(2, 5, 3, 4)
ARRAYS = {
    "transposed": BASE.T,
    "permuted": BASE.transpose(0, 2, 3, 1),
    "cropped": BASE[:, ::-2, 1:].swapaxes(1, 2),
    "swapped": BASE.T.astype(">f4"),
    "large": np.arange(300_000, dtype="f4").reshape(500, 600).T,
}


def assert_all_read(path, expected):
    for load in safetensors.numpy.load_file, huggingface_hub.load_state_dict_from_file, nl.load:
        loaded = load(path)
        assert loaded.keys() == expected.keys()
        assert all(np.array_equal(loaded[name], expected[name]) for name in expected)


def test_ndarrays_and_tensors_are_saved_in_c_order():
    given = ARRAYS | {"tensor": torch.tensor(BASE).to(memory_format=torch.channels_last)}
    nl.save("a.safetensors", given)
    assert_all_read("a.safetensors", given)
    nl.save("a.bin", BASE.T)
    assert np.fromfile("a.bin", "f4").tobytes() == BASE.T.tobytes()


def test_numpys_files_are_converted_to_c_order_unless_a_layout_is_given():
    np.savez("a.npz", **ARRAYS)
    run("convert a.npz a.safetensors --only large --dtype f64")
    assert_all_read("a.safetensors", ARRAYS)
    np.save("a.npy", BASE.T)
    run("convert a.npy a.safetensors")
    assert np.array_equal(safetensors.numpy.load_file("a.safetensors")["array"], BASE.T)
    run("convert a.npy a.bin")
    run("compare a.npy a.bin")
    run("convert a.npy a.safetensors --to F")
    assert np.array_equal(safetensors.numpy.load_file("a.safetensors")["array"], BASE)


def test_an_order_that_nobody_asked_for_is_not_saved():
    x = nl.asarray(BASE)
    np.save("f.npy", BASE.T)
    np.savez("f.npz", w=BASE.T)
    turned = [x.T, x.to("nchw").T, x.T + 0, x.T.copy(), x.T.astype("f8"), nl.asarray(BASE.T)]
    turned += [nl.load("f.npy"), nl.load("f.npy", mmap=True), nl.load("f.npz")["w"]]
    for array in turned:
        nl.save("a.safetensors", {"w": array, "v": x.transpose(0, 2, 3, 1)})
        assert_all_read("a.safetensors", {"w": BASE.T, "v": ARRAYS["permuted"]})
        nl.save("a.bin", array)
        assert np.array_equal(np.fromfile("a.bin", array.dtype), BASE.T.ravel())
        nl.save("a.npy", array)
        assert np.load("a.npy").flags.c_contiguous


def test_an_order_that_was_asked_for_is_saved():
    x, expected = nl.asarray(BASE).to("nhwc"), ARRAYS["permuted"]
    nl.save("first.safetensors", x)
    for array in x, x.copy(), x.astype("f8"), (x + 0).to("nhwc"), nl.load("first.safetensors"):
        nl.save("a.safetensors", {"w": array})
        assert np.array_equal(safetensors.numpy.load_file("a.safetensors")["w"], expected)
        nl.save("a.bin", array)
        assert np.array_equal(np.fromfile("a.bin", array.dtype), expected.ravel())
    with pytest.raises(ValueError, match=r"x.to\('C'\) or x.to\('acdb'\)"):
        nl.save("a.bin", x + 0)


def test_hugging_face_loads_a_sharded_model(tmp_path):
    weight, bias = BASE[0, 0].T, BASE[0, 0, 0]
    nl.save("model.safetensors.index.json", {"weight": weight, "bias": bias}, shard_size=1)
    huggingface_hub.load_torch_model(model := torch.nn.Linear(3, 4), tmp_path)
    assert (model.weight.tolist(), model.bias.tolist()) == (weight.tolist(), bias.tolist())


@pytest.mark.parametrize(
    ("metadata", "format"), [(None, "pt"), ({"by": "me"}, "pt"), ({"format": "mlx"}, "mlx")]
)
def test_a_converted_file_names_a_framework(metadata, format):
    safetensors.numpy.save_file({"w": BASE}, "a.safetensors", metadata)
    run("convert a.safetensors b.safetensors --dtype f16")
    assert_all_read("b.safetensors", {"w": BASE})
    with safetensors.safe_open("b.safetensors", "numpy") as file:
        assert file.metadata().items() >= ((metadata or {}) | {"format": format}).items()

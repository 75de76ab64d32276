"""Packed layers against dense ones. tests/gpu/test_linear.py has what also runs on a GPU."""

import copy
import gc
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ndlayout as nl
from ndlayout.torch._packed import Packed
from tests.support.layers import EXPERTS, IDS, assert_near, decoded, encoded, normal, stack_of, tied


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_embedding_gives_the_decoded_rows(dtype):
    layer = nl.torch.Embedding(weight := encoded()).to(dtype)
    for ids in IDS, IDS.int(), IDS.T, IDS[0, 1], IDS[:0]:
        torch.testing.assert_close(layer(ids), decoded(weight)[ids].to(dtype), rtol=0, atol=0)
    assert layer.weight.dtype == nl.torch.Embedding(weight, dtype=dtype)(IDS).dtype == dtype
    for index in 64, -1:
        with pytest.raises(IndexError, match=str(index)):
            layer(torch.tensor([0, index]))
    with pytest.raises(TypeError, match="int64"):
        layer(IDS.float())


def test_inputs_of_any_form():
    layer, x = nl.torch.Linear(weight := encoded()), normal(6, 512)
    negated = torch.complex(x, x).conj().imag[0, :1].expand(256)
    for each in x[:, ::2], x[:0, :256], x[1, 3:259], negated, x[:, :256].double():
        assert_near(layer(each), each @ decoded(weight).to(each.dtype).T)
    layer(x := normal(256))
    assert x.resize_(4096).shape == (4096,)
    with FlopCounterMode(display=False):
        assert_near(layer(x := normal(2, 256)), x @ decoded(weight).T)


def test_int8_activations_are_the_weights_own():
    weight, x = encoded(), normal(3, 256)
    expected = torch.from_dlpack(weight.linear(x, activations="int8"))
    assert torch.equal(nl.torch.Linear(weight, activations="int8")(x), expected)
    with pytest.raises(ValueError, match=r"'int4'.*'int8'"):
        nl.torch.Linear(weight, activations="int4")


def test_gradients_of_gradients_and_of_a_layer_that_is_gone():
    layer = nl.torch.Linear(weight := encoded((4, 32)), normal(4).double())
    x = normal(2, 32).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: layer(x).sin(), x)
    y, dense = layer(x), decoded(weight).double()
    layer.load_state_dict(nl.torch.Linear(encoded((4, 32), seed=1), normal(4)).state_dict())
    layer = weight = None
    gc.collect()
    y.sum().backward()
    assert_near(x.grad, dense.sum(0).expand(2, 32))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_that_would_lose_the_product_are_refused():
    layer, x = nl.torch.Linear(encoded()), normal(2, 256)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError):
        torch.vmap(layer)(x)
    for module, example in (layer, x), (tied(), IDS):
        with pytest.raises(TypeError, match="traced or exported"):
            torch.export.export(module, (example,))
        with pytest.raises(TypeError, match="traced or exported"):
            torch.jit.trace(module, example)


def test_a_tie_outlasts_casts_copies_and_loading():
    model, file = tied(), io.BytesIO()
    torch.save(model, file)
    loaded = tied(seed=1)
    loaded.load_state_dict(model.state_dict())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in copy.deepcopy(model).double().float(), unpickled, loaded:
        assert each[0].encoded is each[1].encoded is not model[0].encoded
        assert each[0].weight is each[1].weight
        assert torch.equal(each(IDS), model(IDS))
        with pytest.raises(RuntimeError, match="cannot have a gradient"):
            each.requires_grad_()


def test_the_second_format():
    stored = pickle.loads((Path(__file__).parents[1] / "data/layers-v2.pickle").read_bytes())
    embedding, head, adjusted, stack, subclass = stored
    assert embedding.encoded is head.encoded
    assert head(embedding(torch.tensor(0))).tolist() == pytest.approx([516128, -516128], 2**-12)
    assert adjusted.weight[:, :2].tolist() == [[-127 * 31, -127 * 30], [127 * 31, 127 * 30]]
    y = stack(torch.ones(1, 32), torch.tensor([1]))
    assert y[0].tolist() == pytest.approx([127 * 32, -127 * 32], 2**-12)
    assert isinstance(subclass, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
    assert torch.equal(subclass.weight, head.weight)


def test_the_weight_reads_as_its_values():
    layer = nl.torch.Linear(weight := encoded())
    dense, x = decoded(weight), normal(2, 256).requires_grad_()
    assert (layer.weight.shape, layer.weight.device) == (dense.shape, dense.device)
    for read in (
        torch.clone,
        copy.deepcopy,
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w.T[3:9].reshape(-1) + 1,
        lambda w: w.data.chunk(2)[1].double(),
        lambda w: torch.cat([w, w.detach()]),
        lambda w: torch.tensor(w[2].tolist()),
        lambda w: torch.autograd.grad(torch.nn.functional.linear(x, w).sum(), x)[0],
    ):
        assert torch.equal(read(layer.weight), read(dense))
    with pytest.raises((BufferError, RuntimeError)):
        nl.asarray(layer.weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.T[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: layer.weight.unbind()[1].add_(1),
        lambda layer: torch._foreach_zero_([layer.weight]),
        lambda layer: torch.ones(64, 256, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(64, 256)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(64, 256))),
        lambda layer: setattr(layer, "weight", nl.torch.Linear(encoded((2, 32))).weight),
        lambda layer: layer.reset_parameters(),
    ],
)
def test_writing_to_the_weight_is_refused(write):
    with pytest.raises(RuntimeError, match="packed weight cannot be written"):
        write(nl.torch.Linear(encoded()))


def test_a_dense_state_is_not_passed_over():
    with pytest.raises(RuntimeError, match="is dense"):
        tied().load_state_dict({"1.weight": torch.ones(64, 256)}, strict=False)


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: model.requires_grad_(),
        lambda model: model[0].weight.requires_grad_(),
        lambda model: setattr(model[1].weight, "requires_grad", True),
        lambda model: [setattr(p, "requires_grad", True) for p in model.half().parameters()],
        lambda model: torch.nn.Parameter(model[1].weight),
    ],
)
def test_asking_for_the_weights_gradient_is_refused(ask):
    with pytest.raises(RuntimeError, match="packed weight cannot have a gradient"):
        ask(tied().requires_grad_(False))


def test_a_parameter_is_no_packed_weight():
    with pytest.raises(TypeError, match="asks for a gradient"):
        nl.torch.Linear(torch.nn.Linear(32, 2).weight)


def test_adjustments_apply_to_the_product_the_values_and_the_state():
    weight, generator = encoded(), torch.Generator().manual_seed(0)
    inputs, outputs = (torch.randperm(n, generator=generator) for n in (256, 64))
    layer = nl.torch.Linear(weight, normal(64))
    layer._packed = Packed(
        weight, input_order=inputs, input_scales=normal(256), output_order=outputs
    )
    dense = torch.empty(64, 256)
    dense[:, inputs] = (decoded(weight) * normal(256))[outputs]
    assert torch.equal(layer.weight, dense)
    x = normal(2, 3, 256).requires_grad_()
    assert_near(y := copy.deepcopy(layer)(x), x @ dense.T + layer.bias)
    y.backward(gradient := normal(2, 3, 64))
    assert_near(x.grad, gradient @ dense)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*output_order"):
        nl.torch.Linear(weight, normal(64)).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_experts_in_one_stack_or_apart(dtype):
    whole, apart = encoded((3, 8, 64)), [encoded((16, 64), "gptq", seed) for seed in range(3)]
    dense = torch.cat([decoded(whole), torch.stack([*map(decoded, apart)])], 1).to(dtype)[EXPERTS]
    x, stack = normal(3, 1, 64).to(dtype).requires_grad_(), stack_of([whole], apart)
    assert_near(y := stack(x, EXPERTS), torch.einsum("ti,tkoi->tko", x[:, 0], dense))
    y.backward(gradient := normal(3, 2, 24).to(dtype))
    assert_near(x.grad[:, 0], torch.einsum("tko,tkoi->ti", gradient, dense))
    for part in [whole], apart:
        with pytest.raises(IndexError, match="3"):
            stack_of(part)(x, EXPERTS + 1)

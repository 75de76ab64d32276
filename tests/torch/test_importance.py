"""`importance` against mean squares that are computed directly."""

import numpy as np
import pytest
import torch
from torch import nn

import ndlayout as nl
from ndlayout.torch._packed import Packed
from tests.support.layers import encoded, normal


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.flat, self.pooled, self.idle = (nn.Linear(32, 4) for _ in range(4))

    def forward(self, x, attention_mask=None):
        assert not (self.training or torch.is_grad_enabled())
        return self.whole(input=x), self.flat(x.flatten(0, 1)), self.pooled(x[:, 0])


def assert_mean_squares(values, *inputs):
    rows = np.concatenate([x.detach().double().reshape(-1, x.shape[-1]) for x in inputs])
    np.testing.assert_allclose(values, np.square(rows).mean(0), rtol=1e-12, strict=True)


def test_every_token_of_every_kind_of_batch_counts_alike():
    model = nn.Sequential(nn.Linear(32, 8), nn.Dropout(), nn.Linear(8, 4)).half()
    xs = [300 * normal(n, 32, seed=n).half() for n in (1, 2, 5, 9)]  # their squares overflow
    squares = nl.torch.importance(model, iter([xs[0], (xs[1],), [xs[2]], {"input": xs[3]}]))
    assert list(squares) == ["0.weight", "2.weight"]
    assert_mean_squares(squares["0.weight"], *xs)
    assert_mean_squares(squares["2.weight"], *map(model[0], xs))
    with pytest.raises(ValueError, match="read-only"):
        squares["0.weight"][0] = 1


def test_padding_does_not_count():
    x, mask = normal(2, 3, 32), torch.tensor([[1, 1, 0], [1, 0, 0]])
    x[mask == 0] = torch.nan
    for batch in (x, mask), {"x": x, "attention_mask": mask}:
        squares = nl.torch.importance(Masked(), [batch, other := normal(2, 3, 32, seed=1)])
        assert list(squares) == ["whole.weight", "flat.weight", "pooled.weight"]
        assert_mean_squares(squares["whole.weight"], x[mask == 1], other)
        assert_mean_squares(squares["flat.weight"], x[mask == 1], other)
        assert_mean_squares(squares["pooled.weight"], x[:, 0], other[:, 0])


def test_tied_layers_have_the_inputs_of_both():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), normal(3, 32)
    model[1].weight = model[0].weight
    squares = nl.torch.importance(model, [x])
    for name in "0.weight", "1.weight":
        assert_mean_squares(squares[name], x, model[0](x))


def test_a_packed_layer_has_the_models_columns():
    layer, x = nl.torch.Linear(encoded()), normal(3, 256)
    order, scales = torch.arange(256).flip(0), normal(256)
    layer._packed = Packed(layer.encoded, input_order=order, input_scales=scales)
    assert_mean_squares(nl.torch.importance(layer, [x])["weight"], x)


@pytest.mark.parametrize(
    ("batches", "error", "words"),
    [
        ([], ValueError, "batches is empty"),
        ([torch.full((1, 1, 32), torch.nan)], ValueError, "input of whole.weight has NaN"),
        ([torch.ones(0, 1, 32)], ValueError, "no token reached"),
        ([torch.ones(1, 1, 5)], RuntimeError, "shapes"),
        (["text"], TypeError, "a batch is a str"),
        (torch.ones(1, 1, 32), TypeError, r"one Tensor.*\[batch\]"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, error, words):
    model = Masked()
    model.flat.eval()
    with pytest.raises(error, match=words):
        nl.torch.importance(model, batches)
    assert [module.training for module in model.modules()] == [True, True, False, True, True]
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_pack_encodes_with_it():
    model, x = Masked(), normal(2, 8, 32) * normal(32, seed=1).exp()
    squares, dense = nl.torch.importance(model, [x]), model.flat.weight.detach()
    with pytest.raises(ValueError, match=r"no 'idle.weight'.*skip="):
        nl.torch.pack(model, "gguf:Q4_0", importance=squares)
    with pytest.raises(TypeError, match="importance is a str"):
        nl.torch.pack(model, "gguf:Q4_0", importance="imatrix.gguf")
    nl.torch.pack(model, "gguf:Q4_0", importance=squares, skip="idle")
    weighted, plain = (
        nl.weights.encode(dense, "gguf:Q4_0", importance=each).decode().tolist()
        for each in (squares["flat.weight"], None)
    )
    assert model.flat.encoded.decode().tolist() == weighted != plain


def test_a_model_that_llama_cpp_lacks_is_saved_under_its_own_names(tmp_path):
    import gguf

    x = normal(2, 3, 32)
    nl.torch.importance(nn.Sequential(nn.Linear(32, 4)), [x]).save(path := tmp_path / "i.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    assert tensors["0.weight.counts"].tolist() == [[6]]
    np.testing.assert_allclose(tensors["0.weight.in_sum2"], x.square().sum((0, 1))[None], 1e-6)

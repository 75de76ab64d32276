"""Holds a contender's result against the expected tensor."""

import torch

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WrongResult(Exception):
    pass


def check(result, expected, exact):
    if not isinstance(result, torch.Tensor):
        result = torch.from_dlpack(result)
    result = result.int_repr() if result.is_quantized else result.detach()
    if _type_of(result) != _type_of(expected):
        raise WrongResult(f"it is {_type_of(result)}, not {_type_of(expected)}")
    right = _bits(result) == _bits(expected) if exact else _is_close(result, expected)
    if not right.all():
        wrong = ~right
        first = wrong.flatten().byte().argmax().cpu()
        index = tuple(map(int, torch.unravel_index(first, wrong.shape)))
        raise WrongResult(
            f"{int(wrong.sum())} of {wrong.numel()} differ; at {index} is "
            f"{result[index].item()}, not {expected[index].item()}"
        )


def _type_of(x):
    return f"{x.dtype} {tuple(x.shape)} on {x.device}"


def _bits(x):
    return x.view(_INTEGERS_BY_SIZE[x.itemsize])


def _is_close(result, expected):
    """An error counts against the value plus a typical value, since terms may cancel."""
    if not expected.is_floating_point():
        # A peer's approximate division may round a quantised value the other way.
        return (result.long() - expected.long()).abs() <= 1
    magnitudes = expected.float().abs()
    allowed = _TOLERANCES[expected.dtype] * (magnitudes + magnitudes.mean())
    return (result.float() - expected.float()).abs() <= allowed

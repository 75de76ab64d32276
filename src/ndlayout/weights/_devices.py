"""Weights on a GPU. A codec finds its fields on the host, and they then move with the tensors.

A packed field is held there as two: the word in which each element lies, and its shift in that.
So a thread loads many codes at once, and rows can be gathered. Products read the field itself.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .._array.array import Array
from .._dtypes import is_packed, packing_of
from .._layout.axis import Axis, Digit
from .._layout.form import Form, assemble
from .._layout.layout import wrap
from .._program import devices
from .._program.arrays import flat_type, view
from .._program.replay import held
from ._codec import Fields

_SHIFTS = " shifts of "  # in a name, between the bits and the field
_PACKED = "packed "  # before a field's name, when its words have taken that


def moved_fields(fields: Fields, old: Mapping[str, Array], new: Mapping[str, Array]) -> Fields:
    """Each that is a view of an old tensor becomes that of the new. Others are copied there."""
    place = next(iter(new.values()))._flags & _core.DEVICE

    def moved(field: Array) -> Array:
        for name, tensor in old.items():
            start, room = _core.distance(field, tensor), tensor._type.nbytes - field._type.nbytes
            if start is not None and 0 <= start <= room and tensor.layout == new[name].layout:
                return _core.view(new[name], start, field._type, 0)
        return devices.transferred(field, place)

    words = in_words(fields := as_packed(fields))
    packed = {_PACKED + name: field for name, field in fields.items() if words[name] is not field}
    return {name: moved(field) for name, field in {**words, **packed}.items()}


def as_words(fields: Fields) -> Fields:
    """Those that `with_codes` takes."""
    return {name: field for name, field in fields.items() if not name.startswith(_PACKED)}


def as_packed(fields: Fields) -> Fields:
    """As their codec knows them."""
    names = [name for name in as_words(fields) if _SHIFTS not in name]
    return {name: fields.get(_PACKED + name, fields[name]) for name in names}


def with_codes(fields: Fields) -> Fields:
    """Within a recipe: the fields as their codec knows them, but for the dtype of the codes."""
    result = dict(fields)
    for key in fields:
        bits, _, name = key.partition(_SHIFTS)
        if name:
            result[name] = fields[name].astype(np.int32) >> result.pop(key) & (1 << int(bits)) - 1
    return result


def in_words(fields: Fields) -> Fields:
    result: dict[str, Any] = dict(fields)
    for name, field in fields.items():
        bits = packing_of(field.dtype).bits
        for size in (4, 2, 1) if is_packed(field.dtype) else ():
            forms = _split(field.layout._form, 8 * size // bits)
            if forms and forms[0].span * size <= field._type.nbytes:
                shifts = np.arange(0, 8 * size, bits, dtype=np.int32)
                result[name] = view(field, wrap(forms[0]), np.dtype(f"u{size}"))
                table = held(shifts.tobytes(), flat_type(len(shifts), shifts.dtype))
                result[f"{bits}{_SHIFTS}{name}"] = view(table, wrap(forms[1]), shifts.dtype)
                break
    return result


def _split(form: Form, count: int) -> tuple[Form, Form] | None:
    """Which word of `count` items each element is in, and where. None if a digit straddles."""
    words, places = [], []
    for axis in form.axes:
        digits = []
        for (weight, stride, position), extent in zip(axis.digits, axis.counts()):
            steps = count // stride if 0 < stride < count and not count % stride else extent
            if extent > steps:  # it goes on through the next words
                digits.append(Digit(weight * steps, count, 2 * position))
            digits.append(Digit(weight, stride if extent > 1 else 0, 2 * position + 1))
            if extent > steps and len(digits) > 2 and extent % steps:
                return None
        words.append(_with_strides(axis, digits, [d.stride // count for d in digits]))
        places.append(_with_strides(axis, digits, [d.stride % count for d in digits]))
    forms = assemble(form.base // count, words), assemble(form.base % count, places)
    return forms if forms[1].span <= count else None


def _with_strides(axis: Axis, digits: list[Digit], strides: list[int]) -> Axis:
    moved = tuple(digit._replace(stride=stride) for digit, stride in zip(digits, strides))
    return axis._replace(padded=axis.extent, digits=moved)

"""An encoded weight, and the two ways to get one."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NoReturn, final

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._core import READ_ONLY
from .._dtypes import DType, DTypeLike, NDArray
from .._graph.calls import Out, Symbolic, compute, result_dtype
from .._graph.purity import pure
from .._interop import foreign
from .._layout import LayoutLike
from .._layout.errors import IntsLike, Shape, as_shape
from .._lower.dot import BIAS, EXPERTS, LEAST_ROWS
from .._program import devices
from .._program.replay import composite, replayed, static
from ._codec import FLOATS, RECORDS, Codec, Fields, LossError, Source, blank
from ._decoding import Decoder
from ._devices import as_packed, as_words, moved_fields
from ._filling import checked_importance, fill, refill, slabs_of
from ._products import product
from ._roles import by_role, check_shape
from ._schemes import following, parse


@final
@composite
class Encoded:
    """A quantised weight, as a runtime stores it. `encode`, `wrap` and `nl.load` make one.

    Indexing it, as in `w[rows]`, decodes only those rows, to float32.
    """

    __slots__ = ("_codec", "_fields", "_parts", "_scheme", "_shape", "_tensors")
    _codec: Codec
    _fields: Fields
    _parts: tuple["_Description", tuple[Any, ...], tuple[int, ...]]
    _scheme: str
    _shape: Shape
    _tensors: Mapping[str, Any] | None  # None in the copy that a fused function gets

    __array_ufunc__ = None  # so that an array leaves `@` to it

    def __new__(cls, *args: Any, **kwargs: Any) -> "Encoded":
        raise TypeError("make an Encoded with nl.weights.encode, nl.weights.wrap or nl.load")

    @property
    def shape(self) -> Shape:
        """The shape of the float weight."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes of the float weight."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements of the float weight."""
        return math.prod(self._shape)

    @property
    def scheme(self) -> str:
        """The name of its scheme, such as "gguf:Q4_K"."""
        return self._scheme

    @property
    def device(self) -> str:
        """Where it lies, and where it is decoded: "cpu" or "cuda:N"."""
        return next(iter(self._fields.values())).device  # type: ignore[no-any-return]

    @property
    def tensors(self) -> dict[str, Any]:
        """The runtime's own tensors by its own names. They are the weight's memory: ndarrays, or
        on a GPU Arrays.
        """
        if self._tensors is None:
            raise TypeError(
                f"{self!r} is a fused function's copy, which can only be decoded; take .tensors "
                "from the weight that was passed to the function"
            )
        return dict(self._tensors)

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors: codes, scales and zero points."""
        return self._parts[2][0]

    @property
    def bits_per_value(self) -> float:
        """What it stores for each element of the float weight, scales and zero points included."""
        return 8 * self.nbytes / self.size

    @pure
    @replayed
    def decode(
        self, dtype: DTypeLike | None = None, *, layout: LayoutLike | None = None, out: Out = None
    ) -> Array:
        """The values, computed in float32. `dtype` is by default that of `out`, or float32."""
        wanted = result_dtype("decode", dtype, out, "float32")
        if not _dtypes.is_floating(wanted):
            raise TypeError(f"decode: the result must be floating, not {wanted}; use 'float32'")
        return self._decoder.decoded(wanted, layout, out)

    @pure
    @replayed
    def linear(
        self,
        x: Any,
        bias: Any = None,
        *,
        experts: Any = None,
        activations: Literal["int8"] | None = None,
        out: Out = None,
    ) -> Array:
        """`x @ w.T + bias`, from the packed bytes. The result has the dtype of `out`, or of `x`.

        In a stack of matrices, `experts` chooses one for each row of `x`, with whose leading axes
        it broadcasts. `activations="int8"` lets `x` be rounded to 8 bits in blocks, to be faster.

        >>> w = encode(np.full((2, 32), 0.5, np.float32), "gguf:Q4_0")
        >>> w.linear(np.ones(32, np.float32), bias=[0, 1]).tolist()
        [16.0, 17.0]
        """
        if not (activations is None or (isinstance(activations, str) and activations == "int8")):
            raise ValueError(f"linear: activations={activations!r} must be None or 'int8'")
        return self._product(x, bias, experts, out, False, activations is not None)

    @pure
    @replayed
    def matmul(self, x: Any, *, experts: Any = None, out: Out = None) -> Array:
        """`x @ w`, with the options of `linear`, whose input's gradient it gives."""
        return self._product(x, None, experts, out, True, False)

    @property
    def mT(self) -> "Transposed":
        """Each matrix transposed, for `x @ w.mT`."""
        return Transposed(self)

    @property
    def T(self) -> "Transposed":
        """For `x @ w.T`, which is `w.linear(x)`."""
        if len(self._shape) != 2:
            raise ValueError(f".T needs a weight of 2 axes, not {self._shape}; a stack has .mT")
        return Transposed(self)

    def __matmul__(self, x: Any) -> Array:
        return _from_the_left(self.linear, x)

    def __rmatmul__(self, x: Any) -> Array:
        return self.matmul(x)

    def _product(
        self, x: Any, bias: Any, experts: Any, out: Out, along_rows: bool, is_coarse: bool
    ) -> Array:
        operation = "x @ w" if along_rows else "linear"
        if len(self._shape) < 2:
            raise ValueError(f"{operation}: the weight has shape {self._shape}, and not (out, in)")
        dtype = None if out is None else result_dtype(operation, None, out, "float32")
        _, fields, _, on_gpu = self._decoder
        has_kernel = self._shape[-2] >= LEAST_ROWS and not (on_gpu and along_rows)
        if has_kernel:
            fields = as_packed(self._fields)
            fields = {RECORDS: fields[RECORDS]} if RECORDS in fields else fields
        operands = fields | {BIAS: bias, EXPERTS: experts}
        operands = {name: asarray(value) for name, value in operands.items() if value is not None}
        args = asarray(x), *operands.values()
        options: Any = {"codec": self._codec, "names": tuple(operands), "shape": self._shape}
        options |= {"along_rows": along_rows, "is_coarse": is_coarse}
        options |= {"dtype": dtype if dtype is not None and dtype.name in FLOATS else None}
        return compute(
            product, args, out, None, has_kernel=has_kernel, recomputes=on_gpu, **options
        )

    def __getitem__(self, key: Any) -> Array:
        """Decodes only the chosen rows, to float32."""
        if foreign.is_tensor(key.__class__) and key.is_cpu:  # only a GPU's join a signature
            key = asarray(key)
        return (_item if isinstance(key, _BY_VALUE) else _replayed_item)(self, key)

    def to_device(self, device: Any, /) -> "Encoded":
        """The weight itself if it is there, and otherwise a copy, which stays packed."""
        if devices.name_of(devices.place_of(device)) == self.device:
            return self
        tensors = {name: asarray(t, device=device or "cpu") for name, t in self.tensors.items()}
        return _rebound(self, tensors)

    def to(self, scheme: str, lossy: bool = False) -> "Encoded":
        """The same values in another scheme. Options that it leaves out follow this weight.

        If it cannot hold them exactly, this raises. With `lossy`, they are then encoded again,
        which adds an error.
        """
        if re.fullmatch(r"cpu|cuda(:\d+)?", str(scheme)):
            raise ValueError(f"Encoded.to takes a scheme; use .to_device({str(scheme)!r})")
        check_on_host(self, "Encoded.to")
        name, codec = parse(resolved(scheme, self))
        try:
            return repacked(self, name)
        except LossError as error:
            if not lossy:
                raise LossError(f"{error}; pass lossy=True to quantise it again") from None
        dtype = np.dtype(np.float32)  # within a family, the scales tell the model's
        if type(codec) is type(self._codec) and "scales" in self._fields:
            dtype = scales if (scales := self._fields["scales"].dtype).name in FLOATS else dtype
        return _encoded(self, name, dtype)

    def __len__(self) -> int:
        return self._shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self!r} is no array; call .decode() for its values")

    def __deepcopy__(self, memo: object) -> "Encoded":
        if self.device != "cpu":
            return self.to_device("cpu").to_device(self.device)
        return wrap(self._scheme, copy.deepcopy(self.tensors), self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        check_on_host(self, "pickle")
        return wrap, (self._scheme, self.tensors, self._shape)

    def __repr__(self) -> str:
        where = "" if self.device == "cpu" else f" on {self.device}"
        return f"<Encoded {self._scheme}, shape {self._shape}, {self.nbytes} bytes{where}>"

    @property
    def _decoder(self) -> Decoder:
        fields = {name: field for name, field in as_words(self._fields).items() if name != RECORDS}
        return Decoder(self._codec, fields, self._shape, self.device != "cpu")


@final
class Transposed:
    """What `w.T` and `w.mT` give. It can only be multiplied by."""

    __slots__ = ("_weight",)
    __array_ufunc__ = None

    def __init__(self, weight: Encoded) -> None:
        self._weight = weight

    @property
    def shape(self) -> Shape:
        *stack, rows, columns = self._weight.shape
        return *stack, columns, rows

    def __matmul__(self, x: Any) -> Array:
        return _from_the_left(self._weight.matmul, x)

    def __rmatmul__(self, x: Any) -> Array:
        return self._weight.linear(x)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self!r} is no array; use it with @, or transpose w.decode()")

    def __repr__(self) -> str:
        return f"{self._weight!r}.mT"


def _from_the_left(product: Callable[[Any], Array], x: Any) -> Array:
    x = asarray(x)
    return product(x) if x.ndim < 2 else product(x.mT).mT


def _item(weight: Encoded, key: Any) -> Array:
    return weight._decoder.item(key)


_replayed_item = replayed(_item)
_BY_VALUE = int, np.integer, slice, list, tuple  # each value would be recorded anew


@static
@dataclass(frozen=True)
class _Description:
    """An Encoded without its memory and sizes."""

    scheme: str
    names: tuple[str, ...]

    def _make(self, fields: Sequence[Any], sizes: tuple[int, ...]) -> Encoded:
        return _made(self.scheme, sizes[1:], None, dict(zip(self.names, fields)), sizes[0])


_described = lru_cache(maxsize=256)(_Description)  # so that like weights share their tapes


def encode(
    x: Any, scheme: str | None = None, *, importance: Any = None, like: Encoded | None = None
) -> Encoded:
    """Quantises a float weight of shape (out, in) by rounding to nearest.

    `importance` has each column's mean square activation: (in,), or (experts, in) for a stack. The
    scales are then those that leave the least error where it matters.

    `like` stands in for the scheme. The result keeps that weight's scales and zero points wherever
    they still reach the values, and its codes wherever the values are the same.

    >>> w = encode(np.linspace(-1, 1, 128).reshape(2, 64), "gguf:Q8_0")
    >>> w, w.tensors["data"].shape
    (<Encoded gguf:Q8_0, shape (2, 64), 136 bytes>, (2, 68))
    """
    if (scheme is None) == (like is None):
        raise TypeError("encode: pass either a scheme, or like= for that of another weight")
    if isinstance(array := asarray(x), Symbolic):
        raise TypeError("encode: a fused function can only decode; encode its result outside")
    check_on_host(array, "encode")
    if not _dtypes.is_floating(array.dtype):
        raise TypeError(f"encode: the weight is {array.dtype}; pass floats")
    if scheme is not None:
        return _encoded(array, parse(scheme)[0], array.dtype, importance)
    if importance is not None:
        raise TypeError("encode: like= keeps the scales that importance= would choose; pass one")
    if not isinstance(like, Encoded):
        raise TypeError(f"encode: like= must be an Encoded, not {type(like).__name__}")
    check_on_host(like, "encode")
    check_alike(array.shape, like.shape)
    tensors = {key: tensor.copy() for key, tensor in like.tensors.items()}
    roles = by_role(like.scheme, like.shape, tensors)
    refill(like.scheme, roles, like.shape, lambda: slabs_of(like._codec, array))
    return wrap(like.scheme, tensors, like.shape)


def wrap(scheme: str, tensors: Mapping[str, Any], shape: IntsLike) -> Encoded:
    """A runtime's own tensors as a weight of that shape, (out, in). It shares their memory."""
    (name, codec), shape = parse(scheme), as_shape(shape)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"wrap: tensors must be a dict by name, not {type(tensors).__name__}")
    parts = {key: asarray(tensor) for key, tensor in tensors.items()}
    if len(places := sorted({tensor.device for tensor in parts.values()})) > 1:
        raise ValueError(
            f"wrap: the tensors are on {' and '.join(places)}; bring them to one with .to_device()"
        )
    arrays = {key: np.asarray(tensor.to_device("cpu")) for key, tensor in parts.items()}
    roles = by_role(name, shape, arrays)
    fields = codec.fields(roles, shape) | codec.records(roles, shape)
    weight = _made(name, shape, arrays, fields, sum(array.nbytes for array in arrays.values()))
    return weight if places == ["cpu"] else _rebound(weight, parts)


def _rebound(weight: Encoded, tensors: Mapping[str, Array]) -> Encoded:
    """The weight on copies of its tensors, which are all on one device."""
    if next(iter(tensors.values())).device == "cpu":
        return wrap(weight.scheme, tensors, weight.shape)
    old = {name: asarray(tensor) for name, tensor in weight.tensors.items()}
    fields = moved_fields(weight._fields, old, tensors)
    return _made(weight.scheme, weight.shape, dict(tensors), fields, weight.nbytes)


def overwrite(weight: Encoded, source: Encoded) -> bool:
    """Of one scheme on one GPU. It does nothing unless the two are laid out alike."""
    old, new = (
        each.tensors | {f" {n}": f for n, f in each._fields.items()} for each in (weight, source)
    )
    if old.keys() != new.keys() or any(
        array._flags & READ_ONLY or (array.layout, array.dtype) != (new[n].layout, new[n].dtype)
        for n, array in old.items()
    ):
        return False
    for name, array in old.items():
        copyto(array.storage, new[name].storage)
    return True


def check_on_host(x: Array | Encoded, operation: str) -> None:
    devices.check_on_host(
        next(iter(x._fields.values())) if isinstance(x, Encoded) else x, operation
    )


def resolved(scheme: str, weight: Encoded) -> str:
    """The scheme, in which the options that it leaves out follow the weight."""
    name, codec = parse(scheme)
    return following(scheme, *_traits(weight)) if codec.kind else name


def is_symmetric(weight: Encoded) -> bool:
    """Whether its codes are integers whose zero points are all in the middle."""
    return bool(_traits(weight)[1].get("sym"))


def repacked(weight: Encoded, scheme: str) -> Encoded:
    """The same values in just that scheme, or a LossError."""
    name, codec = parse(scheme)
    check_shape(name, weight.shape)
    if codec == weight._codec and codec.describes(weight._fields):
        return weight
    try:
        codes = weight._codec.codes(weight._fields, weight._codec.matrix(weight.shape)[1])
        if codes and (tensors := codec.repacked(codes, weight.shape)):
            return wrap(name, tensors, weight.shape)
        reason = "their codes stand for different values" if codes else "it is never repacked"
        if codes and codes.kind == codec.kind and codes.groups is not None:
            reason = "its columns are in shuffled groups (act-order)"
    except LossError as error:
        reason = str(error)
    raise LossError(f"{weight.scheme} cannot be repacked as {name} without loss: {reason}")


def check_alike(shape: Shape, like: Shape) -> None:
    if shape != like:
        raise ValueError(f"encode: the weight has shape {shape}, but like= has {like}")


def encoded_plainly(
    x: Any, scheme: str, importance: NDArray | None, dtype: DType | None = None
) -> Encoded:
    """With a shape and an importance that are checked already."""
    tensors = blank(codec := parse(scheme)[1], x.shape, dtype := dtype or x.dtype)
    fill(scheme, tensors, x.shape, Source(lambda: slabs_of(codec, x), dtype, None, importance))
    return wrap(scheme, tensors, x.shape)


def _encoded(x: Array | Encoded, scheme: str, dtype: DType, importance: Any = None) -> Encoded:
    check_shape(scheme, x.shape)
    return encoded_plainly(x, scheme, checked_importance(importance, scheme, x.shape), dtype)


def _traits(weight: Encoded) -> tuple[str, dict[str, Any]]:
    return weight._codec.traits(weight._fields, weight._codec.matrix(weight.shape)[1])


def _made(
    scheme: str, shape: Shape, tensors: Mapping[str, Any] | None, fields: Fields, nbytes: int
) -> Encoded:
    self = object.__new__(Encoded)
    (self._scheme, self._codec), self._shape = parse(scheme), shape
    self._tensors, self._fields = tensors, fields
    self._parts = _described(self._scheme, tuple(fields)), tuple(fields.values()), (nbytes, *shape)
    return self

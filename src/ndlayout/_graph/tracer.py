"""One run of a fused function's body, and the stand-ins that it gets for its arguments."""

from __future__ import annotations

import math
import mmap
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NoReturn, final

import numpy as np

from .. import _dtypes
from .._core import DEVICE, READ_ONLY, ArrayType
from .._dtypes import NUMBERS, DType, DTypeLike
from .._expr import Expr, loads
from .._interop import foreign
from .._layout import Layout, LayoutLike, views
from .._layout.errors import check_order
from .._layout.layout import Order
from .._program import devices
from .._program.arrays import Array, array_type, storage
from .._program.conversion import duplicate, without_junk
from .._program.program import cached
from .._program.recording import derive, observe, unrecorded
from .._symbols import is_tracing
from . import arranging, gathers, keys, values
from .build import check_out
from .calls import Options, Questions, Rule, Symbolic, compute, evaluate, step, take_in
from .elementwise import as_value
from .methods import dispatch, unpacked
from .values import Number, Term, Value, argument

# Between two Python numbers, an operator keeps Python's meaning. These give one number.
_PYTHON: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.invert: operator.invert,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_ON_VALUES: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: divmod,
    np.matmul: operator.matmul,
    np.conjugate: operator.methodcaller("conjugate"),
}
_NONE = frozenset[int]()


class Impure(Exception):
    """The function's body has to run in every call. The message says why."""


class Trace:
    """The inputs of the Program to come: arguments, captured arrays, and numbers."""

    def __init__(self, for_export: bool = False) -> None:
        self.for_export = for_export  # an array that is given twice is then two arguments
        self.inputs: list[Any] = []
        self.open_types: dict[int, ArrayType] = {}  # by an array's id, if an export leaves it open
        self.origins: dict[int, frozenset[int]] = {}  # the scalar arguments behind an input
        self.needed: set[int] = set()  # those of them whose values the function has looked at
        self.finished = False
        self.made: list[Array] = []  # the inputs that stand for captured arrays
        self.live: set[Expr] = set()  # captured arrays that have stand-ins, and views of them
        self._captured: dict[int, int] = {}  # the latest position for an object's id
        self._boxes: dict[int, Any] = {}  # the number arguments as they came, by position
        self._literals: dict[object, Number] = {}
        self._keys: list[object] | None = [] if is_tracing() else None
        # What was done to numbers: a position for the result or None for a guard, and the call.
        self._log: list[tuple[int | None, Callable[..., Any], Sequence[int]]] = []

    def stand_ins(self, args: Sequence[Any], for_scalars: bool) -> list[Any]:
        """Without stand-ins, scalars become operands only where they meet an array."""
        made: dict[int, Tracer] = {}
        results = list(args)
        for number, arg in enumerate(args):
            if not _is_operand(kind := arg.__class__):
                continue
            if kind in NUMBERS or isinstance(arg, np.generic):
                results[number] = self.stand_in(arg) if for_scalars else arg
            elif not self.for_export and id(arg) in made:
                results[number] = made[id(arg)]
            else:
                results[number] = made[id(arg)] = self.stand_in(arg)
        return results

    def stand_in(self, arg: Any) -> Tracer:
        position = len(self.inputs)
        if arg.__class__ in NUMBERS or isinstance(arg, np.generic):
            self.origins[position] = frozenset([position])
        if arg.__class__ in NUMBERS:
            # The stand-in takes over from the box: it logs every look at the value.
            self._boxes[position] = arg
            return Tracer(self, self._number(unrecorded(lambda number: number, arg)))
        array, priority = take_in(arg)
        self.inputs.append(array)
        if id(arg) in self.open_types:
            self.open_types[id(array)] = self.open_types[id(arg)]
        term = cached(argument, position, self.open_types.get(id(arg), array._type), priority)
        return Tracer(self, term, shared=not (position in self.origins or array._is_scalar))

    def term_of(self, arg: Any) -> Term:
        if type(arg) is Tracer:
            if arg._trace is not self or self.finished:
                raise _escaped()
            return arg._term
        if (kind := arg.__class__) in NUMBERS:
            key: object = kind, arg if arg and kind is not complex else repr(arg)  # for -0.0
            if self._keys is not None:  # only comparing can tell that a size equals a number
                self._keys += [] if key in self._keys else [key]
                key = self._keys.index(key)
            return self._literals.get(key) or self._literals.setdefault(key, self._number(arg))
        return self._capture(arg)

    def terms_of(self, args: Sequence[Any]) -> Sequence[Any]:
        """The operands of one step."""
        return [
            arg._term if type(arg) is Tracer and arg._trace is self else self.term_of(arg)
            for arg in args
        ]

    def is_live(self, tracer: Tracer) -> bool:
        return type(tracer._term) is Value and tracer._term.expr in self.live

    def check_not_only_live(self, operands: Sequence[Tracer]) -> None:
        """What a function makes of captured arrays alone is for NumPy to compute, as unfused."""
        if operands and all(map(self.is_live, operands)):
            raise Impure("it computes on outside arrays alone; do that once, before the call")

    def calculate(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Python's arithmetic. Once all that it depends on has been looked at, a plain number."""
        positions: list[Any] = [self.term_of(arg)[1] for arg in args]
        result = function(*[self.inputs[position] for position in positions])
        origins = _NONE.union(*[self.origins.get(position, _NONE) for position in positions])
        if origins <= self.needed:
            return result
        self.origins[len(self.inputs)] = origins
        self._log.append((len(self.inputs), function, positions))
        return Tracer(self, self._number(result))

    def ask(self, question: Callable[[Any], Any], position: Any) -> Any:
        if position in self.origins:
            self._log.append((None, question, [position]))
        return question(self.inputs[position])

    def origins_of(self, term: Term) -> frozenset[int]:
        """Empty if it depends on an array."""
        if isinstance(term, Number):
            return self.origins.get(term[1] or 0, _NONE)
        leaves = [node.value.leaf for node in loads([term.expr])]
        positions = [leaf.value for leaf in leaves if leaf.role in ("argument", "scalar")]
        arrays = (leaf.role == "temporary" or leaf.type.shape for leaf in leaves)
        if any(arrays) or any(
            isinstance(self.inputs[n], Array) and n not in self.origins for n in positions
        ):
            return _NONE
        return _NONE.union(*[self.origins.get(position, _NONE) for position in positions])

    def replayable_inputs(self) -> list[Any] | None:
        """The inputs as a tape derives them from the arguments; None if it cannot."""
        inputs = [self._boxes.get(position, value) for position, value in enumerate(self.inputs)]
        for position, function, args in self._log:
            if position is None:
                observe(function, inputs[args[0]])
            else:
                inputs[position] = derive(function, *[inputs[n] for n in args])
        for position in self.needed:
            if isinstance(self.inputs[position], Array):
                return None
            observe(operator.pos, inputs[position])
        return inputs

    def _number(self, value: Any) -> Number:
        self.inputs.append(value)
        return Number(value.__class__, len(self.inputs) - 1)

    def _capture(self, arg: Any) -> Value:
        """The function may go on to change it, so the Program gets its values of this moment."""
        array, priority = take_in(arg)
        if self.for_export and array.ndim:  # what a view skips must not end up in the file
            array = without_junk(array).broadcast_to(array.shape)
        if not _is_immutable(arg, array):
            array = duplicate(array)
        position = self._captured.get(id(arg))
        if position is None or not _same(self.inputs[position], array):
            position = self._captured[id(arg)] = len(self.inputs)
            self.inputs.append(array)
            self.made.append(array)
        value: Value = cached(argument, position, array._type, priority)
        return value


@final
class Tracer(Symbolic):
    __slots__ = ("_shared", "_term", "_trace")

    def __init__(self, trace: Trace, term: Term, shared: bool = False) -> None:
        self._trace, self._term = trace, term
        self._shared = shared  # whether another array would see a write to this one

    @property
    def shape(self) -> tuple[int, ...]:
        return self._term.shape if type(self._term) is Value else ()

    @property
    def dtype(self) -> DType:
        term = self._term
        return term.expr.dtype if isinstance(term, Value) else np.dtype(term.kind)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """Where the function will run."""
        arrays = (value for value in self._trace.inputs if isinstance(value, Array))
        return devices.name_of(max((array._flags & DEVICE for array in arrays), default=0))

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tracer:
        if devices.name_of(devices.place_of(device)) != self.device:
            raise untraceable(f"a copy from {self.device} to {device}")
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def to(
        self,
        layout: LayoutLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        copy: bool | None = None,
    ) -> Tracer:
        if layout is not None:
            raise TypeError(
                "fuse: a traced value has no layout; pass layout= to the fused function instead"
            )
        wanted = self.dtype if dtype is None else _dtypes.resolve(dtype)
        if not copy and isinstance(self._term, Value) and wanted == self.dtype:
            return self
        self._trace.check_not_only_live([self])
        return Tracer(self._trace, cached(_cast, self._term, wanted))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tracer:
        return self.to(dtype=dtype, copy=copy)

    def copy(self) -> Tracer:
        return self.to(copy=True)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tracer:
        return self.copy()

    def reshape(self, *shape: Any, order: Order = "C", copy: bool | None = None) -> Tracer:
        target = views.resolve_shape(unpacked(shape), self.shape)
        check_order(order)
        return self._aliased(cached(arranging.reshape, self._term, target, order))

    def view(self, dtype: DTypeLike | None = None) -> Tracer:
        wanted = self.dtype if dtype is None else _dtypes.resolve(dtype)
        return self._aliased(cached(arranging.bit_cast, self._term, wanted))

    def ravel(self) -> Tracer:
        return self.reshape(-1)

    flatten = ravel

    def __getitem__(self, key: Any) -> Tracer:
        entries = key if isinstance(key, tuple) else (key,)
        words = views.words_of(entries)
        if words is None:
            parsed = keys.parse_or_refuse(key, self.shape)
            if indices := keys.unmasked(parsed.arrays, _known_nonzero):
                return compute(gathers.index, (self, *indices), words=parsed.words)  # type: ignore[return-value]
            words = list(parsed.words)
        shared, result = self._shared, self._viewed(_indexed, *words)
        if not result.shape and ... not in words:  # an element is a copy
            self._shared, result._shared = shared, False
        return result

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "fuse: a traced value cannot be assigned to; write x = nl.where(mask, value, x)"
        )

    def __bool__(self) -> bool:
        if isinstance(self._term, Number):
            return bool(self._trace.ask(bool, self._term.position))
        if self._trace.origins_of(self._term):
            return bool(self._concrete())
        raise TypeError(
            "fuse: cannot branch on a traced value, which is not known until the kernel runs. "
            "Write nl.where(condition, a, b) for `if`, & | ~ for `and`, `or` and `not`, and "
            "nl.maximum or nl.minimum for max and min"
        )

    @property
    def _is_known(self) -> bool:
        return bool(self._trace.origins_of(self._term))

    def _concrete(self) -> Any:
        if self._trace.finished:
            raise _escaped()
        if not (origins := self._trace.origins_of(self._term)):
            raise untraceable(
                "turning a traced array into a Python number, a list or an ndarray, as counts, "
                "shapes and NumPy's own indexing do (for table[x], write nl.take(table, x)),"
            )
        self._trace.needed |= origins
        value = self._computed()
        return value if isinstance(self._term, Number) else np.asarray(value)[()]

    def _computed(self) -> Any:
        if isinstance(self._term, Number):
            return self._trace.inputs[self._term.position or 0]
        return evaluate((self._term,), self._trace.inputs, None, None)[0]

    def __int__(self) -> int:
        return int(self._concrete())

    def __float__(self) -> float:
        return float(self._concrete())

    def __complex__(self) -> complex:
        return complex(self._concrete())

    def __index__(self) -> int:
        return operator.index(self._concrete())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._concrete(), ndigits)

    def __hash__(self) -> int:
        return hash(self._concrete())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._concrete(), dtype)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    item = tolist

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._term, Number) and name[0] != "_" and hasattr(self._term.kind, name):
            return getattr(self._concrete(), name)
        raise AttributeError(str(untraceable(f"the attribute {name!r}")))

    def _operate(self, ufunc: np.ufunc, *args: Any) -> Any:
        if type(self._term) is Value or not all(map(python_kind, args)):
            return dispatch.operate(ufunc, args)
        if ufunc in _PYTHON:
            result = self._trace.calculate(_PYTHON[ufunc], args)
            if ufunc is np.power and type(result) is Tracer:  # the values decide its class
                self._trace.ask(type, result._term[1])
            return result
        return _ON_VALUES[ufunc](*[a._concrete() if type(a) is Tracer else a for a in args])

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        result = self._operate(ufunc, self, other)
        if not (self.shape or self._shared) or result is NotImplemented:  # a scalar rebinds
            return result
        if self._shared:
            raise TypeError(
                "fuse: an argument or a view cannot be changed in place; write x = x + y, return "
                "it, and pass out= to the fused function"
            )
        self._term = cached(_updated, self._term, result._term)
        return self

    def _viewed(self, change: Callable[..., Layout], *args: Any, readonly: bool = False) -> Tracer:
        return self._aliased(cached(_view, self._term, change, *args))

    def _aliased(self, term: Term) -> Tracer:
        self._shared = True
        view = Tracer(self._trace, term, shared=True)
        if self._trace.live and self._trace.is_live(self):
            self._trace.live.add(as_value(term).expr)
            self._trace.check_not_only_live([] if view.shape else [view])  # NumPy gives a scalar
        return view

    def _record(self, rule: Rule, options: Options, args: Sequence[Any], asks: Questions) -> Any:
        trace, terms = self._trace, []
        if trace.finished:
            raise _escaped()
        if trace.live:
            trace.check_not_only_live([arg for arg in args if type(arg) is Tracer])
        for term in trace.terms_of(args):
            if asks and type(term) is Number and term.kind in asks:
                term = Number(term.kind, term.position, trace.ask(asks[term.kind], term.position))
            terms.append(term)
        result = cached(step, rule, options, *terms)
        if type(result) is tuple:
            return tuple([Tracer(trace, one) for one in result])
        return Tracer(trace, result)


def _escaped() -> TypeError:
    return TypeError(
        "fuse: a traced value was used outside the call that made it, where it is no array; "
        "return it from the function instead of storing it"
    )


def untraceable(what: str) -> TypeError:
    return TypeError(
        f"fuse: {what} cannot be traced; do it outside the fused function and pass the result in. "
        "Inside, use operators, elementwise functions, nl.where, views, gathers and reductions"
    )


@lru_cache(maxsize=256)
def _is_operand(kind: type) -> bool:
    if kind in NUMBERS:
        return kind is not bool
    protocols = "__array__", "__cuda_array_interface__"
    return any(hasattr(kind, name) for name in protocols) or foreign.importer(kind) is not None


def _cast(term: Term, dtype: DType) -> Value:
    """A number that does not fit is refused, as `asarray` does."""
    if isinstance(term, Number) and term.kind is complex and dtype.kind not in "cb":
        raise TypeError(f"a complex number cannot be stored as {dtype}; pass its .real")
    return (term if isinstance(term, Number) and term.kind is int else as_value(term)).cast(dtype)


def _view(term: Term, change: Callable[..., Layout], *args: Any) -> Value:
    return values.view(as_value(term), lambda layout: change(layout, *args))


def _indexed(layout: Layout, *words: Any) -> Layout:
    return layout[views.key_of(words)]


def _updated(old: Value, new: Value) -> Value:
    check_out(new.shape, new.dtype, array_type(Layout("C", old.shape), old.dtype))
    return new.cast(old.dtype)


def python_kind(value: Any) -> type | None:
    """The class of a Python number, or of the one that a stand-in stands for."""
    if type(value) is Tracer:
        return value._term.kind if type(value._term) is Number else None
    return value.__class__ if value.__class__ in NUMBERS else None


def _known_nonzero(mask: Any) -> Sequence[Any]:
    if isinstance(mask, Tracer):
        mask._trace.check_not_only_live([mask])
        raise untraceable("indexing with a mask, whose values decide the result's shape,")
    return np.nonzero(np.asarray(mask))


def _is_immutable(arg: Any, array: Array) -> bool:
    root: Any = array._owner
    while isinstance(root, np.ndarray | memoryview):
        parent = root.obj if isinstance(root, memoryview) else root.base
        if parent is None:
            break
        root = parent
    frozen = isinstance(root, np.ndarray) and not root.flags.writeable
    mapped = isinstance(root, bytes | mmap.mmap) and memoryview(root).readonly
    unwritable = (frozen or mapped) and bool(array._flags & READ_ONLY)
    return unwritable or isinstance(arg, np.generic | list | tuple)


def _same(a: Array, b: Array) -> bool:
    if a._type is not b._type or (a._flags | b._flags) & DEVICE:
        return False
    return a._address == b._address or np.array_equal(storage(a), storage(b))

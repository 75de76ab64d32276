"""Whether a function's body can be skipped: it must name nothing that can change or have an effect.

That leaves its arguments, arrays that it only reads, immutable values, listed library functions,
and functions of the same kind. Each name becomes a guard. The function is traced as a copy that
sees just the guarded values, whatever another thread does meanwhile.

Whatever is not listed here only costs speed.
"""

import builtins
import dis
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from .._core import Replayed
from .._layout import Layout
from .._program.arrays import Array
from .._program.recording import derive, observe, spoil
from .._symbols import fixed, is_symbolic
from .elementwise import as_value
from .tracer import Impure, Trace

# NumPy's, with their namesakes here, and the attributes of arrays, dtypes, numbers and containers.
_NAMES = """
    T all amax amin any append arange argmax argmin around array array_split asarray astype
    bit_length bits broadcast_arrays broadcast_to clip concat concatenate conj conjugate copy
    count_nonzero device dtype eps expand_dims extend eye finfo flatten flip full full_like get
    hstack iinfo imag indices item items itemsize keys kind linspace mT matrix_transpose max mean
    min moveaxis nbytes ndim ones ones_like pad permute_dims pop prod ravel real repeat reshape
    result_type roll round shape size smallest_normal split squeeze stack std sum swapaxes take
    take_along_axis tile tiny to transpose tri tril triu unstack values var view vstack where zeros
    zeros_like
"""
_BUILTINS = """
    abs all any bool complex dict divmod enumerate float int len list map max min pow
    range reversed round slice sorted sum tuple zip
"""
# By their first letters, since each Python has its own.
_INSTRUCTIONS = """
    BINARY_ BUILD_ CALL COMPARE_OP CONTAINS_OP COPY DELETE_FAST DICT_ END_FOR EXTENDED_ARG FOR_ITER
    GET_ITER IS_OP JUMP KW_NAMES LIST_ LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_FAST LOAD_SMALL_INT MAKE_ MAP_ADD NOP NOT_TAKEN POP_ITER POP_JUMP POP_TOP
    PRECALL PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_ SET_FUNCTION_ATTRIBUTE STORE_FAST
    STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_ UNPACK_ YIELD_VALUE
"""
_ATTRIBUTES, _OPCODES = set(_NAMES.split()), tuple(_INSTRUCTIONS.split())
_LIBRARIES = "numpy", "math", "ml_dtypes", "ndlayout", "ndlayout.image"
_IMMUTABLE = frozenset(
    [bool, int, float, complex, str, bytes, range, type(None), type(...), Layout]
)
_ABSENT = object()
_NDARRAY_FACTS = operator.attrgetter("shape", "strides", "dtype")

_F = TypeVar("_F", bound=Callable[..., Any])
_Path = tuple[str, ...]  # a variable, and the attributes that are read from it at once


def pure(function: _F) -> _F:
    """Marks a function or method of ndlayout that has no effect, and reads only its arguments."""
    _ATTRIBUTES.add(function.__name__)
    return function


def frozen(function: Any, arguments: Iterable[Any], fuse: Callable[..., Any], trace: Trace) -> Any:
    """The function to trace. The recording gets the guards."""
    freezer = _Freezer(fuse, trace, is_symbolic((arguments, trace.inputs)))
    for argument in arguments:
        if isinstance(argument, type | np.ufunc | np.dtype | type(np.sum) | type(list.pop)):
            # A signature lets nothing else in that could be called.
            freezer.freeze(argument, "an argument")
    return freezer.freeze(function, "the function")


class _Freezer:
    def __init__(self, fuse: Callable[..., Any], trace: Trace, has_symbols: bool) -> None:
        self.fuse, self.trace, self.has_symbols = fuse, trace, has_symbols
        self.copies: dict[FunctionType, FunctionType] = {}

    def freeze(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in _IMMUTABLE or _is_library(value):
            return _sum if value is sum else value
        if kind is tuple:
            return tuple([self.freeze(entry, f"an entry of {name}") for entry in value])
        if kind is Replayed and hasattr(value, "_remake") and not _ATTRIBUTES & vars(value).keys():
            return self.fuse(self.freeze(value._remake[1][0], name))
        if kind is FunctionType and not _ATTRIBUTES & vars(value).keys():
            return self.copies.get(value) or self._copy(value)
        raise Impure(f"{name} is of the class {kind.__name__}, and may change or have an effect")

    def _copy(self, function: Any) -> FunctionType:
        code = observe(partial(getattr, function, "__code__"))
        paths = _paths(code)
        if self.has_symbols and _needs_plain_sizes(code):
            spoil()
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        new_cells = {name: CellType() for name in cells}
        space: dict[str, Any] = {"__builtins__": builtins}
        copy = FunctionType(code, space, None, None, tuple(new_cells.values()))
        self.copies[function] = copy
        defaults = observe(partial(getattr, function, "__defaults__"))
        copy.__defaults__ = self.freeze(defaults, f"the defaults of {code.co_name}")
        keywords = observe(partial(getattr, function, "__kwdefaults__")) or {}
        copy.__kwdefaults__ = {
            name: self.freeze(observe(partial(keywords.get, name)), name) for name in keywords
        }

        for (name, *attributes), is_global in paths:
            if not is_global:
                read = partial(getattr, cells[name], "cell_contents")
                new_cells[name].cell_contents = self._named(read, name, attributes)
                continue
            read = partial(function.__globals__.get, name, _ABSENT)
            if read() is _ABSENT and observe(read) is _ABSENT:
                read = partial(function.__builtins__.get, name, _ABSENT)
            space[name] = self._named(read, name, attributes)
        return copy

    def _live(self, read: Callable[[], Any]) -> Any:
        """An array is an operand, which every replay looks up afresh."""
        array = derive(read)
        if not _is_array(kind := observe(type, array)):
            raise Impure("another thread has rebound an array")
        whole = derive(operator.getitem, array, ...)
        facts = _NDARRAY_FACTS if kind is np.ndarray else operator.attrgetter("_type", "_flags")
        observe(partial(operator.eq, facts(whole)), derive(facts, whole))
        self.trace.live.add(as_value((stand_in := self.trace.stand_in(whole))._term).expr)
        return stand_in

    def _named(self, read: Callable[[], Any], name: str, attributes: list[str]) -> Any:
        """A module is mutable, so it serves only to name a library's function or constant."""
        if _is_array(type(value := read())) and value.ndim:
            value = self._live(read)
        elif not isinstance(member := (value := observe(read)), ModuleType):
            value = self.freeze(value, name)
        else:
            while isinstance(member, ModuleType) and member.__name__ in _LIBRARIES and attributes:
                name = f"{name}.{attributes[0]}"
                member = observe(partial(getattr, member, attributes.pop(0), _ABSENT))
            if type(member) not in _IMMUTABLE and not _is_library(member):
                raise Impure(f"it uses {name}, which is not known to be pure")
        for attribute in attributes:
            _check_attribute(attribute)
        return value


def _sum(terms: Iterable[Any], /, start: Any = 0) -> Any:
    """Python compensates the rounding of plain floats only."""
    terms = [start, *terms]
    first, *rest = fixed(terms) if any(isinstance(term, float) for term in terms) else terms
    return sum(rest, first)


def _needs_plain_sizes(code: CodeType) -> bool:
    """`is` tells a symbol from a number, and a range is searched for one entry by entry."""
    return any(
        op.opname in ("IS_OP", "CONTAINS_OP")
        and (op.is_jump_target or before.opname != "LOAD_CONST" or type(before.argval) is int)
        for before, op in itertools.pairwise(dis.get_instructions(code))
    ) or any(_needs_plain_sizes(inner) for inner in code.co_consts if isinstance(inner, CodeType))


def _check_attribute(name: str) -> None:
    if name not in _ATTRIBUTES:
        raise Impure(f"it reads the attribute .{name}, which may change or have an effect")


def _is_array(kind: type) -> bool:
    return kind is np.ndarray or issubclass(kind, Array)


def _is_library(value: Any) -> bool:
    if isinstance(value, np.dtype):
        return value.names is None
    if isinstance(value, np.number | np.bool):
        return type(value).__module__ == "numpy"
    if type(value) is type and issubclass(value, np.generic):
        return value.__module__ in ("numpy", "ml_dtypes")
    if type(value) is Replayed and not hasattr(value, "_remake"):
        return value.__module__.endswith(".elementwise") or value.__name__ in _ATTRIBUTES
    if type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith(
        "ndlayout."
    ):
        return value.__name__ in _ATTRIBUTES
    return id(value) in _listed()


@lru_cache(maxsize=1)
def _listed() -> dict[int, Any]:
    allowed = [
        value for name, value in vars(np).items() if name in _ATTRIBUTES or type(value) is np.ufunc
    ]
    allowed += [getattr(builtins, name) for name in _BUILTINS.split()]
    allowed += [
        value
        for name, value in vars(math).items()
        if callable(value) and name[0] != "_" and name != "sumprod"
    ]
    allowed += [ValueError, TypeError, AssertionError, NotImplementedError]
    return {id(value): value for value in allowed}


@lru_cache(maxsize=256)
def _paths(code: CodeType, free: frozenset[str] | None = None) -> tuple[tuple[_Path, bool], ...]:
    """What it reads from outside, and whether that is global. Impure if it may do more."""
    free = frozenset(code.co_freevars) if free is None else free & set(code.co_freevars)
    paths: list[tuple[list[str], bool]] = []
    path: list[str] | None = None
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if path is not None and not op.is_jump_target:
                path.append(op.argval)
            else:
                _check_attribute(op.argval)
        elif op.opname == "LOAD_GLOBAL" or (op.opname == "LOAD_DEREF" and op.argval in free):
            paths.append((path := [op.argval], op.opname == "LOAD_GLOBAL"))
        elif op.opname.endswith("_DEREF") and op.argval not in free:
            path = None
        elif not op.opname.startswith(_OPCODES):
            line = op.positions and op.positions.lineno
            raise Impure(f"line {line}, in {code.co_name}, may have an effect ({op.opname})")
        elif op.opname != "EXTENDED_ARG":
            path = None
    reads = [(tuple(path), is_global) for path, is_global in paths]
    for inner in (value for value in code.co_consts if isinstance(value, CodeType)):
        reads += _paths(inner, free)
    return tuple(dict.fromkeys(reads))

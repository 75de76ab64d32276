"""Every public function gives the same with replay on and off.

The functions are found by looking, and their arguments by trying. Small integers collide with each
other and with a body's own, one ndarray comes in several places, and values change between calls.
"""

import inspect
import itertools
import random
import warnings

import numpy as np
import pytest

import ndlayout as nl
from ndlayout import _core
from ndlayout._functions.protocols import _FUNCTIONS
from tests.support.generate import SEEDS
from tests.support.kernels import replay_off

TRIES, TEMPLATES = 150, 4

# Each kind of argument, from what one call has at hand.
KINDS = {
    "array": lambda v: v.array,
    "blocked": lambda v: v.blocked,
    "integers": lambda v: v.integers,
    "bytes": lambda v: v.bytes,
    "row": lambda v: v.row,
    "element": lambda v: v.element,
    "ndarray": lambda v: v.ndarray,
    "pair": lambda v: v.pair,
    "vector": lambda v: v.vector,
    "single": lambda v: v.single,
    "int": lambda v: v.number,
    "float": lambda v: v.number / 2,
    "scalar": lambda v: np.float32(v.number),
    "tuple": lambda v: (v.number, 1),
    "list": lambda v: [v.array, v.ndarray],
    "dtype": lambda v: "float32",
    "layout": lambda v: "aB4b",
}
FIXED = {
    "frame": lambda v: v.frame,
    "tensor": lambda v: v.tensor,
    "mask": lambda v: v.integers > 0,
    "total": lambda v: v.array.sum(),
    "size": lambda v: (3, 5),
    "numeric": lambda v: "numeric",
    "scheme": lambda v: "fp8",
    "sum": lambda v: np.sum,
    "add": lambda v: np.add,
    "call": lambda v: "__call__",
    "cpu": lambda v: "cpu",
    "ba": lambda v: "ba",
    "1": lambda v: 1,
    "2": lambda v: 2,
}
# What chance would not find, or should not be left to it.
GIVEN = {
    "pad": ["pair pair constant_values=pair", "array int constant_values=int",
            "vector 1 constant_values=vector"],
    "take": ["int int", "pair pair", "blocked pair int"],
    "roll": ["pair pair", "ndarray pair pair"],
    "repeat": ["pair pair"],
    "where": ["mask int int", "pair pair int"],
    "clip": ["array int int", "pair pair pair"],
    "axpby": ["int array int ndarray"],
    "full": ["pair pair", "int int"],
    "quantize": ["array float int", "ndarray pair pair axis=int"],
    "dequantize": ["bytes float int"],
    "from_physical": ["ndarray ba"],
    "isdtype": ["dtype numeric"],
    "Array.__array_ufunc__": ["array add call array int"],
    "Array.__hash__": ["total"],
    "Array.to_device": ["array cpu"],
    "image.to_tensor": ["frame size=size"],
    "image.from_tensor": ["tensor"],
    "image.resize": ["array size"],
    "image.placement": ["size size"],
    "weights.encode": ["ndarray scheme"],
}  # fmt: skip
# They read or write files, change settings, take a function or another library's object, or give
# memory that is undefined or has its own address in it.
NOT_OF_ARRAYS = """
    configure set_num_threads load save export explain fuse guess_layout empty empty_like
    np.empty_like image.from_config weights.wrap weights.convert Array.tofile
    Array.__array_function__
    Array.__tvm_ffi_object__ Array.__reduce_ex__ Array.__dlpack__ Array.__new__
""".split()  # noqa: SIM905


def public_functions():
    for prefix, module in [
        ("", nl),
        *((f"{m}.", getattr(nl, m)) for m in ("linalg", "fft", "image", "weights")),
    ]:
        for name in module.__all__:
            if callable(value := getattr(module, name)) and not inspect.isclass(value):
                yield prefix + name, value
    for name in dir(nl.Array):
        value = inspect.getattr_static(nl.Array, name)
        is_public = not name.startswith("_") or name.endswith("__")
        if is_public and (inspect.isfunction(value) or isinstance(value, _core.Replayed)):
            yield f"Array.{name}", value
    yield "Array.__getitem__", nl.Array.__getitem__
    yield "Array.__setitem__", nl.Array.__setitem__
    for function in (*_FUNCTIONS, np.add, np.power, np.less, np.dot, np.put, np.cumsum):
        yield f"np.{function.__name__}", function
    yield "fused", nl.fuse(lambda x, a, b: nl.where(x > 0, x + a, x * b))
    yield "fused with an axis", nl.fuse(lambda x, axis, by: (x * by).sum(axis))


FUNCTIONS = {name: value for name, value in public_functions() if name not in NOT_OF_ARRAYS}


class Values:
    """The same objects for all calls of one side."""

    def __init__(self, seed):
        self.rng, square = random.Random(seed), (2, 2)
        self.ndarray, self.pair, self.single = np.zeros(square), np.zeros(2, int), np.zeros((), int)
        self.array, self.integers = nl.zeros(square), nl.zeros(square, dtype="int64")
        self.blocked, self.bytes = nl.zeros(square, layout="aB4b"), nl.zeros(square, dtype="int8")
        self.row, self.element = nl.zeros(3), nl.zeros((), dtype="int64")
        self.vector, self.number = np.zeros(2), 0
        self.frame, self.tensor = np.zeros((4, 4, 3), np.uint8), np.zeros((1, 3, 2, 2), np.float32)
        self.arrays = [value for value in vars(self).values() if hasattr(value, "shape")]

    def change(self):
        for array in self.arrays:
            numbers = self.rng.choices([0, 1, 1, 2], k=array.size)
            array[...] = np.reshape(numbers, array.shape)


def plain(value, arguments):
    """All that a caller can tell of a result."""
    same_as = [n for n, argument in enumerate(arguments) if argument is value]
    if isinstance(value, nl.Array):
        return repr(value.layout), value.dtype, value._flags, repr(value.tolist()), same_as
    if isinstance(value, np.ndarray):
        return value.dtype, value.strides, repr(value.tolist()), same_as
    if isinstance(value, list | tuple):
        return type(value), [plain(entry, arguments) for entry in value]
    if isinstance(value, nl.weights.Encoded):
        return plain(value.decode(), arguments)
    assert type(value).__name__ != "Box"
    return type(value), repr(value) if " at 0x" not in repr(value) else None


def outcome(function, template, values, numbers):
    values.change()
    words = [word.rpartition("=") for word in template]
    made = []
    for (name, _, kind), values.number in zip(words, numbers):
        made.append((name, (KINDS | FIXED)[kind](values)))
    args, kwargs = [arg for name, arg in made if not name], {n: arg for n, arg in made if n}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            assert "Box" not in str(error) and "recording" not in str(error)
            return False, type(error), str(error)
    told = [str(warning.message) for warning in caught]
    after = [array.tobytes() for array in values.arrays]
    return result is not NotImplemented, plain(result, [arg for _, arg in made]), told, after


def colliding(template):
    """All numbers are equal in the call that is recorded. Then each in turn is another."""
    for first in 0, 1:
        yield from [[first] * len(template)] * 2
        for place, word in enumerate(template):
            for other in (-1, 2) if word.endswith(("int", "float", "scalar", "tuple")) else ():
                yield [other if n == place else first for n in range(len(template))]


def candidates(name, function, rng):
    yield from (text.split() for text in GIVEN.get(name.removeprefix("np."), []))
    yield []
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    keywords = [p.name for p in parameters if p.default is not p.empty]
    least = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    kinds = list(KINDS)
    arrays = kinds[:6] if name.startswith("Array.") else [*kinds[:6], *kinds]
    while True:
        count = max(least + rng.choice([0, 0, 1, 2]), 1)
        template = [rng.choice(arrays), *rng.choices([*kinds, *arrays[:4], "int"], k=count - 1)]
        if keywords and rng.random() < 0.3:
            template.append(f"{rng.choice(keywords)}={rng.choice(kinds)}")
        yield template


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replay_changes_nothing(name):
    function, rng, found = FUNCTIONS[name], random.Random(f"{name} {SEEDS}"), 0
    trials = Values(0)
    for tried, template in enumerate(itertools.islice(candidates(name, function, rng), 20 * TRIES)):
        with replay_off():
            works = any(outcome(function, template, trials, [n] * 9)[0] for n in (0, 1))
        if not works and tried % 25:  # a few that fail must fail alike
            continue
        on, off = Values(tried), Values(tried)
        for numbers in colliding(template):
            with replay_off():
                expected = outcome(function, template, off, numbers)
            assert outcome(function, template, on, numbers) == expected, template
        found += works
        if found >= max(TEMPLATES, SEEDS) + len(GIVEN.get(name, [])) or (found and tried > TRIES):
            break
    assert found, f"no arguments suit {name}; add some to GIVEN"

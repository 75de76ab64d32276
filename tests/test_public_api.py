"""Programs written against a release keep working: its names, parameters and flags stay.

Each line of `public_api.txt` is a promise. To promise what a release adds, append the new lines
from `python tests/test_public_api.py`.
"""

import ast
import inspect
from inspect import Parameter
from pathlib import Path

import click
import pytest

import ndlayout as nl
from ndlayout._cli import main

SUBMODULES = "cuda", "ffi", "fft", "image", "linalg", "ncnn", "nd4j", "onednn", "torch", "weights"
# These are not in `__all__`.
UNLISTED = {
    *SUBMODULES,
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"),
    *("int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
    *("__version__", "__array_api_version__", "__array_namespace_info__"),
}
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
# These make a class work, and another implementation may do without them.
MACHINERY = {
    *("__init__", "__new__", "__del__", "__getattr__", "__setattr__", "__delattr__"),
    *("__getnewargs__", "__replace__", "__reduce__", "__reduce_ex__"),
}
# Classes that users meet only as results, and so whose own names and homes are free to change.
RESULTS = {
    "Comparison": lambda: nl.compare([1], [2]),
    "Comparisons": lambda: nl.compare({}, {}),
    "Mismatch": lambda: nl.compare([1], [2]).largest,
    "Guesses": lambda: nl.guess_layout(bytes(range(64)), nl.arange(64, dtype="u1")),
    "Guess": lambda: RESULTS["Guesses"]()[0],
    "Explanation": lambda: nl.explain(nl.ones(2).copy),
    "Subarrays": lambda: nl.ones((2, 2)).subarrays(0),
    "LayoutSubarrays": lambda: nl.Layout("C", (2, 2)).subarrays(0),
}


class Source(str):
    """A default, as it is written in the file."""

    __repr__ = str.__str__


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("ndlayout")


def signature_of(value, method=False):
    """Without annotations or `self`, and with each default as text."""

    def plain(parameter):
        default = parameter.default
        if default is not Parameter.empty:
            default = Source("..." if repr(default).startswith("<") else repr(default))
        return parameter.replace(annotation=Parameter.empty, default=default)

    parameters = list(inspect.signature(value).parameters.values())
    return inspect.Signature(map(plain, parameters[1:] if method else parameters))


def parse(text):
    """The inverse of `str` for what `signature_of` gives."""
    tree = ast.parse(f"lambda {text[1:-1]}: 0", mode="eval")
    for defaults in tree.body.args.defaults, tree.body.args.kw_defaults:
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    return inspect.signature(eval(compile(ast.fix_missing_locations(tree), text, "eval")))


def breaks(old, new):
    """The parameters through which a call that suited `old` may now fail or mean something else."""
    now = list(new.parameters.values())
    broken, matched = [], set()
    for position, was in enumerate(old.parameters.values()):
        if was.kind in VARIADIC:
            moved = was.kind is Parameter.VAR_POSITIONAL
            candidates = now[position : position + 1] if moved else now
            found = [p for p in candidates if p.kind is was.kind]
        elif was.kind is Parameter.POSITIONAL_ONLY:  # no caller can use its name
            found = [p for p in now[position : position + 1] if p.kind in POSITIONAL]
        else:
            candidates = now if was.kind is Parameter.KEYWORD_ONLY else now[position : position + 1]
            kinds = was.kind, Parameter.POSITIONAL_OR_KEYWORD
            found = [p for p in candidates if p.name == was.name and p.kind in kinds]
        matched.update(p.name for p in found)
        if not found or was.default not in (Parameter.empty, found[0].default):
            broken.append(was.name)
    required = (p.name for p in now if p.default is Parameter.empty and p.kind not in VARIADIC)
    return broken + [name for name in required if name not in matched]


def find(path):
    """The object, and whether it takes `self`."""
    parent, _, name = path.rpartition(".")
    if path in RESULTS:
        return type(RESULTS[path]()), False
    owner = find(parent)[0] if parent else nl
    if inspect.ismodule(owner):
        assert name in owner.__all__ or path in UNLISTED
        return getattr(owner, name), False
    if name in getattr(owner, "__dataclass_fields__", ()):
        return None, False
    member = inspect.getattr_static(owner, name)
    assert member is not None
    assert member is not vars(object).get(name)
    value = getattr(owner, name)
    return value, not isinstance(member, staticmethod) and not inspect.ismethod(value)


def members(kind):
    names = {*getattr(kind, "__dataclass_fields__", ())}
    for base in filter(is_ours, kind.__mro__):
        for name, value in vars(base).items():
            special = name.endswith("_") and (callable(value) or isinstance(value, property))
            if not name.startswith("_") or (special and name not in MACHINERY):
                names.add(name)
    return sorted(names)


def python_lines(path):
    value, method = find(path)
    # NumPy's own objects have the parameters of whichever NumPy is installed.
    has_own = callable(value) and is_ours(inspect.unwrap(value)) and not is_opaque(path, value)
    signature = str(signature_of(value, method)) if has_own else ""
    yield path if signature == "(*args, **kwargs)" else path + signature
    if isinstance(value, type) and is_ours(value):
        for name in members(value):
            yield from python_lines(f"{path}.{name}")


def is_opaque(path, value):
    """Users construct no results, and Python calls most special methods itself, by position."""
    if isinstance(value, type):
        return issubclass(value, Exception) or path in RESULTS
    name = path.rpartition(".")[2]
    called_by_name = name.startswith(("__array", "__dlpack", "__call"))
    return name.startswith("__") and not called_by_name


def command_lines():
    context = click.Context(main, **main.context_settings)
    commands = {f"ndlayout {n}": main.get_command(context, n) for n in main.list_commands(context)}
    for title, command in {"ndlayout": main, **commands}.items():
        yield f"$ {title}"
        parameters = command.get_params(context)
        arguments = [p for p in parameters if isinstance(p, click.Argument)]
        for parameter in parameters:
            facts = parameter.to_info_dict()
            flags = [*parameter.opts, *parameter.secondary_opts]
            if parameter in arguments:
                flags = [f"<{arguments.index(parameter) + 1}>"]
            values = 0 if facts.get("is_flag") else parameter.nargs
            default = "" if facts["default"] in (None, False) else f", default {facts['default']}"
            for flag in flags:
                yield f"$ {title} {flag} takes {values}{default}"
                if parameter.multiple:
                    yield f"$ {title} {flag} repeats"
                if parameter.required:
                    yield f"$ {title} {flag} required"


def current_lines():
    for name in sorted({*nl.__all__, *UNLISTED, *RESULTS}):
        yield from python_lines(name)
    for module in SUBMODULES:
        for name in sorted(getattr(nl, module).__all__):
            yield from python_lines(f"{module}.{name}")
    yield from command_lines()


def released(commands):
    lines = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    return [line for line in lines if line.startswith("$") == commands]


def test_names_and_parameters_stay():
    broken = {}
    for line in released(commands=False):
        path, bracket, parameters = line.partition("(")
        try:
            value, method = find(path)
        except (AttributeError, AssertionError):
            broken[line] = "is gone"
            continue
        if bracket and breaks(parse(bracket + parameters), now := signature_of(value, method)):
            broken[line] = f"is now {now}"
    assert broken == {}


def test_commands_and_flags_stay():
    old, new = set(released(commands=True)), set(command_lines())
    assert {line for line in old - new if not line.endswith("required")} == set()
    required = (line for line in new - old if line.endswith("required"))
    assert [line for line in required if line.rsplit(" ", 2)[0] in old] == []


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(x, /, a, b=1, *, c=None)", []),
        ("(y, a=0, b=1, c=None, *, d=2, **more)", []),
        ("(x, /, a, b=1)", ["c"]),
        ("(x, /, a, b=2, *, c=None)", ["b"]),
        ("(x, /, a, b=1, *, c)", ["c"]),
        ("(x, /, a, *, b=1, c=None)", ["b"]),
        ("(x, a, /, b=1, *, c=None)", ["a", "a"]),
        ("(x, /, z, b=1, *, c=None)", ["a", "z"]),
        ("(x, /, a, d=0, b=1, *, c=None)", ["b"]),
        ("(x, /, a, b=1, *, c=None, d)", ["d"]),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(parse("(x, /, a, b=1, *, c=None)"), parse(new)) == broken


if __name__ == "__main__":
    print(*current_lines(), sep="\n")

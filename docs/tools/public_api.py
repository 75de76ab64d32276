"""Shows mkdocstrings the package as `help()` sees it, and nothing private.

Reading the source is not enough: factories make many of the functions, and the C core wraps them.
"""

import ast
import inspect
import re
import textwrap

import griffe

import ndlayout as nl

SUBMODULES = "cuda", "ffi", "fft", "image", "linalg", "ncnn", "nd4j", "onednn", "weights"
# These make a class work, and tell its user nothing.
MACHINERY = {
    *("__init__", "__new__", "__del__", "__getattr__", "__setattr__", "__delattr__", "__replace__"),
    *("__getnewargs__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"),
}


class PublicApi(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        pkg.members.clear()
        pkg.imports.clear()
        pkg.exports = pkg.docstring = None
        _add_names(pkg, nl, [*nl.__all__, "__array_namespace_info__"])
        for name in SUBMODULES:
            module = getattr(nl, name)
            pkg.set_member(name, griffe.Module(name, docstring=_docstring(module.__doc__)))
            _add_names(pkg[name], module, module.__all__)
        for name, result in _results().items():
            pkg.set_member(name, _class(name, type(result), constructed=False))


def _results():
    """Users meet these classes only as results, and cannot import them."""
    comparison = nl.compare([1], [2])
    guesses = nl.guess_layout(bytes(range(64)), nl.arange(64, dtype="u1"))
    return {
        "Comparison": comparison,
        "Comparisons": nl.compare({}, {}),
        "Mismatch": comparison.largest,
        "Guesses": guesses,
        "Guess": guesses[0],
        "Explanation": nl.explain(nl.ones(2).copy),
        "Subarrays": nl.ones((2, 2)).subarrays(0),
        "LayoutSubarrays": nl.Layout("C", (2, 2)).subarrays(0),
    }


def _add_names(parent, module, names):
    for name in names:
        value = getattr(module, name)
        if callable(value) and _is_ours(value):
            parent.set_member(name, (_class if inspect.isclass(value) else _function)(name, value))


def _is_ours(value):
    return value.__module__.startswith("ndlayout")


def _class(name, kind, constructed=True):
    own = [base for base in reversed(kind.__mro__) if _is_ours(base)]
    members = {key: value for base in own for key, value in vars(base).items()}
    fields = {key: text for base in own for key, text in _fields(base)}
    described, special = griffe.Class(name), []
    if constructed and "__init__" in members:
        described.set_member("__init__", _function("__init__", kind))
    # Fields keep their order, since one's comment may build on the one before.
    others = sorted(members.keys() - fields.keys() - MACHINERY, key=str.lower)
    for key in [*fields, *others]:
        value = members.get(key)
        if key.startswith("_") and key != "__call__":
            if key.endswith("_") and (callable(value) or isinstance(value, property)):
                special.append(f"`{key}`")
        elif key in fields or inspect.isdatadescriptor(value):
            text = fields.get(key, value.__doc__)
            described.set_member(key, griffe.Attribute(key, docstring=_docstring(text)))
        else:
            method = getattr(kind, key)
            takes_self = not isinstance(value, staticmethod | classmethod)
            described.set_member(key, _function(key, method, skipped=1 if takes_self else 0))
    ending = f"\n\nSpecial methods: {', '.join(special)}." if special else ""
    described.docstring = _docstring(inspect.getdoc(kind) + ending)
    return described


def _fields(kind):
    """Each annotated attribute, with the string below it or the comment beside it."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
    except (OSError, TypeError):  # the core's
        return
    lines, body = source.splitlines(), ast.parse(source).body[0].body
    for field, following in zip(body, [*body[1:], None]):
        if isinstance(field, ast.AnnAssign):
            comment = re.search(r"# (?!type:)(.*)", lines[field.end_lineno - 1])
            text = following.value.value if isinstance(following, ast.Expr) else ""
            yield (
                field.target.id,
                text or (f"{comment[1][0].upper()}{comment[1][1:]}." if comment else ""),
            )


def _function(name, value, skipped=0):
    try:
        parameters = list(inspect.signature(value).parameters.values())[skipped:]
    except ValueError:  # some of NumPy's have none
        parameters = inspect.signature(lambda *args, **kwargs: None).parameters.values()
    return griffe.Function(
        name,
        parameters=griffe.Parameters(*map(_parameter, parameters)),
        docstring=None if inspect.isclass(value) else _docstring(inspect.getdoc(value)),
    )


def _parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default="..." if default and default.startswith("<") else default,
    )


def _docstring(text):
    """With its examples fenced, since Markdown takes `>>>` for a quotation."""
    if not text:
        return None
    fenced = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", inspect.cleandoc(text))
    return griffe.Docstring(fenced)

"""From any format string to a pattern."""

import re
from functools import lru_cache

from .errors import LayoutError, RankError, Shape
from .grammar import parse_plain, parse_tag, positive, with_options
from .pattern import LETTERS, MAX_LENGTH, Pattern, needs_dtype, spell_with
from .tvm import parse_tvm
from .vendors import NOTATIONS, VENDORS, NativeDims, Parameter, Vendor
from .xla import parse_xla

_BY_NAME = {vendor.name.lower(): vendor for vendor in VENDORS}
_SEPARATOR = re.compile(r",(?![^{]*\}|[^[(]*[])])")  # a comma within brackets separates nothing
_PARAMETER = re.compile(r"(\w+)=([0-9]+)|(pack)([0-9]+)")


def parse(text: str, shape: Shape, itemsize: float | None) -> Pattern:
    """The pattern that `text` names for an array of this shape."""
    return parse_with_letters(text, shape, itemsize)[0]


def parse_with_letters(text: str, shape: Shape, itemsize: float | None) -> tuple[Pattern, str]:
    """Also the letter by which an option names each axis, or a space where it has none."""
    if len(text) > MAX_LENGTH:
        raise LayoutError(f"it has {len(text)} characters; the limit is {MAX_LENGTH}")
    head, *options = map(str.strip, _SEPARATOR.split(text))
    prefix, colon, name = head.partition(":")
    if head.lower().startswith("ncnn:pack"):
        head, options = "ncnn", [name.lower(), *options]

    if head.lower() in _BY_NAME:
        return _expand(_BY_NAME[head.lower()], options, shape, itemsize)
    if not colon:
        try:
            pattern, letters = _parse_unprefixed(head, len(shape), *options)
        except LayoutError:
            if known := [v.name for v in VENDORS if v.name.startswith(f"{head.lower()}:")]:
                raise LayoutError(f"{head!r} is a vendor; name one of {', '.join(known)}") from None
            raise
    elif prefix.lower() == "xla":
        pattern = parse_xla(name.replace(" ", ""), itemsize)
        letters = LETTERS[: pattern.ndim]
        pattern = with_options(pattern, letters, options)
    elif prefix.lower() == "tvm":
        pattern, letters, options = parse_tvm(name, options)
        pattern = with_options(pattern, letters, options)
    else:
        import difflib

        names = [vendor.name for vendor in VENDORS + NOTATIONS]
        nearest = difflib.get_close_matches(head, names) or names
        raise LayoutError(
            f"{head!r} is no vendor format; did you mean {', '.join(map(repr, nearest))}? "
            "`ndlayout formats` lists them all"
        )
    if pattern.ndim != len(shape):
        raise _rank_error(f"{pattern.ndim}", shape)
    return pattern, letters


def vendor_of(text: str) -> Vendor | None:
    """The row of the table that a format names."""
    return _BY_NAME.get(text.partition(",")[0].strip().lower())


def stored_meaning(text: str, itemsize: float) -> str:
    """A format in a file's metadata keeps the defaults that it had when such files began."""
    lower = text.strip().lower()
    if itemsize == 0.5 and lower.startswith("ascend:") and "c0=" not in lower:
        return f"{text},c0=16"
    return text


def familiar_name(pattern: Pattern) -> str | None:
    """A guess at a runtime's name for it: activations keep their batch whole and first."""
    weights = {4: "oihw", 5: "oidhw"}.get(pattern.ndim)
    if weights is None:
        return None
    batch_first = pattern.entries[0].axis == 0 and sum(p.axis == 0 for p in pattern.entries) == 1
    return spell_with(pattern, "nc" + weights[2:] if batch_first else weights)


@lru_cache(maxsize=256)
def _parse_unprefixed(head: str, ndim: int, *options: str) -> tuple[Pattern, str]:
    try:
        return parse_plain(head, list(options), ndim)
    except LayoutError:
        meanings = [
            f"{vendor.name!r} (memory {vendor.memory!r}){vendor.note and '. '}{vendor.note}"
            for name, vendor in _BY_NAME.items()
            if name.partition(":")[2] == head.lower() != "" and not _is_tag(head)
        ]
        if not meanings:
            raise
    raise LayoutError(f"a vendor's name needs its prefix; it can mean {' or '.join(meanings)}")


def _is_tag(text: str) -> bool:
    try:
        return bool(parse_tag(text))
    except LayoutError:
        return False


def _expand(
    vendor: Vendor, options: list[str], shape: Shape, itemsize: float | None
) -> tuple[Pattern, str]:
    named = vendor.axes.replace("*", "")
    spare = [letter for letter in LETTERS if letter not in named]
    others = len(shape) - len(named)
    is_open = "*" in vendor.axes
    if not 0 <= others <= (len(spare) if is_open else 0):
        raise _rank_error(f"{len(named)} to {len(LETTERS)}" if is_open else str(len(named)), shape)
    if vendor.native:
        options = _with_native_dims(vendor.native, options, shape, itemsize)
    values, options = _take_parameters(vendor, options)
    unset = [parameter for parameter in vendor.parameters if parameter.name not in values]
    values |= {parameter.name: _default(vendor, parameter, itemsize) for parameter in unset}

    memory = vendor.variant(shape, values) if vendor.variant else vendor.memory.format(**values)
    star = "".join(spare[:others])
    tag, *own_options = memory.replace("*", star).split(",")
    pattern, letters = (
        parse_tag(tag, vendor.axes.replace("*", star)) if tag else parse_plain("C", [], 0)
    )
    # Only the row's own letters can be named in an option.
    visible = "".join(letter if letter in named else " " for letter in letters)
    pattern = with_options(with_options(pattern, letters, own_options), visible, options)
    return pattern._replace(sized=any(parameter.narrow for parameter in unset)), visible


def _with_native_dims(
    native: NativeDims, options: list[str], shape: Shape, itemsize: float | None
) -> list[str]:
    dims = [option for option in options if option.lower().startswith("dims=")]
    if not dims:
        return options
    meaning = native(dims[0].partition("=")[2], shape, itemsize)
    if clashes := [option for option in options if option != dims[0] and option not in meaning]:
        raise LayoutError(
            f"dims= gives the whole layout ({','.join(meaning)}); leave out {','.join(clashes)!r}"
        )
    return meaning


def _default(vendor: Vendor, parameter: Parameter, itemsize: float | None) -> int:
    name = parameter.name
    if parameter.default is None:
        raise LayoutError(
            f"it needs {name} ({parameter.meaning}), as in "
            f"'{vendor.name},{name}={parameter.usual[0]}'"
            + (", or all the native dims, as in 'dims=[1,6,80,80,16]'" if vendor.native else "")
        )
    if not parameter.narrow:
        return parameter.default
    if itemsize is None:
        raise needs_dtype()
    return dict(parameter.narrow).get(int(8 * itemsize), parameter.default)


def _take_parameters(vendor: Vendor, options: list[str]) -> tuple[dict[str, int], list[str]]:
    known = [parameter.name for parameter in vendor.parameters]
    values: dict[str, int] = {}
    rest = []
    for option in options:
        match = _PARAMETER.fullmatch(option.lower())
        if not match or match[1] == "tail":
            rest.append(option)
            continue
        name = match[1] or match[3]
        if name not in known or name in values:
            takes = f"{' and '.join(known)}, once" if known else "no parameters"
            raise LayoutError(f"cannot use {option!r}: {vendor.name!r} takes {takes}")
        values[name] = positive(match[2] or match[4], option)
    return values, rest


def _rank_error(expected: str, shape: Shape) -> RankError:
    return RankError(
        f"it is for {expected} axes, not {len(shape)}; use a format with a letter for each axis"
    )

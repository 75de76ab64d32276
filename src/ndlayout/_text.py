"""Words for people, which the library's reports and the commands share."""

import re
from urllib.parse import unquote


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Names from a file must not move the cursor or start an escape sequence."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: list[list[str]]) -> list[str]:
    """Lines whose cells stand in columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def mangled(name: str) -> str:
    """A file's name cannot have every character, so tools replace or escape them."""
    return re.sub(r"[\W_]+", "_", unquote(name)).strip("_")


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """It puts layer2 before layer10, whatever the punctuation."""
    parts = re.findall(r"(\D*)0*(\d*)", mangled(name))
    return [(text, len(digits), digits) for text, digits in parts]

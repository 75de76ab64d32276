"""Parses orders, tags and their options.

format = (order | tag) ("," option)*
order  = "C" | "F"
tag    = (letter | block letter ["(" weight ")"])+
option = ("align" | "stride" | "pad") "=" letter ":" number | "tail=" number
"""

import re
from collections import Counter
from typing import NamedTuple

from .errors import LayoutError
from .form import Gap
from .pattern import LETTERS, Pattern, TagEntry

# A named tag's letters stand for axes in the order of the first of these that has them all.
ALPHABETS = ("ncdhw", "goidhw", "tnc", "ldnc", "ldigo", "x")

_WORD = re.compile(r"([0-9]+)?([A-Za-z])(?(1)(?:\(([0-9]+)\))?)")
_AXIS_OPTION = re.compile(r"(align|stride|pad)=([A-Za-z]):([0-9]+)")
_TAIL_OPTION = re.compile(r"tail=([0-9]+)")


class _Word(NamedTuple):
    letter: str
    block: int  # 0 for a whole axis
    weight: int  # 0 unless stated


def parse_plain(head: str, options: list[str], ndim: int) -> tuple[Pattern, str]:
    """The pattern, and the letters of its axes. Only an order takes its rank from `ndim`."""
    if head in ("C", "F"):
        pattern, letters = Pattern.plain(range(ndim)[:: 1 if head == "C" else -1]), LETTERS[:ndim]
    else:
        pattern, letters = parse_tag(head)
    return with_options(pattern, letters, options), letters


def with_options(pattern: Pattern, letters: str, options: list[str]) -> Pattern:
    pads, gaps, tail = list(pattern.pads), list(pattern.gaps), pattern.tail
    settled = set()
    for option in options:
        if match := _AXIS_OPTION.fullmatch(option):
            name, letter, number = match[1], match[2].lower(), positive(match[3], option)
            if letter not in letters:
                raise LayoutError(
                    f"option {option!r} names axis {letter!r}, but the axes are "
                    f"{', '.join(letters.replace(' ', '')) or 'unnamed'}"
                )
            if name == "pad":
                pads[letters.index(letter)], subject = number, f"extent of {letter!r}"
            else:
                gaps[letters.index(letter)], subject = Gap(name, number), f"stride of {letter!r}"
        elif match := _TAIL_OPTION.fullmatch(option):
            tail, subject = positive(match[1], option), "tail"
        else:
            raise LayoutError(
                f"{option!r} is not an option; write align=AXIS:BYTES, stride=AXIS:BYTES, "
                "pad=AXIS:EXTENT or tail=BYTES, as in 'hwc,align=h:64'"
            )
        if subject in settled:
            raise LayoutError(f"option {option!r} sets the {subject} a second time; keep one")
        settled.add(subject)
    return pattern._replace(pads=tuple(pads), gaps=tuple(gaps), tail=tail)


def parse_tag(tag: str, letters: str | None = None) -> tuple[Pattern, str]:
    """`letters` gives the logical order of the axes; by default the tag's own letters do."""
    words = _scan(tag)
    whole = [word.letter for word in words if not word.block]
    for letter, count in Counter(whole).items():
        if count > 1:
            raise LayoutError(
                f"axis {letter!r} appears {count} times; a block needs its size, as in 'nChw16c'"
            )
    for letter, block, _ in words:
        if letter not in whole:
            raise LayoutError(
                f"block '{block}{letter}' has no axis {letter!r} to be a part of; "
                "write both, as in 'nChw16c'"
            )

    letters = letters or _bind(whole)
    levels = {letter: _levels(words, letter) for letter in letters}
    entries = tuple(
        TagEntry(letters.index(word.letter), levels[word.letter].get(place, 0), word.block)
        for place, word in enumerate(words)
    )
    return Pattern.plain(range(len(letters)))._replace(entries=entries), letters


def _scan(tag: str) -> list[_Word]:
    if not tag:
        raise LayoutError("it has no tag; write one such as 'C', 'nhwc' or 'aBcd16b'")
    words, column = [], 0
    while column < len(tag):
        match = _WORD.match(tag, column)
        if not match:
            raise LayoutError(
                f"cannot read {tag[column:]!r} at column {column + 1}; a tag is made of axis "
                "letters and of blocks such as '16c'"
            )
        block, weight = (positive(text, match[0]) if text else 0 for text in match.group(1, 3))
        words.append(_Word(match[2].lower(), block, weight))
        column = match.end()
    return words


def _levels(words: list[_Word], letter: str) -> dict[int, int]:
    """The level of each block of an axis, by its place in the tag."""
    places = [place for place, word in enumerate(words) if word.letter == letter and word.block]
    if any(words[place].weight for place in places):
        places.sort(key=lambda place: (words[place].weight, words[place].block), reverse=True)
        expected = 1
        for word in (words[place] for place in reversed(places)):
            if word.weight != expected:
                raise LayoutError(
                    f"block '{word.block}{letter}' should have the weight ({expected}): each "
                    "block of that axis must state the product of the lighter ones"
                )
            expected *= word.block
    return {place: level for level, place in enumerate(places, 1)}


def logical_order(used: str, *more_alphabets: str) -> str:
    """These letters in the order of the first alphabet that has them all; empty if none has."""
    for alphabet in (LETTERS[: len(used)], *ALPHABETS, *more_alphabets):
        if set(used) <= set(alphabet):
            return "".join(letter for letter in alphabet if letter in used)
    return ""


def _bind(used: list[str]) -> str:
    """The letters of a tag in logical order."""
    if letters := logical_order("".join(used)):
        return letters
    raise LayoutError(
        f"the letters {''.join(used)!r} name no set of axes; use exactly "
        f"{LETTERS[: len(used)]!r} for {len(used)} axes, or letters from one of "
        f"{', '.join(ALPHABETS[:-1])}"
    )


def positive(digits: str, context: str) -> int:
    if not 0 < int(digits) < 2**63:
        raise LayoutError(f"the number in {context!r} must be between 1 and 2**63 - 1")
    return int(digits)

"""Plans a pass with a "dot" node: sorting tokens by expert, storing them as records, multiplying.

    for each matrix, block of tokens, block of units:       a unit is a strip; along rows, a period
        for each chunk of the inner axis, and each unit:
            unpack that much into a panel
            for each tile of tokens: totals += panel x records
        write the totals

A task is one unit, for a share of the blocks of tokens. Each result has one order of terms, however
tasks are handed out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._expr import Expr
from ..._layout import Layout
from ..._llvm.target import CACHE_LINE, Target, whole_lines
from ..._lower.codes import codes_of
from ..._lower.dot import (
    BIAS,
    BLOCK,
    EXPERTS,
    GROUPS,
    NEVER,
    Access,
    Dot,
    access_of,
    bias_dtype,
    pitch_of,
)
from ..._lower.stage import SCRATCH
from ..._symbols import either, exceeds, maximum, minimum
from .spec import (
    ActivationSpec,
    AnySpec,
    ProductSpec,
    Record,
    SortingSpec,
    Word,
    lanes_of,
    registers_of,
    shift_of,
)

EXACT_DIGITS = 3  # of an activation, by default
TOKEN_BLOCK, _LEAST_BLOCK = 256, 32
_USUAL_THREADS = 16  # of a program that calls an export
FEW_TOKENS = 16  # for which memory sets the pace
TERMS_PER_BYTE = 16  # about as many products take the time in which a copy moves a byte


class Part(NamedTuple):
    title: str
    operands: tuple[int, ...]
    spec: AnySpec
    tasks: int
    nbytes: int  # as if it moved them
    buffer_bytes: int = 0

    def describe(self) -> list[str]:
        if not isinstance(spec := self.spec, ProductSpec):
            return []
        kind = f"{8 * spec.record.digits}-bit integers" if spec.record.digits else "floats"
        way = "from registers" if spec.is_direct else "through panels"
        return [f"multiplies as {kind}, {way}, in {self.tasks} tasks"]


class Product(NamedTuple):
    parts: list[Part]
    words: list[int]
    scratch_bytes: int


def schedule(node: Expr, layouts: Sequence[Layout], target: Target, threads: int) -> Product:
    dot: Dot = node.value
    (x, *operands), period = [1 + arg.value for arg in node.args], dot.period
    extras = dict(zip(dot.extras, operands[len(period.fields) :]))
    (tokens, inner), (matrices, rows, _) = layouts[x].shape, layouts[operands[0]].shape
    readings = [
        access_of(layouts[number], arg.dtype, field)
        for number, arg, field in zip(operands, node.args[1:], period.fields)
    ]
    accesses, pitches = zip(*filter(None, readings))
    if not (tail := dot.columns % len(period.values)):
        accesses = tuple([access._replace(last=0) for access in accesses])
    each = -(-tokens // matrices)
    record, order = _record(dot, accesses, each, target)
    bias = bias_dtype(node)
    spec = ProductSpec(period, accesses, tail, record, node.dtype, bias, dot.extras, dot.along_rows)
    spec = _with_strip(spec, each, rows, target)
    words, buffer_bytes = _blocks(spec, (matrices, rows, dot.columns), tokens, target, threads)

    first_record = whole_lines(4 * (matrices + 1 + tokens)) if EXPERTS in extras else 0
    pitch = whole_lines(tokens * record.nbytes) // (2 * CACHE_LINE) * 2 * CACHE_LINE + CACHE_LINE
    pitch = either(exceeds(tokens, 1), pitch, record.nbytes)  # odd, to spread over the cache's sets
    size = node.args[0].dtype.itemsize
    words |= {
        Word.TOKENS: tokens,
        Word.MATRICES: matrices,
        Word.RECORDS: first_record,
        Word.RECORD_PITCH: pitch,
        Word.INNER: inner,
        Word.X_FIRST: layouts[x]._form.base * size,
        Word.X_PITCH: pitch_of(layouts[x]) * size,
        Word.OUT_FIRST: layouts[0]._form.base * node.dtype.itemsize,
    }
    firsts = {GROUPS: Word.GROUPS_FIRST, EXPERTS: Word.EXPERTS_FIRST}
    words |= {firsts[n]: 4 * layouts[extras[n]]._form.base for n in firsts if n in extras}
    if bias is not None:
        words[Word.BIAS_FIRST] = bias.itemsize * layouts[extras[BIAS]]._form.base
        words[Word.BIAS_PITCH] = bias.itemsize * pitch_of(layouts[extras[BIAS]])

    activations = ActivationSpec(node.args[0].dtype, record, order, EXPERTS in extras)
    values = rows * dot.columns
    work = 2 * values * minimum(matrices, tokens) + values * tokens // TERMS_PER_BYTE
    tasks = words[Word.UNITS] * words[Word.SHARES]
    parts = [
        Part("activations", (SCRATCH, x), activations, tokens, 8 * tokens * inner),
        Part("products", (0, SCRATCH, *operands), spec, tasks, work, buffer_bytes),
    ]
    if EXPERTS in extras:
        parts.insert(0, Part("experts", (SCRATCH, extras[EXPERTS]), SortingSpec(), 1, 0))
    blocks = -(-inner // len(order)) * len(order) // BLOCK
    listed = [words.get(word, 0) for word in list(Word)[:-1]]
    return Product(parts, listed + [n for p in pitches for n in p], first_record + blocks * pitch)


def _record(
    dot: Dot, accesses: tuple[Access, ...], tokens: int, target: Target
) -> tuple[Record, tuple[int, ...]]:
    """Three digits cost a little more for each token than floats do, but less to unpack."""
    codes = codes_of(dot.period, accesses) if target.byte_terms and not dot.along_rows else None
    most = 48 if target.byte_terms == 4 else 6 if codes and codes.top < 64 else 2
    if not codes or (not dot.is_coarse and tokens > most):
        return Record(), tuple(range(BLOCK))
    zero = codes.zero - shift_of(codes.top, target)
    record = Record(1 if dot.is_coarse else EXACT_DIGITS, codes.group, zero, bool(codes.offsets))
    repeats = all(c % BLOCK == codes.order[n % BLOCK] for n, c in enumerate(codes.order))
    return record, codes.order[:BLOCK] if repeats else codes.order


def _with_strip(spec: ProductSpec, tokens: int, rows: int, target: Target) -> ProductSpec:
    lanes, vectors = lanes_of(target), max(registers_of(target) // 8, 2)
    if spec.along_rows:
        return spec._replace(
            lanes=lanes, vectors=math.gcd(vectors, len(spec.period.values) // lanes)
        )
    if not spec.is_by_columns:  # then a scale for each row is read as the codes are
        fields = zip(spec.accesses, spec.period.fields)
        apart = [a._replace(width=0) if field.every == NEVER else a for a, field in fields]
        spec = spec._replace(accesses=tuple(apart))
    spec = spec._replace(spreads=spec.may_spread and target.memory.follows_streams)
    if tokens > 1:
        return spec._replace(lanes=lanes, vectors=vectors)
    is_wide = spec.is_by_columns and rows >= lanes * vectors  # so that a load uses more of its line
    spec = spec._replace(is_paced=not (spec.is_by_columns or target.memory.follows_streams))
    return spec._replace(is_direct=True, lanes=lanes * vectors if is_wide else lanes, vectors=1)


def _blocks(
    spec: ProductSpec, shape: tuple[int, int, int], tokens: int, target: Target, threads: int
) -> tuple[dict[Word, int], int]:
    """A panel takes half of the first cache, and totals a quarter of the second."""
    matrices, rows, columns = shape
    each = -(-tokens // matrices)
    lanes, length, memory = spec.lanes, len(spec.period.values), target.memory
    strip, periods = spec.vectors * lanes, -(-columns // length)
    room = memory.first_cache // 2
    if spec.along_rows:
        chunk = either(exceeds(each, FEW_TOKENS), max(room // (4 * strip * BLOCK), 1), 1) * BLOCK
        units, outputs, panel = periods, length, 4 * length * (chunk + lanes)
    else:
        nbytes = 4 * strip * spec.record.slots * length // BLOCK
        units, outputs, chunk = -(-rows // strip), strip, max(room // nbytes, 1)
        panel = 0 if spec.is_direct else chunk * nbytes
    # Where units are too few for the threads, tokens are shared out further, and unpack them again.
    wanted, used = -(-(threads or _USUAL_THREADS) // units), minimum(matrices, tokens)
    shares = maximum(
        -(-each // TOKEN_BLOCK), minimum(wanted, maximum(used, tokens // _LEAST_BLOCK))
    )
    block = 1 if spec.is_direct else minimum(-(-tokens // -(-shares // used)), TOKEN_BLOCK)
    most = maximum(memory.second_cache // 4 // (4 * outputs * block), 1)
    if spec.is_by_columns and not spec.along_rows:
        chunk = 1 if spec.is_direct else chunk
    elif not spec.along_rows:  # if all records stay in the cache, rows are read in order
        records = minimum(each, block) * spec.record.nbytes * (columns // BLOCK)
        most = either(exceeds(records, memory.second_cache // 2), most, 1)
        chunk = periods if spec.is_direct else chunk
    most = minimum(most, units)
    words = {
        Word.OUTPUTS: columns if spec.along_rows else rows,
        Word.UNITS: units,
        Word.SHARES: shares,
        Word.TOKEN_BLOCK: block,
        Word.UNIT_BLOCK: most,
        Word.SPREAD: either(maximum(exceeds(each, FEW_TOKENS), exceeds(most, 1)), 0, rows // strip),
        Word.CHUNK: chunk,
        Word.PERIODS: columns // length,
        Word.ROWS: rows,
        Word.TOTALS: whole_lines(panel),
    }
    return words, whole_lines(panel) + whole_lines(4 * outputs * block * most)

"""What the planner and the generator need to know about a CPU, or a GPU."""

from typing import NamedTuple

from .._symbols import gcd, maximum

CACHE_LINE = 64  # the usual one: the unit of alignment, of a tile's rows and of streaming
INTERLEAVED_BYTES = 4 * 4096  # the pages from which one run is prefetched at once
LEAST_INTERLEAVED_RUN = 8 * INTERLEAVED_BYTES  # its first pages are not prefetched
LEAST_STREAM_BYTES = 1 << 19  # a smaller output is cheaper to write badly than to fetch again


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


class Memory(NamedTuple):
    """How a core reaches its data."""

    first_cache: int = 32 << 10  # bytes
    ways: int = 8
    second_cache: int = 512 << 10
    cached_bytes: int = 4 << 20  # below this, streaming only costs
    near_bytes: int = 4 << 20  # and below this, prefetching
    streams_well: bool = True  # whether one long run is written faster past the cache
    buffers_well: bool = True  # whether it still is if it has to be put together first
    prefetch_level: int = 1  # the cache to prefetch into
    interleaves_pages: bool = False  # whether a long run comes faster from several pages at once
    follows_streams: bool = True  # whether a dozen runs, read in turn, come faster than one
    line: int = CACHE_LINE  # this core's own

    @property
    def far_bytes(self) -> int:
        """A call that moves so many waits for memory, and not for the shared cache."""
        return 5 * self.near_bytes

    def rows_held(self, cache: int, pitch: int) -> int:
        """How many lines that lie `pitch` bytes apart fit a cache of that size."""
        return cache // maximum(gcd(pitch, cache // self.ways), self.line)


class Costs(NamedTuple):
    """In the time of one shuffle. They were fitted to timings of AVX-512 and AVX2 code on Zen 4."""

    load: float = 1.5
    store: float = 2.0
    operation: float = 2.0
    mask: float = 0.0  # on top of a load or store
    spill: float = 0.5  # for each register
    eviction: float = 2.5  # of a row that is still needed
    line: float = 3.0  # to move one again, or for nothing
    run: float = 1.0  # to start on one, which no prefetcher foresees
    tile: float = 0.5
    loop: float = 10.0  # to start the innermost
    block: float = 25.0


class Target(NamedTuple):
    """The machine description. Planners read its numbers, and never its names."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    masked_itemsizes: tuple[int, ...]  # the item sizes that have masked loads and stores
    converts_half: bool  # whether it has instructions between float16 and float32
    registers: int = 16
    dot_terms: int = 1  # the narrow products that one instruction adds up in a 32-bit lane
    byte_terms: int = 0  # those of bytes that one adds up in any lane; 0 if it cannot multiply them
    scalar_registers: int = 16
    fields: int = 1  # the interleaved channels that one load splits, or one store joins
    costs: Costs = Costs()
    memory: Memory = Memory()

    @property
    def masks_cheaply(self) -> bool:
        """AVX2's masked stores cost as much as a dozen plain ones on AMD's cores."""
        return 1 in self.masked_itemsizes

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

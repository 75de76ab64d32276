"""What an entry of the table of conventions says, and what it is told of a model."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..._layout.errors import Shape
from ..configs import Configs, Settings
from ..decoded import Decoded
from ..tensors import Contents
from .checkpoint import Checkpoint

Kind = Literal["linear", "conv1d", "head", "embedding", "expert", "other"]


class Role(NamedTuple):
    """What a model does with one of its checkpoint's tensors."""

    kind: Kind
    module: str  # as the loader names it, which may not be as the checkpoint does
    stays: str = ""  # why it must stay float in any scheme
    # Loading then asks for `.weight`; in the last case, it can do without.
    initialised: Literal["", "by class", "by parent", "if present"] = ""
    is_in_block: bool = True  # whether it is in a numbered block, if the model has any


class Architecture(NamedTuple):
    roles: Mapping[str, Role]  # by tensor
    linears: Sequence[str]  # the modules that a loader replaces unless it is told not to
    takes_tokens: bool = True
    activation_scales: Mapping[str, int] = {}  # the vectors that AWQ's loader expects, by name
    unexpected: Sequence[str] = ()  # the tensors that the model has no place for
    tied: Sequence[str] = ()  # the modules that share a weight with another
    unloadable: Mapping[str, str] = {}  # by `quant_method`, why it fails on this model

    def spellings(self, tensor: str) -> list[str]:
        """transformers matches its own names of modules, and vLLM the checkpoint's."""
        role, stored = self.roles[tensor], tensor.removesuffix(".weight")
        return [stored] if role.kind == "expert" else list(dict.fromkeys([role.module, stored]))

    def floats(self, weights: Mapping[str, Decoded]) -> list[str]:
        """The modules that a loader must leave alone, in each spelling."""
        encoded = {self.roles[name].module for name in weights}
        left = set(self.linears) - encoded
        aliases = (n for n, role in self.roles.items() if role.module in left)
        return sorted(left | {n.removesuffix(".weight") for n in aliases if n.endswith(".weight")})

    def skip_list(self, weights: Mapping[str, Decoded]) -> list[str]:
        """transformers also skips a module whose name ends in an entry that is no pattern."""
        backwards = sorted(self.roles[name].module[::-1] for name in weights)

        def ends_an_encoded_one(module: str) -> bool:
            position = bisect_left(backwards, module[::-1])
            return position < len(backwards) and backwards[position].startswith(module[::-1])

        return [
            f"^{re.escape(module)}$" if ends_an_encoded_one(module) else module
            for module in self.floats(weights)
        ]


class Writer(NamedTuple):
    families: Sequence[str]  # of schemes
    # Why loaders could not follow if a matrix of this role and (out, in) had that scheme; or "".
    objection: Callable[[Role, Shape, str], str]
    # The config's entries for these weights. It raises if none would make a loader read them right.
    describe: Callable[[Mapping[str, Decoded], Architecture], Settings]


class Convention(NamedTuple):
    """One tool's way of storing a model."""

    name: str
    announced: Callable[[Configs, Contents], Settings | None]  # its settings, if it is the one
    read: Callable[[Checkpoint], None]
    files: Sequence[str] = ()  # besides config.json, those that describe it
    writer: Writer | None = None


def by_method(*methods: str) -> Callable[[Configs, Contents], Settings | None]:
    return lambda configs, _: (
        configs.quantization if method_of(configs.quantization) in methods else None
    )


def method_of(settings: Settings) -> str | None:
    method = settings.get("quant_method", settings.get("method"))
    return None if method is None else str(method).lower()


def one_scheme(weights: Mapping[str, Decoded], loader: str, kind: Callable[[str], object]) -> str:
    """For a config that has one setting for all layers. `kind` is what matters of a scheme."""
    schemes = {kind(weight.scheme): weight.scheme for weight in weights.values()}
    if len(schemes) > 1:
        raise ValueError(
            f"transformers cannot load {loader} with a mix of "
            f"{' and '.join(sorted(schemes.values()))}; encode all weights alike, or as "
            "compressed-tensors, which can mix them"
        )
    return schemes.popitem()[1]


def unless_replaced(role: Role, *kinds: Kind) -> str:
    """The objection to any layer but those that a loader replaces with its own."""
    if role.kind in kinds:
        return ""
    return {
        "conv1d": "its loader leaves layers that are stored as (in, out) alone",
        "head": "its loader leaves the output layer alone",
        "embedding": "an embedding",
        "expert": "transformers merges experts, and then needs them as floats",
    }.get(role.kind, "no linear layer's weight")

"""What llama.cpp calls a transformers model's weights, by the `gguf` package's tables."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from .._dtypes import NDArray

_Sums: TypeAlias = Mapping[str, tuple[NDArray, NDArray]]

# transformers' name, then llama.cpp's, where they differ by more than punctuation.
_ARCHITECTURES = {
    **dict.fromkeys(["mistral", "mixtral"], "llama"),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], "deepseek2"),
    **dict.fromkeys(["mt5", "umt5"], "t5"),
    "cohere": "command-r",
    "falcon_mamba": "mamba",
    "gpt_bigcode": "starcoder",
    "phi": "phi2",
}
# A file has gate and up apart, or as one.
_STACKS = {"gate_up_proj": ("gate", "up", "gate_up"), "up_proj": ("up",), "down_proj": ("down",)}
_BLOCK = re.compile(r"\.(\d+)\.")


def renamed(sums: _Sums, config: Any) -> _Sums:
    """A weight that llama.cpp has no name for keeps the parameter's."""
    import gguf  # slow to import

    if not hasattr(config, "get_text_config"):
        return sums
    config = config.get_text_config()
    kind = _ARCHITECTURES.get(config.model_type, config.model_type).removesuffix("_text")
    numbers = {_letters(name): number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if (number := numbers.get(_letters(kind))) is None:
        return sums
    blocks = 1 + max((int(match[1]) for match in map(_BLOCK.search, sums) if match), default=0)
    table = gguf.get_tensor_name_map(number, blocks)
    names = {name: _names(name, table) for name in sums}
    takers = Counter(new for news in names.values() for new in news)

    entries: dict[str, tuple[NDArray, NDArray]] = {}
    for name, (squares, counts) in sums.items():
        news = [new for new in names[name] if takers[new] == 1]
        entries |= dict.fromkeys(news or [name], (squares, counts))
        if news and kind.startswith("qwen3_5"):
            entries |= _of_qwen35(name, news[0], squares, counts, config)
    return entries


def _of_qwen35(name: str, new: str, squares: NDArray, counts: NDArray, config: Any) -> _Sums:
    """Its GGUF may join layers that have one input, and has the value heads in another order."""
    block, _, part = new.removesuffix(".weight").rpartition(".")
    if joined := {"attn_qkv": "attn_qkv_gate", "ssm_beta": "ssm_beta_alpha"}.get(part):
        return {f"{block}.{joined}.weight": (squares, counts)}
    if part != "ssm_out":
        return {}
    heads = squares.reshape(config.linear_num_key_heads, -1, config.linear_value_head_dim)
    return {name: (squares, counts), new: (heads.swapaxes(0, 1).reshape(1, -1), counts)}


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name)


def _names(name: str, table: Any) -> list[str]:
    module, _, parameter = name.replace("language_model.", "").rpartition(".")
    if parameter in _STACKS and (block := _BLOCK.search(name)):
        known = {new for _, new in table.mapping.values()}
        stacks = [f"blk.{block[1]}.ffn_{part}_exps" for part in _STACKS[parameter]]
        return [f"{stack}.weight" for stack in stacks if stack in known]
    # The tables have some names with the base model's prefix, and others without.
    spellings = module, module.partition(".")[2], f"model.{module}"
    return [f"{new}.weight" for new in map(table.get_name, spellings) if new][:1]

"""NVIDIA's ModelOpt."""

from functools import partial

from ..configs import Configs, Settings
from ..errors import quoted
from ..tensors import Contents
from .checkpoint import Checkpoint, Claim, Layer, group_size, sizes_in
from .convention import Convention, method_of
from .scaled import four_bit_floats, scaled

_FILE = "hf_quant_config.json"
_STACKED = {"weight": ""} | {key: f"_{key}" for key in ("weight_scale", "weight_scale_2")}
_ALGORITHMS = (
    *("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A16_AWQ", "W8A8_SQ_PER_CHANNEL", "W8A16"),
    *("MIXED_PRECISION", None),
)


def _announced(configs: Configs, _: Contents) -> Settings | None:
    settings, beside = configs.quantization, configs.beside(_FILE).get("quantization")
    if (method := method_of(settings)) is not None:
        is_modelopts = method.startswith("modelopt")
    else:  # its earlier releases named no method
        is_modelopts = isinstance(beside, dict) or "quant_algo" in settings
    return {**settings, **(beside if isinstance(beside, dict) else {})} if is_modelopts else None


def _read(checkpoint: Checkpoint) -> None:
    settings, layers = checkpoint.settings, checkpoint.settings.get("quantized_layers")
    entries = [settings, *(layers.values() if isinstance(layers, dict) else ())]
    entries = [entry for entry in entries if isinstance(entry, dict)]
    for algorithm in (entry.get("quant_algo") for entry in entries):
        if algorithm not in _ALGORITHMS:
            raise ValueError(
                f"ModelOpt's quant_algo {quoted(algorithm)} is not supported; start from the float "
                "model"
            )
    groups = sizes_in(entry.get("group_size") for entry in entries)
    checkpoint.each("weight", ("float8", "int8"), partial(scaled, blocks=[(128, 128)]))
    checkpoint.each("weight", ("uint8",), partial(_four_bits, groups))
    checkpoint.each("weight_scale", (), _stacked, _STACKED, weight="")
    checkpoint.drop_cache_scales()


def _stacked(layer: Layer) -> Claim | None:
    """Llama 4's and gpt-oss's experts, which are (experts, in, out), with one scale for all."""
    if "weight" not in layer:
        return None
    if layer.dtype("weight") == "uint8":
        *stack, pairs, rows = layer.shape("weight", 3)
        layer.require(*_STACKED)
        return Claim("modelopt:nvfp4", (*stack, rows, 2 * pairs), list(_STACKED), transposed=True)
    is_float8 = layer.dtype("weight").startswith("float8")
    return scaled(layer) if is_float8 and layer["weight_scale"].layout.size == 1 else None


def _four_bits(groups: set[int], layer: Layer) -> Claim:
    if layer.dtype("weight_scale") == "float8_e4m3fn":
        return four_bit_floats(layer, "weight", "nvfp4:factor=1", "weight_scale", "weight_scale_2")
    *stack, pairs, columns = layer.shape("weight")
    group = group_size(columns, layer.shape("weight_scale")[-1], groups)
    shape = (*stack, 2 * pairs, columns)
    return Claim(f"modelopt:int4,group={group}", shape, ("weight", "weight_scale"))


def read_unannounced(checkpoint: Checkpoint) -> None:
    def refuse(layer: Layer) -> None:
        raise ValueError(
            "ModelOpt and ComfyUI give NVFP4 these names but different bits, and nothing here says "
            f"which it is; put its {_FILE} beside it, or pass convention=modelopt or "
            "convention=comfyui"
        )

    checkpoint.each("weight_scale_2", (), refuse)


MODELOPT: Convention = Convention("modelopt", _announced, _read, [_FILE])

"""transformers quantises and saves; bitsandbytes decodes the saved tensors."""

from functools import partial

import torch
import transformers

from tests.runtimes import architectures

from .folders import float_folder, layers, read, with_weights


def _decode(parts):
    from bitsandbytes import functional

    if "SCB" in parts:
        return functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    statistics = {name: tensor for name, tensor in parts.items() if name.startswith("weight.")}
    state = functional.QuantState.from_dict(statistics, torch.device("cpu"))
    state.dtype = torch.float32
    return functional.dequantize_4bit(parts["weight"], state)


def bitsandbytes(folder, architecture="llama", **options):
    config = transformers.BitsAndBytesConfig(**options)
    with float_folder(architecture) as source:
        model = architectures.load(source, torch.bfloat16, quantization_config=config).model
        model.save_pretrained(folder)
    tensors, weights = layers(read(folder), "weight"), {}
    for name, module in model.named_modules():
        if hasattr(module, "source_cls"):
            weight = _decode(tensors[name])
            weights[name] = weight if module.source_cls is torch.nn.Linear else weight.T
    return with_weights(folder, weights)


_nf4 = partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4")
WRITERS = {
    "bnb-nf4": _nf4,
    "bnb-nf4-double": partial(_nf4, bnb_4bit_use_double_quant=True),
    "bnb-nf4-stored-as-bf16": partial(_nf4, bnb_4bit_quant_storage="bfloat16"),
    "bnb-nf4-gpt2": partial(_nf4, architecture="gpt2"),
    "bnb-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "bnb-int8-gpt2": partial(bitsandbytes, load_in_8bit=True, architecture="gpt2"),
}

"""Checkpoints as other tools write them, with the values that those tools decode."""

from pathlib import Path

import torch

from tests.runtimes.architectures import seeded

from . import auto_round, bitsandbytes, comfy, compressed_tensors, fp8, gptqmodel, mlx, modelopt

WRITERS = {
    **gptqmodel.WRITERS,
    **auto_round.WRITERS,
    **compressed_tensors.WRITERS,
    **bitsandbytes.WRITERS,
    **modelopt.WRITERS,
    **fp8.WRITERS,
    **comfy.WRITERS,
    **mlx.WRITERS,
}


@seeded()
@torch.compiler.set_stance("force_eager")
def write(name, folder):
    """Fills `folder`. Returns every tensor of the float model, by name, floats as float32."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return {
        key: (value.float() if value.is_floating_point() else value).detach().contiguous().numpy()
        for key, value in WRITERS[name](Path(folder)).items()
    }

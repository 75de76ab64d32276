"""Wraps two methods of transformers' models. For a model with no packed layer, nothing changes.

They are wrapped on the base class because a layer cannot find its parents, as after
`pack(model.model)`, and because transformers keeps tables by a model's exact class.
"""

import sys
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def prepare_transformers(layer: type) -> None:
    """If it is imported. `layer` is the class of all packed layers."""
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(base, layer)


@cache
def _wrap(base: Any, layer: type) -> None:
    save, find = base.save_pretrained, base.get_submodule

    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
        if not saves_adapter and any(isinstance(module, layer) for module in model.modules()):
            raise RuntimeError(
                "save_pretrained: the model has packed weights, which transformers would not read "
                "back. Write a packed folder from the dense one with `ndlayout convert --encode`, "
                "save an adapter with the PEFT model's save_pretrained, or use "
                "torch.save(model.state_dict(), path)"
            )
        return save(model, *args, **kwargs)

    @wraps(find)
    def get_submodule(model: Any, target: str) -> Any:
        try:
            return find(model, target)
        except AttributeError:
            # PEFT asks for this, and then looks among the parameters, where no packed weight is.
            if target == "embeddings.word_embeddings":
                with suppress(NotImplementedError):
                    if isinstance(embedding := model.get_input_embeddings(), layer):
                        return embedding
            raise

    base.save_pretrained, base.get_submodule = save_pretrained, get_submodule

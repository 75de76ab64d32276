"""What PyTorch code finds where a dense layer has its weight. Both refuse what would be lost."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_gradient() -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot have a gradient; train an adapter such as LoRA over it, or put a "
        "dense layer with layer.weight.clone() in its place"
    )


def refuse_write(how: object) -> NoReturn:
    raise RuntimeError(
        f"a packed weight cannot be written to, as {how} would; change the dense model and pack "
        "that, or merge an adapter with `ndlayout convert --merge-lora`"
    )


class _Untrainable:
    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            refuse_gradient()
        return self


class Frozen(_Untrainable, torch.nn.Parameter):
    """An empty parameter. It has the layer's dtype, and hears when all are to be trained.

    The weight itself is none, since PyTorch casts parameters, and broadcasts and shares them.
    """


class Values(_Untrainable, torch.Tensor):
    """A tensor without memory. Each operation that reads it, or a view of it, decodes it afresh."""

    _read: Callable[[], torch.Tensor]
    _is_param = True  # for `get_parameter`, through which models tie weights
    packed: Any = None  # unless it is a view

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def like(cls, meta: torch.Tensor, device: torch.device, read: Callable[[], Any]) -> "Values":
        values: Values = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        values._read = read
        return values

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        arguments = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        for parameter in parameters:
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written and cls in map(type, tree_leaves(arguments.get(parameter.name))):
                refuse_write(operator)

        def run() -> Any:
            plain = tree_map_only(cls, lambda values: values._read(), (args, kwargs))
            return operator(*plain[0], **plain[1])

        if not (operator.is_view and isinstance(base := args[0], cls)):
            return run()
        meta = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        if isinstance(views := operator(meta, *args[1:], **kwargs), torch.Tensor):
            return cls.like(views, base.device, run)
        return [cls.like(v, base.device, lambda n=n: run()[n]) for n, v in enumerate(views)]  # type: ignore[misc]

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, value: object) -> None:
        if isinstance(value, torch.Tensor) and value.shape != self.shape:
            raise RuntimeError(
                f"a packed weight cannot be resized from {tuple(self.shape)} to "
                f"{tuple(value.shape)}; resize the dense model and pack that, or first put a dense "
                "layer with layer.weight.clone() in its place"
            )
        refuse_write("assigning to its .data")

    def tolist(self) -> Any:
        return self._read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._read()

    def __repr__(self) -> str:
        return f"<packed weight of shape {tuple(self.shape)}, read as {self.dtype}>"

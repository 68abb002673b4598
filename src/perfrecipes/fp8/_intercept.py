"""Run a model with its linear layers' products replaced, and leave no mark on it."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Product = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]
"""Stands for ``F.linear``. It takes the layer's name, the input, the weight and the bias."""


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight transposed and calls ``torch.addmm``."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def run(
    model: nn.Module, inputs: object, layers: Mapping[str, nn.Module], product: Product
) -> object:
    """The model's output in eval mode. Every run starts from the same state and random seed."""
    args, kwargs = _arguments(inputs)
    with ExitStack() as stack:
        stack.enter_context(_restored(model))
        stack.enter_context(torch.no_grad())
        # Nothing can be compiled until dynamo is imported, and importing it takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            module.training = False  # not eval(), which some adapters override to merge weights
        mode = _Products(product)
        for name, layer in layers.items():
            mode.watch(name, layer, stack)
        state, args, kwargs = _writable_state(model), _copied(args), _copied(kwargs)
        with mode:
            return torch.func.functional_call(model, state, args, kwargs)


class _Products(TorchFunctionMode):
    """Replaces only the product, so a subclass's forward and the user's hooks still do their part.

    An active mode also turns off the fused path of ``nn.Transformer``, which skips its layers.
    """

    def __init__(self, product: Product) -> None:
        super().__init__()
        self._product = product
        self._running: list[tuple[str, nn.Module]] = []

    def watch(self, name: str, layer: nn.Module, stack: ExitStack) -> None:
        def enter(*_: object) -> None:
            self._running.append((name, layer))

        def leave(*_: object) -> None:
            self._running.pop()

        stack.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
        stack.enter_context(layer.register_forward_hook(leave, prepend=True, always_call=True))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._running:
            name, layer = self._running[-1]
            if func is F.linear:
                return self._linear(name, *args, **kwargs or {})
            if func is torch.addmm and _is_conv1d(layer) and not kwargs:
                bias, x, weight = args
                return self._product(name, x, weight.T, bias)
        return func(*args, **kwargs or {})

    def _linear(
        self, name: str, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return self._product(name, input, weight, bias)


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Put back each module's mode and attributes, its registries, and the random generators."""
    modes = [(module, module.training) for module in model.modules()]
    attributes = [vars(module) for module in model.modules()]
    registries = [v for each in attributes for v in each.values() if type(v) in (dict, OrderedDict)]
    saved = [(mapping, dict(mapping)) for mapping in attributes + registries]
    gpus = {t.get_device() for t in chain(model.parameters(), model.buffers()) if t.is_cuda}
    try:
        with torch.random.fork_rng(sorted(gpus), device_type="cuda"):
            yield
    finally:
        for mapping, content in saved:
            mapping.clear()
            mapping.update(content)
        for module, training in modes:
            module.training = training  # a scripted module keeps this outside its attributes


def _writable_state(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the tensors that a forward pass may write to."""
    renormalized = {
        id(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    }
    weights = [(name, p) for name, p in model.named_parameters() if id(p) in renormalized]
    return {name: tensor.clone() for name, tensor in chain(model.named_buffers(), weights)}


def _arguments(inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    if isinstance(inputs, tuple):
        return tuple(inputs), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    raise TypeError(
        "inputs must be a tensor, a tuple of positional arguments or a mapping of keyword "
        f"arguments, not {type(inputs).__name__}"
    )


def _copied(value: Any) -> Any:
    """A model may write to its inputs: an in-place activation does, and so does a KV cache."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return copy.deepcopy(value)

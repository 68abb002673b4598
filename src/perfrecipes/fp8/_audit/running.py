"""Run a model with its layers' products replaced, and leave no mark on it."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from perfrecipes._instrument.state import restored
from perfrecipes.fp8._audit.batches import Batch
from perfrecipes.fp8._audit.outputs import real_logits
from perfrecipes.fp8._convert.swap import unconvert
from perfrecipes.fp8._simulate.layers import Layer
from perfrecipes.fp8._simulate.products import Product, Products
from perfrecipes.fp8._simulate.recipe import Recipe

T = TypeVar("T")


def run(
    model: nn.Module,
    batch: Batch,
    layers: Mapping[str, Layer],
    product: Product,
    then: Callable[[Any], T],
    with_gradients: bool = False,
    hides_padding: bool = False,
) -> T:
    """What ``then`` makes of the output in eval mode. Every run starts from the same state."""
    with ExitStack() as stack:
        stack.enter_context(restored(model))
        stack.callback(_reshard, model)
        stack.callback(unconvert(model, "audit"))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        # Nothing can be compiled until dynamo is imported, and importing it takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            module.training = False  # not eval(), which some adapters override to merge weights
        for name, layer in layers.items():
            if layer.experts and hides_padding:
                hook = partial(_without_padding, batch, name)
                stack.enter_context(layer.module.register_forward_pre_hook(hook))
        args, kwargs = batch.arguments()
        try:
            with Products(product, layers):
                output = model(*args, **kwargs)
        except ValueError as error:
            # T5 asks for input_ids, and means its decoder's. BART makes its own, so it may go on.
            if batch.has_decoder and not batch.feeds_decoder and "input_ids" in str(error):
                raise ValueError(
                    "the model's decoder has no inputs: add labels or decoder_input_ids to each "
                    "batch, as tokenizer(texts, text_target=targets) does"
                ) from error
            raise
        return then(output)


def _reshard(model: nn.Module) -> None:
    """FSDP2 leaves some parameters gathered, and must know that they are no longer."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in model.modules():
        if isinstance(module, sharded):
            module.reshard()


def _without_padding(batch: Batch, name: str, _: nn.Module, args: Any) -> Any:
    """Experts shuffle their tokens, so zero the padding before they do. Zeros are not counted."""
    if (
        args
        and isinstance(args[0], Tensor)
        and (rows := batch.real_rows(args[0], name)) is not None
    ):
        return args[0] * rows.view(*args[0].shape[:-1], 1), *args[1:]
    return None


def rounded_linear(
    recipe: Recipe,
    layers: Mapping[str, Layer],
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """What the converted layer gives. It cannot see a mask, so padding shares its scales."""
    return recipe.product(layers[name], x, weight, bias, simulated=True)


def rounded_logits(
    model: nn.Module, batch: Batch, layers: Mapping[str, Layer], recipe: Recipe
) -> Tensor:
    product = partial(rounded_linear, recipe, layers)
    return run(model, batch, layers, product, partial(real_logits, batch))

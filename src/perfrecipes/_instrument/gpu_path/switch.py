"""Put all of a GPU's choices in force for a block."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from perfrecipes._costs.gpus import Gpu
from perfrecipes._instrument import operators
from perfrecipes._instrument.fake.values import KnownValues
from perfrecipes._instrument.gpu_path import _torch, attention, autocast, torchao
from perfrecipes._instrument.gpu_path._torch import aten
from perfrecipes._instrument.patching import Patch, patched

Composites = dict[Any, Callable[..., Any]]


@contextmanager
def as_on(gpu: Gpu, values: KnownValues, notes: set[str]) -> Iterator[Composites]:
    """Yields the operators that a GPU takes apart otherwise than a CPU, each with its body."""
    composites: Composites = {
        aten.scaled_dot_product_attention.default: functools.partial(attention.attend, gpu, notes),
        aten.dropout.default: _dropout,
        **{operator: functools.partial(_softmax, operator) for operator in _torch.SOFTMAXES},
    }
    kernels = {(operator, "AutogradCPU"): body for operator, body in composites.items()}
    # With a kernel of its own for the device, it stays one operator, as on CUDA.
    kernels[_torch.FUSED_RMS_NORM, "CPU"] = _on_real_tensors
    composites[aten.histc.default] = _histogram

    def is_unknown(is_fake: Callable[[object], bool]) -> Callable[[Tensor], bool]:
        # transformers reads a mask to see if it can do without it, unless the mask is fake.
        return lambda tensor: is_fake(tensor) and not values.has(tensor)

    patches: list[Patch] = [
        *_torch.foreach_by_default(),
        *_torch.fake_tensor_test_of_transformers(is_unknown),
        *_earlier_autocast(notes),
        *torchao.stand_ins(),
        # One operator for a whole transformer layer would hide its tensors.
        (torch.backends.mha, "get_fastpath_enabled", lambda _: lambda: False),
    ]
    with (
        _torch.kernels_replaced(kernels | autocast.kernels()),
        patched(patches),
        _loop_over_mixed_parameters(notes),
    ):
        yield composites


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p > 0 and x.numel() else x


def _softmax(operator: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if x.dtype is torch.float16 and dtype is torch.float32 and type(x) is not Tensor:
        return _torch.SOFTMAXES[operator](x, dim, True)
    return operators.decompose(operator, x, dim, dtype)


def _histogram(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A GPU counts integers too, as a router's choices are."""
    if x.is_floating_point():
        return NotImplemented
    return torch.histc(x.float(), *args, **kwargs).to(x.dtype)


def _on_real_tensors(*args: Any, **kwargs: Any) -> Any:
    return operators.decompose(_torch.FUSED_RMS_NORM, *args, **kwargs)


@contextmanager
def _loop_over_mixed_parameters(notes: set[str]) -> Iterator[None]:
    """Tensor parallelism leaves some parameters plain, and ``foreach`` refuses the mixture."""
    changed: list[dict[str, Any]] = []

    def before_update(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            mixed = len({isinstance(p, DTensor) for p in group["params"]}) > 1
            if mixed and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = False
                changed.append(group)
                notes.add(
                    "The optimizer mixes DTensors and plain tensors, which its default foreach "
                    "implementation refuses on a GPU. The forecast uses foreach=False: pass that "
                    "too, or put the two kinds in separate parameter groups."
                )

    try:
        with register_optimizer_step_pre_hook(before_update):
            yield
    finally:
        for group in changed:
            group["foreach"] = None


def _earlier_autocast(notes: set[str]) -> Iterator[Patch]:
    """A CUDA autocast that was made before ``fake_tensors``, such as a decorator.

    Without a GPU torch has switched it off, and forgotten whether it was meant to be on.
    """
    stand_ins: list[Any] = []

    def enter(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def enter_stand_in(self: Any) -> Any:
            device, enabled, dtype = _torch.autocast_state(self)
            if device != "cuda":
                return original(self)
            if not torch.cuda.is_available():
                enabled = _was_meant_to_be_on(dtype, sys._getframe(1), notes)
            stand_ins.append(torch.autocast("cpu", dtype, enabled))
            original(stand_ins[-1])
            return self

        return enter_stand_in

    def leave(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *error: original(
            stand_ins.pop() if _torch.autocast_state(self)[0] == "cuda" else self, *error
        )

    yield torch.autocast, "__enter__", enter
    yield torch.autocast, "__exit__", leave


def _was_meant_to_be_on(dtype: torch.dtype, entering: FrameType, notes: set[str]) -> bool:
    """Float16 is also the dtype of the ``enabled=False`` by which a model keeps to float32."""
    decorators = ""
    if function := _torch.decorated_by_autocast(entering):
        with suppress(OSError, TypeError):
            decorators = inspect.getsource(function).partition("def ")[0]
    if "enabled=False" in decorators:
        return False
    if "autocast(" in decorators and "enabled" not in decorators and "False" not in decorators:
        return True
    if dtype is not torch.bfloat16:
        raise ValueError(
            "the step enters a torch.autocast that was made before fake_tensors. With no GPU, "
            "torch switched it off, and forgot whether it was on: create it inside the block"
        )
    notes.add("A bfloat16 autocast that was created before fake_tensors is taken to be enabled.")
    return True

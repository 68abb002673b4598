"""bitsandbytes' 4-bit layers and 8-bit optimizers. Its own Python runs, on its operators' fakes."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfrecipes._instrument.patching import Patch, always
from perfrecipes._instrument.script.libraries.context import Context, Hooks
from perfrecipes._instrument.script.refusing import refusing

_FUSED_ROWS = 16  # for a few rows its kernel reads the 4-bit weight itself
_PAGED = (
    "A paged optimizer's state is counted on the GPU. In a real run, state that does not fit is "
    "moved to the host, which is slow."
)


def quantized(layer: Any, empty: Any, dtype: torch.dtype, device: Any) -> Any:
    """A 4-bit weight, made as transformers makes it of one that it has loaded."""
    wide = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device=device)
    settings = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    kind = sys.modules["bitsandbytes"].nn.Params4bit
    return kind(wide, module=layer, **{name: getattr(empty, name) for name in settings}).to(device)


def _library(context: Context, module: Any) -> Iterator[Patch]:
    operators = torch.ops.bitsandbytes

    def product(
        x: Tensor,
        weight: Tensor,
        shape: list[int],
        scales: Tensor,
        block: int,
        kind: str,
        bias: Tensor | None = None,
        *nested: Any,
        **named: Any,
    ) -> Any:
        if x.numel() <= _FUSED_ROWS * x.size(-1):
            return NotImplemented
        return F.linear(
            x, operators.dequantize_4bit(weight, scales, block, kind, shape, x.dtype), bias
        )

    def paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = "cuda") -> Tensor:
        context.work.tape.notes.add(_PAGED)
        return torch.empty(shape, dtype=dtype, device=device)

    if hasattr(operators, "gemm_4bit"):
        context.work.composites[operators.gemm_4bit.default] = product
    yield module.functional, "get_paged", always(paged)
    yield module.functional, "fill", always(lambda tensor, value, *_, **__: tensor.fill_(value))
    yield (
        module.nn.Linear8bitLt,
        "forward",
        refusing(
            "bitsandbytes' 8-bit layers, whose work depends on outliers in the data. Use 4 bits"
        ),
    )


HOOKS: Hooks = {"bitsandbytes": _library}

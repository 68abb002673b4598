"""The user's inputs, and which of their positions are padding."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_ON_THE_ENCODERS_POSITIONS = re.compile(r"(^|\.)encoder\.|(EncDecAttention|encoder_attn)\.[kv]")
_IGNORED_LABEL = -100
_DECODER_INPUTS = ("labels", "decoder_input_ids", "decoder_inputs_embeds")


@dataclass(frozen=True, eq=False)
class Batch:
    given: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Tensor | None  # true for the real positions
    decoder_mask: Tensor | None
    has_decoder: bool
    feeds_decoder: bool = False
    last_width: int | None = None  # of the last linear layer to run, once that is known

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _copied(self.args), _copied(self.kwargs)

    def mask_of(self, layer: str | None = None) -> Tensor | None:
        """For a layer's input, or else the output."""
        is_decoders = self.has_decoder and not _ON_THE_ENCODERS_POSITIONS.search(layer or "")
        return self.decoder_mask if is_decoders else self.mask

    def real_rows(self, x: Tensor, layer: str | None = None) -> Tensor | None:
        """For a layer's input, or else the output, as a matrix. None if none is known to pad."""
        if (mask := self.mask_of(layer)) is None:
            return None
        rows = x.shape[:-1]
        if rows == (mask.numel(),):
            return mask.flatten().to(x.device)
        for each in mask, mask.T:  # XLNet, for one, puts the positions first
            if rows[:2] == each.shape:
                return each.flatten().repeat_interleave(rows[2:].numel()).to(x.device)
        return None

    def real_columns(self, output: Tensor) -> Tensor | None:
        """For an output that scores each position, as the start of an answer is scored.

        A classifier's or an embedding's may have that shape by chance. Its width is a layer's.
        """
        if (mask := self.mask_of()) is None or output.ndim < 2:
            return None
        if (len(output), output.size(-1)) != mask.shape or output.size(-1) == self.last_width:
            return None
        return mask.repeat_interleave(output.shape[1:-1].numel(), 0).to(output.device)

    def may_pad(self, x: Tensor, layer: str) -> bool:
        """The batch has padding, and this input several rows for each sample."""
        is_pooled = x.ndim < 3 or x.shape[1:-1].numel() == 1
        return self.mask_of(layer) is not None and not is_pooled


def batches_of(model: nn.Module, inputs: object) -> list[Batch]:
    if isinstance(inputs, Tensor | tuple | Mapping):
        return [_batch(model, inputs)]
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise _refusal(inputs)
    return [_batch(model, each) for each in inputs]


def _refusal(inputs: object) -> TypeError:
    return TypeError(
        "inputs must be a tensor, a tuple of positional arguments, a mapping of keyword arguments, "
        f"or a list of those; not {type(inputs).__name__}"
    )


def _batch(model: nn.Module, given: object) -> Batch:
    if not isinstance(given, Tensor | tuple | list | Mapping):  # a DataLoader makes tuples lists
        raise _refusal(given)
    kwargs = dict(given) if isinstance(given, Mapping) else {}
    args = (
        (given,)
        if isinstance(given, Tensor)
        else ()
        if isinstance(given, Mapping)
        else tuple(given)
    )
    named = dict(kwargs)
    with suppress(ValueError):  # a traced model has no signature
        signature = inspect.signature(model.forward)
        try:
            named |= signature.bind_partial(*args).arguments
        except TypeError:
            raise TypeError(
                f"a batch has {len(args)} parts, and the model takes fewer. Leave out the targets, "
                "as in [x for x, y in loader]"
            ) from None
    masks = [_padding(named.get(name)) for name in ("attention_mask", "decoder_attention_mask")]
    has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
    labels = named.get("labels")
    if has_decoder and named.get("decoder_attention_mask") is None and isinstance(labels, Tensor):
        masks[1] = _padding(labels != _IGNORED_LABEL)
    feeds_decoder = any(named.get(name) is not None for name in _DECODER_INPUTS)
    return Batch(given, args, kwargs, masks[0], masks[1], has_decoder, feeds_decoder)


def _padding(mask: object) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    return None if mask.all() else mask.bool()


def _copied(value: Any) -> Any:
    """A model may write to its inputs: an in-place activation does, and so does a KV cache."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return copy.deepcopy(value)

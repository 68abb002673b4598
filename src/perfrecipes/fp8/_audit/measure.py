"""Measure what FP8 would do to a model, layer by layer and at its output."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perfrecipes import hardware
from perfrecipes._report.label import Label
from perfrecipes.fp8._audit.batches import Batch, batches_of
from perfrecipes.fp8._audit.blame import Investigation
from perfrecipes.fp8._audit.outputs import Comparison, real_logits
from perfrecipes.fp8._audit.report import Audit, LayerError
from perfrecipes.fp8._audit.running import rounded_logits, run
from perfrecipes.fp8._audit.tally import ALL, Tally
from perfrecipes.fp8._convert.swap import unconvert
from perfrecipes.fp8._elements import E4M3, E5M2
from perfrecipes.fp8._formats import Rounding
from perfrecipes.fp8._simulate.layers import Layer, listed
from perfrecipes.fp8._simulate.recipe import LayerScaling, Recipe, as_matrix
from perfrecipes.fp8._simulate.selection import select

_SCALINGS: tuple[LayerScaling, ...] = ("unscaled", "tensorwise", "rowwise", "blockwise")
# Rounding two operands leaves about 28.5 dB in e4m3, 22.6 in e5m2 and 15.7 in MXFP4. These allow
# twice that noise.
_MIN_SQNR_DB = {E4M3: 25.0, E5M2: 19.0}
_FOUR_BIT_MIN_SQNR_DB = 12.0


def audit(
    model: nn.Module,
    inputs: Tensor | tuple[Any, ...] | Mapping[str, Any] | Iterable[Any],
    *,
    scalings: LayerScaling | Iterable[LayerScaling] = _SCALINGS,
    skip: str | Iterable[str] = (),
    head: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: tuple[int, int] = (1, 128),
    weight_block: tuple[int, int] | None = None,
    weight_only: bool = False,
    scale_rounding: Rounding | None = None,
    min_sqnr_db: float | None = None,
    max_underflow: float = 0.25,
    max_kl: float = 0.1,
    loss: Callable[..., Tensor] | None = None,
) -> Audit:
    """Round the input and weight of every linear layer, and measure the damage.

    GPT-2's ``Conv1D`` counts as a linear layer, and so do experts that are stored as one weight of
    three dimensions. For each batch the model runs once as it is, and once more for each scaling.
    It is left as it was. A model that is converted for training is audited without its casts.

    The output is that of the model which :func:`convert` makes with the same options. So the output
    head and the routers are measured each by itself, and stay wide when the output is measured.

    :param model: Its output is a tensor, or holds one: ``logits`` if it has that name, and
        otherwise the first floating-point tensor that is not a scalar.
    :param inputs: A tensor, a tuple of positional arguments, or a mapping of keyword arguments; or
        a list or loader of such batches. Positions that ``attention_mask`` hides do not count. For
        a decoder beside an encoder, ``decoder_attention_mask`` or labels of -100 hide them.
    :param scalings: Those of :func:`quantize`, or ``"unscaled"``, a plain cast that clips.
    :param skip: Names of layers, or of modules that hold them, to leave in high precision.
    :param head: Round the output head too, when the output is measured.
    :param dtype: ``torch.float8_e4m3fn`` or ``torch.float8_e5m2``.
    :param block: The rows and columns that share a blockwise scale.
    :param weight_block: The same for the weight. By default it is ``block``. For a Hugging Face
        model it is a square as wide as that, which is what servers take.
    :param weight_only: Leave the inputs as they are.
    :param scale_rounding: As in :func:`quantize`. For MXFP4 inputs the default is ``"even"``.
    :param min_sqnr_db: Advise keeping a layer below this: by default 25 in e4m3, 19 in e5m2 and 12
        in FP4.
    :param max_underflow: In FP8, also advise it if more than this share of either operand becomes
        zero. One outlier can carry nearly all of a product's power, and so hide that from SQNR.
    :param max_kl: Above this KL, look for the layers that cause it. That takes a backward pass and
        a few more runs.
    :param loss: A function of the model's output, or of the output and the batch, that gives a
        scalar. Each layer's two gradients are then cast as in training, and measured too.
        The model is then taken to be for training, where no layers are fused.
    :returns: The errors by scaling and layer, and the layers to keep.
    :raises TypeError: If the model, a batch, the output or ``loss`` is of a type that it cannot
        use.
    :raises ValueError: If an option is invalid, no linear layer runs, or the model is converted for
        inference, has no values or gives NaN or infinity without FP8.

    >>> model = torch.nn.Sequential(torch.nn.Linear(16, 4))
    >>> report = fp8.audit(model, torch.full((2, 16), 1e4))
    >>> report.layers["unscaled"]["0"].input_saturation
    1.0
    """
    options = dtype, block, weight_block, weight_only, scale_rounding
    recipes = [Recipe(scaling, *options).check() for scaling in listed(scalings)]
    shares = any(recipe.has_global_scale for recipe in recipes)
    chosen = select(model, skip, "skip", head=head, is_served=loss is None, shares_scales=shares)
    unconvert(model, "audit")()  # to refuse a converted model before anything else is blamed
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        raise ValueError("the model has lazy or meta parameters, and an audit needs their values")
    recipes = [recipe.for_serving(model) for recipe in recipes]
    layers, rounded = chosen.layers, chosen.required("skipped")
    if not recipes:
        raise ValueError("scalings is empty")
    if not 0 <= max_underflow <= 1:
        raise ValueError(f"max_underflow is a share between 0 and 1, not {max_underflow}")
    if not max_kl >= 0:
        raise ValueError(f"max_kl must not be negative, and is {max_kl}")
    if loss is not None and not callable(loss):
        raise TypeError("loss must be a function of the output, such as lambda output: output.loss")
    batches, tallies = batches_of(model, inputs), dict[str, Tally]()
    comparisons = {recipe.scaling: Comparison() for recipe in recipes}
    as_in_vllm = {name: each._replace(has_wide_inputs=False) for name, each in rounded.items()}
    differs = not weight_only and any(each.has_wide_inputs for each in rounded.values())
    in_vllm = {recipe.scaling: Comparison() for recipe in recipes if differs}
    for index, given in enumerate(batches):
        batch, original = _measure(model, given, layers, recipes, tallies, loss)
        batches[index] = batch
        if not original.amax(-1).isfinite().all():
            raise ValueError("the model's output holds NaN or infinity even without FP8")
        for recipe in recipes if tallies else ():
            comparisons[recipe.scaling].add(original, rounded_logits(model, batch, rounded, recipe))
            if differs:
                changed = rounded_logits(model, batch, as_in_vllm, recipe)
                in_vllm[recipe.scaling].add(original, changed)
    if tallies.keys().isdisjoint(rounded):
        raise ValueError("these inputs ran none of the nn.Linear layers to round, or are empty")

    usual = _MIN_SQNR_DB[dtype] if min_sqnr_db is None else min_sqnr_db
    four_bit = _FOUR_BIT_MIN_SQNR_DB if min_sqnr_db is None else min_sqnr_db
    weights = {id(each.weight): each.weight.numel() for n, each in rounded.items() if n in tallies}
    report = Audit(
        layers={r.scaling: {n: t.error(r.scaling) for n, t in tallies.items()} for r in recipes},
        outputs={scaling: each.error() for scaling, each in comparisons.items()},
        keep={},
        not_run=[name for name in layers if name not in tallies],
        min_sqnr_db=four_bit if all(recipe.is_four_bit for recipe in recipes) else usual,
        label=Label.measured(f"{hardware.describe(original.device)}, with FP8 simulated"),
        coverage=sum(weights.values()) / max(sum(p.numel() for p in model.parameters()), 1),
        wide=chosen.wide,
        unmasked=[n for n, each in tallies.items() if each.may_count_padding],
        kl_with_experts_inputs={scaling: each.error().kl for scaling, each in in_vllm.items()},
    )
    for recipe in recipes:
        name, limits = (
            recipe.scaling,
            (four_bit, 1) if recipe.is_four_bit else (usual, max_underflow),
        )
        report.keep[name] = [n for n in _to_keep(report.layers[name], *limits) if n in rounded]
        if (kl := report.outputs[name].kl) > max_kl:
            found, left = Investigation(model, batches, chosen, recipe).cure(
                kl, report.keep[name], max_kl
            )
            report.keep[name] += found
            report.kl_after_keeping[name] = left
    return report


def _measure(
    model: nn.Module,
    batch: Batch,
    layers: Mapping[str, Layer],
    recipes: list[Recipe],
    tallies: dict[str, Tally],
    loss: Callable[..., Tensor] | None,
) -> tuple[Batch, Tensor]:
    """Add one batch to the tallies. Return it with its ``last_width``, and its exact logits."""
    # Added to every product, so that the backward pass reaches each and writes to no .grad.
    probe = torch.zeros((), requires_grad=loss is not None)

    def product(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal batch
        output = F.linear(x, weight, bias)  # first, so that a wrong shape gets torch's own error
        batch = replace(batch, last_width=output.size(-1))
        mask = batch.real_rows(x, name)
        rows = ALL if mask is None else mask

        def real(tensor: Tensor) -> Tensor:
            return as_matrix(tensor.detach()).float()[rows]

        if not output.numel() or not x.numel():
            return output
        tally = tallies.setdefault(name, Tally(name, recipes, layers[name].peak))
        tally.add(as_matrix(x.detach()).float(), rows, weight.detach().float())
        tally.may_count_padding |= mask is None and batch.may_pad(x, name)
        if loss and torch.is_grad_enabled():
            output, kept = output + probe, (real(x).clone(), weight.detach())
            output.register_hook(
                lambda grad: tally.add_gradient(kept[0], kept[1].float(), real(grad))
            )
            # FSDP2 gathers the weight again in a hook on the layer's result, which must run first.
            return output.clone()
        return output

    def then(output: object) -> Tensor:
        if loss:
            value = loss(output, batch.given) if _takes_the_batch(loss) else loss(output)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise ValueError(
                    "loss must give one number that depends on the output. A Hugging Face model "
                    "has a loss only if its inputs include labels"
                )
            torch.autograd.grad(value, probe, allow_unused=True)
        return real_logits(batch, output).detach()

    logits = run(model, batch, layers, product, then, loss is not None, hides_padding=True)
    return batch, logits


def _takes_the_batch(loss: Callable[..., Tensor]) -> bool:
    try:
        inspect.signature(loss).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function, such as torch.sum
        pass
    return False


def _to_keep(errors: dict[str, LayerError], min_sqnr_db: float, max_underflow: float) -> list[str]:
    names = [
        name
        for name, error in errors.items()
        if error.sqnr_db < min_sqnr_db
        or max(error.input_underflow, error.weight_underflow) > max_underflow
    ]
    return sorted(names, key=lambda name: errors[name].sqnr_db)

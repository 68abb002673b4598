"""Sums over the calls of one layer, so that no activation has to be kept."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from perfrecipes.fp8._audit.report import LayerError, TrainingError
from perfrecipes.fp8._audit.sums import count, decibels, power
from perfrecipes.fp8._elements import E2M1, LARGEST
from perfrecipes.fp8._quantize import Quantized
from perfrecipes.fp8._simulate import training
from perfrecipes.fp8._simulate.recipe import Recipe

Rows = Tensor | slice
ALL = slice(None)


@dataclass
class _Losses:
    """What a cast did to one operand."""

    nonzero: int = 0
    zeroed: int = 0
    clipped: int = 0

    def add(
        self,
        matrix: Tensor,
        nonzero: int,
        cast: Quantized | Tensor,
        recipe: Recipe,
        rows: Rows = ALL,
    ) -> Tensor:
        self.nonzero += nonzero
        if isinstance(cast, Tensor):
            return cast[rows]
        rounded = cast.dequantize()[rows]
        self.zeroed += nonzero - count(rounded)
        if recipe.scaling == "unscaled":
            self.clipped += count(matrix.abs() > LARGEST[cast.data.dtype])
        elif recipe.scaling.startswith("mx"):  # a scale that is rounded down can clip
            at_the_top = cast._values()[rows].abs() == LARGEST.get(cast.data.dtype, LARGEST[E2M1])
            self.clipped += count(at_the_top & (matrix.abs() > rounded.abs()))
        return rounded

    def shares(self) -> tuple[float, float]:
        return self.zeroed / max(self.nonzero, 1), self.clipped / max(self.nonzero, 1)


class Tally:
    def __init__(self, name: str, recipes: list[Recipe], peak: float | None) -> None:
        self.name, self.recipes, self.peak = name, recipes, peak
        self.input_max = self.outlier_ratio = 0.0
        self.may_count_padding = False
        self.signal: dict[str, float] = defaultdict(float)  # by product
        self.noise: dict[tuple[str, str], float] = defaultdict(float)  # by scaling and product
        self.losses: dict[tuple[str, str], _Losses] = defaultdict(_Losses)  # by scaling and operand

    def add(self, padded: Tensor, rows: Rows, weight: Tensor) -> None:
        """Only those ``rows`` count, though the rest share in the scales."""
        x = padded[rows]
        with torch.autocast(x.device.type, enabled=False):
            exact = F.linear(x, weight)
            self.signal["output"] += power(exact)
            if not math.isfinite(self.signal["output"]):
                raise ValueError(f"layer {self.name!r} gives NaN or infinity even without FP8")
            magnitudes, nonzero_weights = x[x != 0].abs(), count(weight)
            if len(magnitudes):
                largest = float(magnitudes.max())
                self.input_max = max(self.input_max, largest)
                self.outlier_ratio = max(self.outlier_ratio, largest / float(magnitudes.median()))
            for recipe in self.recipes:
                of_x, of_weight = (self.losses[recipe.scaling, each] for each in ("x", "weight"))
                qx, qw = (
                    recipe.of_input(padded, simulated=True),
                    recipe.of_weight(weight, self.peak),
                )
                product = F.linear(
                    of_x.add(x, len(magnitudes), qx, recipe, rows),
                    of_weight.add(weight, nonzero_weights, qw, recipe),
                )
                self.noise[recipe.scaling, "output"] += power(product - exact)

    def add_gradient(self, x: Tensor, weight: Tensor, grad: Tensor) -> None:
        with torch.autocast(x.device.type, enabled=False):
            for name, exact, other, cast in (
                ("input", grad @ weight, weight, training.input_gradient),
                ("weight", grad.T @ x, x, training.weight_gradient),
            ):
                self.signal[name] += power(exact)
                for recipe in self.recipes:
                    error = cast(grad, other, recipe, "reference") - exact
                    self.noise[recipe.scaling, name] += power(error)
            for recipe in self.recipes:
                rounded = training.cast(grad, recipe, is_gradient=True)
                self.losses[recipe.scaling, "grad"].add(grad, count(grad), rounded, recipe)

    def error(self, scaling: str) -> LayerError:
        (x_zeroed, x_clipped), (w_zeroed, w_clipped), (grad_zeroed, _) = (
            self.losses[scaling, each].shares() for each in ("x", "weight", "grad")
        )
        sqnr = {
            name: decibels(each, self.noise[scaling, name]) for name, each in self.signal.items()
        }
        error = LayerError(
            sqnr_db=sqnr["output"],
            input_max=self.input_max,
            outlier_ratio=self.outlier_ratio,
            input_underflow=x_zeroed,
            weight_underflow=w_zeroed,
            input_saturation=x_clipped,
            weight_saturation=w_clipped,
        )
        if "input" not in sqnr:
            return error
        return TrainingError(
            **vars(error),
            input_grad_sqnr_db=sqnr["input"],
            weight_grad_sqnr_db=sqnr["weight"],
            grad_underflow=grad_zeroed,
        )

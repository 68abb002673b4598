"""What an audit found."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class LayerError:
    """What one scaling does to one layer, given the inputs that it has in the original model."""

    sqnr_db: float
    """The power of ``x @ w.T`` over the power of its error. The bias is left out."""
    input_max: float
    """The largest magnitude in the input."""
    outlier_ratio: float
    """That magnitude over the median of those that are not zero, in the layer's worst call."""
    input_underflow: float
    """The share of the input's nonzero values that become zero."""
    weight_underflow: float
    """The same for the weight."""
    input_saturation: float
    """The share of the input's nonzero values that are clipped. Scales are taken from the data
    itself, so only the unscaled cast and an MX scale that is rounded down are counted."""
    weight_saturation: float
    """The same for the weight."""


@dataclass(frozen=True)
class TrainingError(LayerError):
    """What a layer has in place of a :class:`LayerError`, if the audit's loss depends on it."""

    input_grad_sqnr_db: float
    """The SQNR of the input's gradient."""
    weight_grad_sqnr_db: float
    """The same for the weight's gradient."""
    grad_underflow: float
    """The share of the nonzero values in the output's gradient that become zero."""


@dataclass(frozen=True)
class OutputError:
    """What one scaling does to the output, with the model as :func:`convert` would leave it."""

    kl: float
    """KL(original ‖ FP8) in nats, of the softmax over the last dimension, averaged over the rest.
    It is infinite if FP8 made the output NaN."""
    same_top: float
    """The share of positions whose largest entry is the same one."""
    sqnr_db: float
    """The output's SQNR: the figure to read when the output is not logits."""


@dataclass(frozen=True, repr=False)
class Audit(Result):
    """The errors of each scaling. It prints as one row a scaling.

    The SQNR of an exact result is infinite, and so None in ``to_dict``.
    """

    layers: dict[str, dict[str, LayerError]]
    """By scaling and then by layer, in the order that the layers first ran."""
    outputs: dict[str, OutputError]
    """By scaling."""
    keep: dict[str, list[str]]
    """By scaling, the layers to keep in high precision: those past a threshold, lowest SQNR first,
    and then those found to cause a large KL."""
    not_run: list[str]
    """Linear layers that these inputs never reached, or whose weight is used from outside, as
    ``nn.MultiheadAttention`` uses its ``out_proj``. They were not audited."""
    min_sqnr_db: float
    """The SQNR below which a layer is kept."""
    label: Label
    """Where the figures come from."""
    coverage: float = field(default=1.0, kw_only=True)
    """The share of the model's parameters that are weights of audited and rounded layers."""
    wide: dict[str, str] = field(default_factory=dict, kw_only=True)
    """The layers that :func:`convert` leaves in high precision unasked, and what each is. Their
    figures are in ``layers``, and in no table or plot."""
    unmasked: list[str] = field(default_factory=list, kw_only=True)
    """The layers whose positions are not those of ``attention_mask``, as after a speech model's
    convolutions. Any padding counts in their figures, and in an output with their positions."""
    kl_with_experts_inputs: dict[str, float] = field(default_factory=dict, kw_only=True)
    """By scaling, the KL if the inputs of a Hugging Face model's experts are rounded too. vLLM
    rounds them, and transformers and :func:`convert` do not."""
    kl_after_keeping: dict[str, float] = field(default_factory=dict, kw_only=True)
    """For each scaling whose KL is over ``max_kl``, the KL with its ``keep`` in high precision."""

    def torchao_filter(self, scaling: str = "rowwise") -> Callable[[nn.Module, str], bool]:
        """A filter for torchao's ``quantize_`` or ``convert_to_float8_training``. It passes the
        ``nn.Linear`` layers that were audited and are not in ``keep`` or ``wide``.

        :param scaling: One of those audited.
        """
        chosen = self._errors(scaling).keys() - set(self.keep[scaling])
        return lambda module, name: isinstance(module, nn.Linear) and name in chosen

    def gradients(self, scaling: str = "rowwise", top: int = 5) -> Table:
        """The layers with the lowest SQNR in either gradient. It needs a ``loss``.

        :param scaling: One of those audited.
        :param top: How many layers to show.
        """
        rows: list[list[Any]] = [
            [name, error.input_grad_sqnr_db, error.weight_grad_sqnr_db, error.grad_underflow]
            for name, error in self._errors(scaling).items()
            if isinstance(error, TrainingError)
        ]
        if not rows:
            raise ValueError("this audit has no gradients: give it a loss")
        rows.sort(key=lambda row: min(row[1:3]))
        columns = ["layer", "input's (dB)", "weight's (dB)", "zeroed"]
        formats = {**dict.fromkeys(columns[1:3], "{:.1f}"), "zeroed": "{:.1%}"}
        title = f"The worst gradients, {scaling}"
        return Table(columns, rows[:top], title, self.label, formats=formats)

    def _errors(self, scaling: str) -> dict[str, LayerError]:
        """Of the layers that would be rounded."""
        if scaling not in self.layers:
            raise ValueError(f"this audit has {', '.join(self.layers)}; not {scaling!r}")
        return {name: each for name, each in self.layers[scaling].items() if name not in self.wide}

    def worst(self, scaling: str = "rowwise", top: int = 5) -> Table:
        """The layers with the lowest SQNR. Shares are the input's, then the weight's.

        :param scaling: One of those audited.
        :param top: How many layers to show.
        """
        ranked = sorted(self._errors(scaling).items(), key=lambda item: item[1].sqnr_db)
        rows = [
            [
                name,
                error.sqnr_db,
                error.input_max,
                error.outlier_ratio,
                (error.input_underflow, error.weight_underflow),
                (error.input_saturation, error.weight_saturation),
            ]
            for name, error in ranked[:top]
        ]
        columns = ["layer", "SQNR (dB)", "max |x|", "max ÷ median", "zeroed x, w", "clipped x, w"]
        formats: dict[str, Format] = {columns[1]: "{:.1f}", **dict.fromkeys(columns[4:], _shares)}
        return Table(columns, rows, f"The worst layers, {scaling}", self.label, formats=formats)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each layer's SQNR under each scaling, against the threshold.

        :param ax: The axes to draw on. By default, new ones.
        """
        from matplotlib.ticker import MaxNLocator

        from perfrecipes import style

        looks = {
            "unscaled": (style.RED, "x"),
            "tensorwise": (style.ORANGE, "s"),
            "rowwise": (style.BLUE, "o"),
            "blockwise": (style.GREEN, "+"),
            "mxfp8": (style.SKY, "^"),
            "mxfp4": (style.PINK, "v"),
            "nvfp4": (style.GREY, "D"),
        }
        points: list[tuple[float, int, str]] = []
        with style.styled_axes(ax, 4.0, self.label) as ax:
            for scaling in self.layers:
                errors = self._errors(scaling)
                sqnr = [error.sqnr_db for error in errors.values()]
                colour, marker = looks[scaling]
                size = 3.5 if len(sqnr) > 40 else 8
                ax.plot(sqnr, marker, color=colour, ms=size, fillstyle="none", label=scaling)
                points += zip(sqnr, range(len(sqnr)), errors, strict=True)
            ax.axhline(self.min_sqnr_db, color=style.GREY, ls="--", lw=1, label="threshold")
            lowest, index, name = min(points)
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
            if len(errors) <= 5:
                ax.set_xticks(range(len(errors)), [style.literal(each, 14) for each in errors])
            elif math.isfinite(lowest):
                side = -1 if 2 * index >= len(sqnr) else 1
                ax.annotate(
                    style.literal(name),
                    (index, lowest),
                    (14 * side, 20),
                    textcoords="offset points",
                    ha="left" if side > 0 else "right",
                    arrowprops={"arrowstyle": "-", "relpos": (side < 0, 0), "shrinkB": 4},
                )
            ax.set(xlabel="linear layer, in the order run", ylabel="SQNR (dB)")
            ax.set_title("Each layer's product in FP8: higher is better")
            ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        return ax

    def _parts(self) -> list[Result]:
        rows = [
            [
                scaling,
                output.kl,
                output.same_top,
                output.sqnr_db,
                min(error.sqnr_db for error in self._errors(scaling).values()),
                len(self.keep[scaling]),
            ]
            for scaling, output in self.outputs.items()
        ]
        audited = next(iter(self.layers.values())).keys()
        title = f"{counted(len(audited - self.wide.keys()), 'linear layer')} in FP8"
        title += f", with {self.coverage:.0%} of the parameters"
        if self.not_run:
            title += f"; {len(self.not_run):,} not run"
        columns = ["scaling", "KL", "same top", "output (dB)", "worst layer (dB)", "layers to keep"]
        formats = {"same top": "{:.0%}", "output (dB)": "{:.1f}", "worst layer (dB)": "{:.1f}"}
        table = Table(columns, rows, title, self.label, formats=formats)
        lines = [self._cure(scaling, kl) for scaling, kl in self.kl_after_keeping.items()]
        if wide := [name for name in self.wide if name in audited]:
            lines.append(f"Left in high precision: {_some(wide)}.")
        if self.unmasked:
            lines.append(
                f"attention_mask does not fit the positions of {_some(self.unmasked)}, so padding "
                "may count in these figures. To leave it out, audit samples one at a time."
            )
        lines += [
            f"{scaling}: rounding the experts' inputs too, as vLLM does, gives a KL of {kl:.3g}."
            for scaling, kl in self.kl_with_experts_inputs.items()
        ]
        return [table, Text(lines)] if lines else [table]

    def _cure(self, scaling: str, kl: float) -> str:
        if not (keep := self.keep[scaling]):
            return f"{scaling}: no few layers were found to cause the KL."
        return f"{scaling}: keeping {_some(keep)} gives a KL of {kl:.3g}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _shares(shares: tuple[float, float]) -> str:
    """One clipped outlier can ruin a layer, so a small share must not print as none."""
    return ", ".join("0" if not s else "<0.1%" if s < 0.001 else f"{s:.1%}" for s in shares)

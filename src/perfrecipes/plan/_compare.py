"""Rank forecasts."""

from collections.abc import Mapping

from perfrecipes._report.label import Label
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import elapsed, size
from perfrecipes.plan._forecast import Forecast

_FORMATS: dict[str, Format] = {
    "allocated": size,
    "reserved": size,
    "step": elapsed,
    "exposed": "{:.0%}",
    "MFU": "{:.0%}",
}


def compare(candidates: Mapping[str, Forecast]) -> Table:
    """One row a candidate: those that fit first, and among them the fastest first.

    Speed is tokens a second a GPU if every forecast was given ``tokens``. Otherwise it is the
    model's FLOPs a second on each GPU, which lets dtypes, batches and meshes be compared on one
    kind of GPU. MFU would not do, since each dtype has a peak of its own.
    ``exposed`` is the share of the step in exposed communication.

    :param candidates: Forecasts, by the names to show.
    :returns: The ranking.
    :raises TypeError: If ``candidates`` does not map names to forecasts.
    :raises ValueError: If it is empty, or mixes GPUs without ``tokens``.

    >>> def on(gpu):
    ...     model = torch.nn.Linear(4096, 4096, device="meta")
    ...     with comm.fake_tensors(model):
    ...         x = torch.ones(512, 4096)
    ...         step = lambda: model(x)
    ...         return plan.forecast(step, model, gpu, tokens=512)
    >>> table = plan.compare({"old": on("A100"), "new": on("H100")})
    >>> [row[0] for row in table.rows]
    ['new', 'old']
    """
    if not isinstance(candidates, Mapping) or not all(
        isinstance(each, Forecast) for each in candidates.values()
    ):
        raise TypeError('candidates must map names to forecasts, as in {"batch 4": forecast}')
    if not candidates:
        raise ValueError("there are no candidates to compare")
    forecasts = candidates.values()
    by_tokens = all(each.tokens_per_gpu_second for each in forecasts)
    if not by_tokens and len({each.gpu.half_flops for each in forecasts}) > 1:
        raise ValueError("only throughput can rank different GPUs: give each forecast its tokens=")

    def speed(each: Forecast) -> float:
        tokens = each.tokens_per_gpu_second
        return tokens if tokens and by_tokens else each._flops / each.step_seconds / 1e12

    def standing(item: tuple[str, Forecast]) -> tuple[bool, float, float]:
        return not item[1].fits, -speed(item[1]), item[1].step_seconds

    columns = ["candidate", "fits", "allocated", "reserved", "step", "exposed", "MFU"]
    rows = [
        [
            *(str(name), f.fits, f.peak_allocated, f.peak_reserved, f.step_seconds),
            *(f.time["communication"] / f.step_seconds, f.mfu, speed(f)),
        ]
        for name, f in sorted(candidates.items(), key=standing)
    ]
    bases = dict.fromkeys(each.label.detail.removeprefix("from ") for each in forecasts)
    measure = "throughput" if by_tokens else "FLOPs a second"
    title = f"Ranked by {measure}. Any that do not fit come last"
    label = Label.modelled("; ".join(bases))
    columns += ["tokens/s a GPU" if by_tokens else "TFLOP/s"]
    formats = _FORMATS if by_tokens else _FORMATS | {"TFLOP/s": "{:,.1f}"}
    return Table(columns, rows, title, label, formats=formats)

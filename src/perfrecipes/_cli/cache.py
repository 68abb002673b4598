"""``perfrecipes cache``."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from perfrecipes._cli.options import echo_json, json_option, plot_option
from perfrecipes._files.writing import refuse_inputs, write_figure
from perfrecipes._report.units import printable
from perfrecipes.embedding._directory.cache import POLICIES, Policy, sets_for
from perfrecipes.embedding._place.advice import place
from perfrecipes.embedding._read.log import read_log
from perfrecipes.embedding._replay.curve import MissCurve, miss_curve
from perfrecipes.embedding._replay.simulation import Replay, simulate, too_short

_COUNT = click.IntRange(1, 2**63 - 1)


def _counts(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    if any(re.fullmatch(r"\s*0\d+", part) for part in parts[1:]):
        raise click.BadParameter("a comma separates two tables, so write 1000000 without any")
    return [int(_COUNT(part, parameter, context)) for part in parts]


def _bytes(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise click.BadParameter(f"{text!r} is not a size such as 8GiB or 500MB")
    return float(match[1]) * int((1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


@click.command()
@click.argument(
    "file", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--rows", metavar="N,...", callback=_counts, required=True, help="Each table's height."
)
@click.option("--batch-size", type=_COUNT, required=True, help="Bags, if there are any; else ids.")
@click.option("--load-factor", default=0.2, show_default=True, help="The share of rows cached.")
@click.option(
    "--policy", type=click.Choice(POLICIES, case_sensitive=False), default="lru", show_default=True
)
@click.option(
    "--ways", type=_COUNT, default=32, show_default=True, help="Lines in a set: 64 on AMD."
)
@click.option(
    "--ids",
    "--column",
    metavar="NAME,...",
    multiple=True,
    help="Each table's array, key or column; or a range such as 15-40.",
)
@click.option("--hex", is_flag=True, help="Text: the ids are hexadecimal.")
@click.option("--modulo", is_flag=True, help="Fold each id into its table.")
@click.option("--offsets", metavar="NAME", help="The array that says where each bag starts.")
@click.option("--lengths", metavar="NAME", help="The array that says how long each bag is.")
@click.option("--no-offsets", is_flag=True, help="Ignore the file's bags, and count ids.")
@click.option("--bag-column", metavar="NAME", help="A bag ends where this column changes.")
@click.option("--bag-per-line", is_flag=True, help="Each line, or row of a matrix, is a bag.")
@click.option("--empty-bags", is_flag=True, help="With one column: an empty cell is an empty bag.")
@click.option(
    "--separator", metavar="MARK", help="Text: such as ';', tab or space. Else it is found."
)
@click.option("--header/--no-header", default=None, help="Text: whether the first row holds names.")
@click.option(
    "--skip", type=click.IntRange(0), default=0, metavar="N", help="Text: lines to pass over."
)
@click.option("--quotes/--no-quotes", default=None, help="Text: whether quotes enclose cells.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Text: the decimal mark.")
@click.option("--budget", metavar="SIZE", callback=_bytes, help="Place the tables in this memory.")
@click.option(
    "--dims", metavar="N,...", callback=_counts, help="With --budget: each table's width."
)
@click.option(
    "--optimizer",
    type=click.Choice(["sgd", "rowwise_adagrad"]),
    default="sgd",
    help="With --budget.",
)
@click.option(
    "--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", help="With --budget."
)
@click.option("--warmup", type=click.IntRange(0), default=0, help="Batches that are not counted.")
@json_option
@plot_option
def cache(
    file: tuple[Path, ...],
    rows: list[int],
    batch_size: int,
    load_factor: float,
    policy: Policy,
    ways: int,
    ids: tuple[str, ...],
    no_offsets: bool,
    budget: float | None,
    dims: list[int],
    optimizer: Any,
    precision: Any,
    warmup: int,
    as_json: bool,
    plot: Path | None,
    **reading: Any,
) -> None:
    """Replay a log of embedding ids through FBGEMM's UVM cache, and count the misses.

    FILE is text, Parquet, .npy, .npz or .pt. Several are read as one log.
    """
    refuse_inputs([plot], file)
    if no_offsets:
        if reading["offsets"]:
            raise ValueError("give --offsets or --no-offsets, not both")
        reading["offsets"] = False
    if (budget is None) != (not dims):
        raise ValueError("--budget and --dims go together")
    if budget is not None and (plot or policy != "lru" or load_factor != 0.2):
        raise ValueError(
            "--budget sizes LRU caches, so it takes no --load-factor, --policy or --plot"
        )
    sets_for(1, load_factor)  # to refuse a bad one before a long read
    log = read_log(file, rows, batch_size, columns=ids, **reading)
    settings = {
        "batch_size": batch_size,
        "batch_unit": log.batch_unit,
        "tables": dict(zip(log.names, log.rows, strict=True)),
    }
    tables = f" as {len(log.rows)} tables" if log.rows[1:] else ""
    read = printable(f"from {log.source}{tables}, {batch_size:,} {log.batch_unit} a batch")
    if budget is not None:
        found = place(
            log,
            log.rows,
            dims if dims[1:] else dims[0],
            budget,
            optimizer=optimizer,
            precision=precision,
            warmup=warmup,
            ways=ways,
        )
        if as_json:
            echo_json(found.to_dict() | settings)
        else:
            click.echo(f"Read {read}\n\n{found!r}\n\n{found.fbgemm_source()}")
        return

    whole = simulate(log, log.rows, load_factor, policy, ways=ways)
    if warmup >= len(whole.per_batch):
        raise ValueError(f"--warmup leaves none of the {len(whole.per_batch):,} batches")
    replay, reason = replace(whole, per_batch=whole.per_batch[warmup:]), too_short(whole)
    notes = (
        [f"{reason}. These counts are exact for this log, and say little of a long run"]
        if reason
        else []
    )
    if plot:
        _draw(miss_curve(log, log.rows, ways=ways, warmup=warmup), replay, load_factor, plot)
    if as_json:
        echo_json(replay.to_dict() | {"load_factor": load_factor, "notes": notes} | settings)
        return
    parts = [f"Read {whole.totals[1]:,} ids {read}", repr(replay), *(f"Note: {n}." for n in notes)]
    click.echo("\n\n".join(parts))


def _draw(curve: MissCurve, replay: Replay, load_factor: float, path: Path) -> None:
    from matplotlib.figure import Figure

    from perfrecipes import style

    figure = Figure(figsize=(7.2, 4), dpi=120, layout="constrained")
    ax = curve.plot(figure.subplots())
    label = f"exact replay, {replay.policy}"
    ax.plot(load_factor, replay.miss_rate, "o", color=style.BLUE, mec="black", label=label)
    ax.plot(load_factor, replay.conflict_rate, "o", color=style.RED, mec="black")
    ax.legend()
    write_figure(path, figure)

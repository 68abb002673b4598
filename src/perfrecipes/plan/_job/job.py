"""A model, a GPU and a length of sequence, to be forecast in any layout."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from perfrecipes._costs.gpus import Gpu
from perfrecipes._costs.timing import nccl_tests as measurements
from perfrecipes._costs.timing.machine import HOP_SECONDS, Machine, bind
from perfrecipes._report.findings import Finding
from perfrecipes._report.label import Label
from perfrecipes._report.units import size
from perfrecipes._step.allocator import Settings
from perfrecipes._step.memory import replay
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _accuracy_quote, _pipeline
from perfrecipes.plan import _codes as codes
from perfrecipes.plan._advice import Evidence
from perfrecipes.plan._forecast import Forecast, check_counts

if TYPE_CHECKING:
    from perfrecipes.plan._job.layout import Layout
    from perfrecipes.plan._job.search import Search
    from perfrecipes.plan._job.step import Steps

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_METHOD = (
    "Each kind of layer was recorded once, and its kernels are scaled down to each rank's share "
    "of the work. Weights and AdamW are in float32. With expandable segments, reserved memory is "
    "taken to be 5% above allocated."
)
_UNTIED = (
    "The first and the last stage each hold a copy of the tied embedding. torch's pipelines do "
    "not keep the two equal, and the forecast leaves out the all-reduce that would keep them "
    "equal."
)
_WHOLE = "In a pipeline, FSDP2 keeps a stage's weights and gradients whole until the step ends."


class Job:
    """Pretraining a Hugging Face decoder, dense or with experts, on any number of GPUs.

    Its real layers are recorded once, on fake tensors. :doc:`/docs/layouts` has the method.

    :param config: A config, its dict, its file or folder, or a model's name on the hub. Of a model
        with images, only the language model counts.
    :param gpu: A name, or a specification from :func:`perfrecipes.hardware.gpu`.
    :param length: The tokens in a sequence.
    :param compile: Whether each layer and the loss are compiled.
    :param fp8: True or ``"tensorwise"``, or ``"rowwise"``, for the layers' products in FP8.
    :param network_bandwidth: As for :func:`forecast`.
    :param nccl_tests: In its place, one or more files with the output of nccl-tests on your nodes.
    :param network_latency: As for :func:`forecast`.
    :param gpus_per_node: As for :func:`forecast`.
    :raises ValueError: If the config is of no decoder, the GPU has no FP8, or a file is unsound.

    >>> config = {"model_type": "llama", "num_hidden_layers": 8}
    >>> job = plan.Job(config, "H100", length=4096)
    >>> job.forecast(dp=4, tp=2).fits
    True
    """

    def __init__(
        self,
        config: Any,
        gpu: str | Gpu = "H100",
        *,
        length: int = 4096,
        compile: bool = False,
        fp8: bool | Literal["tensorwise", "rowwise"] = False,
        network_bandwidth: float | None = None,
        nccl_tests: Paths | None = None,
        network_latency: float = HOP_SECONDS,
        gpus_per_node: int | None = None,
    ) -> None:
        from perfrecipes.plan._job.decoder import Decoder

        check_counts(length=length)
        machine = bind(gpu, network_bandwidth, network_latency, gpus_per_node)
        if not 2 <= length <= 2**22:
            raise ValueError(f"length must be from 2 to {2**22:,}, not {length}")
        if fp8 not in (False, True, "tensorwise", "rowwise"):
            raise ValueError(f'fp8 is False, "tensorwise" or "rowwise"; not {fp8!r}')
        if fp8 and not (machine.gpu.fp8_flops and machine.gpu.capability):
            raise ValueError(f"FP8 training is not modelled on the {machine.gpu.name}")
        if nccl_tests is not None:
            if network_bandwidth is not None:
                raise ValueError("give either network_bandwidth or nccl_tests")
            paths = [nccl_tests] if isinstance(nccl_tests, str | os.PathLike) else nccl_tests
            network = replace(machine.network, measured=measurements.read(map(Path, paths)))
            machine = replace(machine, network=network)
        self._is_assumed = network_bandwidth is None and nccl_tests is None
        self._decoder, self._machine, self._length = Decoder(config), machine, length
        self._decoder.check_length(length)
        self._compiled, self._scaling = bool(compile), "tensorwise" if fp8 is True else fp8 or None
        self._recording = functools.cache(
            lambda checkpoint: self._decoder.record(
                machine.gpu, length, checkpoint, self._compiled, self._scaling
            )
        )
        self._steps = self._on(machine)

    @property
    def parameters(self) -> int:
        """The number of the model's parameters."""
        return self._decoder.parameters

    def __repr__(self) -> str:
        what = f"{self._decoder.config.model_type}, {self.parameters / 1e9:.3g}B"
        return f"Job({what}, {self._machine.gpu.name}, length={self._length})"

    def forecast(
        self,
        *,
        dp: int = 1,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        ep: int = 1,
        shard: Literal["none", "optimizer", "all"] = "all",
        microbatch: int = 1,
        microbatches: int = 1,
        checkpoint: bool | Literal["selective"] = False,
        schedule: Literal["GPipe", "1F1B", "interleaved", "zero-bubble"] = "1F1B",
        layers: Sequence[int] | None = None,
    ) -> Forecast:
        """Forecast a step on ``dp × tp × pp × cp`` GPUs.

        :param dp: Data parallelism: the copies of the model that each take their own sequences.
        :param tp: Tensor parallelism, with sequence parallelism and a parallel loss.
        :param pp: The ranks of a pipeline.
        :param cp: Context parallelism: the ranks that share a sequence.
        :param ep: Expert parallelism. Its ranks are among those of ``dp × cp × tp``.
        :param shard: What ``dp × cp`` shards: nothing, the optimizer with its float32 weights, or
            everything.
        :param microbatch: The sequences in a microbatch.
        :param microbatches: How many of those each copy takes in a step.
        :param checkpoint: Whether each layer runs again in the backward pass. ``"selective"`` keeps
            attention's result and every second product.
        :param schedule: Of a pipeline. Interleaved and zero-bubble give each rank two parts.
        :param layers: How many layers each part has. By default, as equal as they can be.
        :raises ValueError: If the layout does not divide the model. It gives the reason.
        """
        from perfrecipes.plan._job.layout import Layout, checked

        options = shard, microbatch, microbatches, checkpoint, schedule, tuple(layers or ())
        return self._forecast(
            checked(Layout(dp, tp, pp, cp, ep, *options), self._decoder, self._length)
        )

    def search(
        self,
        gpus: int,
        tokens: int = 2**22,
        *,
        price: float | None = None,
        progress: bool | None = None,
    ) -> Search:
        """Try every layout of so many GPUs, and rank those that fit.

        :param gpus: How many there are.
        :param tokens: The tokens of one step on all of them, in whole sequences.
        :param price: Of one GPU for an hour. It gives the cost of a billion tokens.
        :param progress: Whether to show a progress bar. By default, only in a terminal.
        :raises ValueError: If no layout divides the model, the GPUs and the tokens.
        """
        from perfrecipes.plan._job.search import search

        check_counts(gpus=gpus, tokens=tokens)
        if tokens % self._length:
            raise ValueError(
                f"tokens must be a multiple of the length, {self._length}; not {tokens}"
            )
        if price is not None and not (isinstance(price, int | float) and 0 < price < 1e9):
            raise ValueError(f"price must be a positive number, not {price!r}")
        return search(
            self._steps, self._on, self._forecast, gpus, tokens, price, progress, self._scaling
        )

    def _on(self, machine: Machine) -> Steps:
        from perfrecipes.plan._job.shares import BFLOAT16, Setting
        from perfrecipes.plan._job.step import Steps

        gathered = 1 if self._scaling == "tensorwise" else BFLOAT16
        return Steps(
            Setting(self._decoder, machine, self._length, self._compiled, gathered), self._recording
        )

    def _forecast(self, layout: Layout) -> Forecast:
        from perfrecipes.plan._job.step import RESERVED, Step

        step, machine = Step(self._steps, layout), self._machine
        room = machine.usable_bytes(layout.gpus > 1) / RESERVED
        played = [
            _pipeline.Played(
                tape,
                replace(replay(tape.entries, room, Settings(expandable=True)), flushes={}),
                Timeline.of(tape.steps[-1]),
            )
            for tape in step.tapes()
        ]
        tokens = layout.dp * layout.microbatch * layout.microbatches * self._length
        layers = layout.layers, self._steps.costs(layout)
        advise = functools.partial(self._on_memory, layout)
        found = _pipeline.joined(
            played, machine, tokens, True, [*self._notes(layout)], layers, advise
        )
        if pipeline := found.pipeline:
            stages = [
                replace(s, peak_reserved=round(RESERVED * s.peak_allocated))
                for s in pipeline.stages
            ]
            pipeline = replace(pipeline, stages=stages)
        rank = found._evidence.tape.rank * layout.pp // layout.gpus
        return replace(
            found,
            peak_reserved=round(RESERVED * found.peak_allocated),
            pipeline=pipeline,
            _collectives=functools.partial(step.collectives, rank),
            _log_label=Label.modelled("the layout"),
        )

    def _notes(self, layout: Layout) -> Iterator[str]:
        machine = self._machine
        yield _METHOD
        yield from sorted(self._recording(layout.checkpoint).notes)
        yield from self._decoder.caveats(self._length)
        if layout.pp > 1 and self._decoder.is_tied:
            yield _UNTIED
        if layout.pp > 1 and layout.schedule == "1F1B" and layout.order == "GPipe":
            yield "torch's 1F1B needs a microbatch for each stage, so this runs as GPipe."
        if layout.pp > 1 and layout.shard == "all" and layout.dp * layout.cp > 1:
            yield _WHOLE
        if self._is_assumed and layout.gpus > machine.network.gpus_per_node:
            yield (
                f"The forecast assumes {machine.network.bandwidth / 1e9:g} GB/s a GPU between "
                "nodes. Give your own bandwidth, or the output of nccl-tests."
            )
        if not machine.is_calibrated:
            yield machine.caveat
        yield _accuracy_quote.of_layouts(layout.gpus > machine.network.gpus_per_node)

    def _on_memory(self, layout: Layout, seen: Evidence) -> Iterator[Finding]:
        from perfrecipes.plan._job.step import RESERVED, Step

        if seen.replayed.fits:
            return
        sequences = layout.microbatch * layout.microbatches
        cures: dict[str, dict[str, Any]] = {
            f"microbatch=1 and microbatches={sequences}": {
                "microbatch": 1,
                "microbatches": sequences,
            },
            'shard="all"': {"shard": "all"},
            "checkpoint=True": {"checkpoint": True},
        }
        cures[
            ", ".join(name for name, each in cures.items() if replace(layout, **each) != layout)
        ] = {key: value for each in cures.values() for key, value in each.items()}
        needed = RESERVED * seen.peak
        problem = f"The step needs {size(needed)}, and the GPU has {size(seen.usable)}."
        for words, changes in cures.items():
            if (
                peak := RESERVED * Step(self._steps, replace(layout, **changes)).peak()
            ) <= seen.usable:
                code = codes.CHECKPOINTING if "checkpoint" in words else codes.ACTIVATIONS
                code = codes.MODEL_STATE if words == 'shard="all"' else code
                yield code(f"{problem} With {words} it would need {size(peak)}.", needed - peak)
                return
        cure = "No change of batch, sharding or checkpointing is enough. Try Job.search."
        yield codes.TOO_LARGE(f"{problem} {cure}", needed - seen.usable)

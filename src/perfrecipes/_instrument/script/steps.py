"""Find a script's steps, and stop it once they repeat."""

import gc
import itertools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from torch import is_grad_enabled, nn
from torch.optim import Optimizer

from perfrecipes._instrument import heap, internals
from perfrecipes._instrument.on_gpu import count_parameters, graphs_of
from perfrecipes._instrument.patching import Patch
from perfrecipes._instrument.recorder.gpu_work import GpuWork
from perfrecipes._instrument.script import _torch
from perfrecipes._instrument.script.batches import Batches
from perfrecipes._instrument.script.ending import end
from perfrecipes._instrument.script.reading import Reads
from perfrecipes._report.units import counted
from perfrecipes._step.memory import LEAK_BYTES, change
from perfrecipes._step.tape import Call, Entry

_MOST_STEPS, _STEPS_THAT_SHOW_A_LEAK = 10, 4
# With no update: how much inference is enough, and how much may come before training.
_ENOUGH, _TOO_MUCH = (300, 1.5e5), (3000, 1.5e6)  # passes, and entries
_MOST_MICROBATCHES = 1100
_TRAINS = re.compile(r"\.backward\(|\.fit\(|Trainer\(")
_CAPTURES = re.compile(r"CUDAGraph\(|make_graphed_callables\(")
_MOST_WARM_UP_STEPS = 30


class Boundary(NamedTuple):
    owner: int  # the id of a module or an optimizer
    at: int  # a place on the tape


class Steps:
    def __init__(
        self,
        work: GpuWork,
        reads: Reads,
        batches: Batches,
        source: str,
        stop: Callable[[], NoReturn],
    ) -> None:
        self._work, self._reads, self._batches, self._stop = work, reads, batches, stop
        self._tape, self.entries = work.tape, work.tape.steps[-1]
        self._may_train = bool(_TRAINS.search(source))
        self._passes: list[Boundary] = []
        self._updates: list[Boundary] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._depth, self._has_gradients = 0, False
        self.on_progress: Callable[[], None] = lambda: None
        self._graphs, self._has_replayed = graphs_of(work.device), False
        self._graphs.on_replay, self._may_capture = self._on_replay, bool(_CAPTURES.search(source))

    def patches(self) -> Iterator[Patch]:
        def call(original: Callable[..., Any]) -> Callable[..., Any]:
            def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                self.on_progress()
                if self._depth or internals.backward_call_id() != -1:
                    return original(module, *args, **kwargs)
                with self.a_pass(module):
                    return original(module, *args, **kwargs)

            return __call__

        def create(original: Callable[..., None]) -> Callable[..., None]:
            def __init__(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
                original(optimizer, *args, **kwargs)
                self._optimizers.add(optimizer)

            return __init__

        def backward(original: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                self._has_gradients = True
                if not self._models and not self._updates:  # the model is plain tensors
                    self._passes.append(Boundary(0, len(self.entries)))
                    self._limit_passes(0)
                return original(*args, **kwargs)

            return run

        yield from _torch.around_the_engine(backward)
        yield nn.Module, "__call__", call
        yield Optimizer, "__init__", create

    @contextmanager
    def a_pass(self, model: nn.Module) -> Iterator[None]:
        """The outermost call of a module, or of its ``generate``."""
        has_weights = not self._depth and next(model.parameters(), None) is not None
        if has_weights:
            self._begin(model)
        self._depth += 1
        self._reads.in_forward = True
        try:
            yield
        finally:
            self._depth -= 1
            self._reads.in_forward = self._depth > 0
        if has_weights:
            self._work.storages.end_forward()

    def _on_replay(self) -> None:
        """All before the first replay of a CUDA graph was its warm-up."""
        if not self._has_replayed:
            self._has_replayed = True
            self._updates.clear()
            del self._passes[: len(self._passes) - bool(self._depth)]

    def _begin(self, model: nn.Module) -> None:
        if capture := self._graphs.capturing:
            self._work.locator.modules.add_tree(model)
            capture.before_replay.append(lambda: None if self._depth else self._begin(model))
            return
        if not self._models:
            # When Python collects cycles is a matter of chance, and a forecast should not be.
            gc.collect()
            gc.disable()
            self._work.storages.end_forward("inputs")
        gc.collect(0)
        self._reads.repeats.clear()
        if model not in self._models:
            self._models.add(model)
            self._work.locator.modules.add_tree(model)
            self._count(model)
        self._batches.passes_without_gradients += not is_grad_enabled()
        self._passes.append(Boundary(id(model), len(self.entries)))
        if not self._updates:
            self._limit_passes(id(model))

    def _count(self, model: nn.Module) -> None:
        with internals.unobserved():
            count_parameters(self._work.storages, model, self._work.locator.modules)

    def _limit_passes(self, model: int) -> None:
        own = [each.at for each in self._passes if each.owner == model]
        may_train = (self._may_train and not self._has_gradients) or len(self._optimizers) > 0
        passes, entries = _TOO_MUCH if may_train else _ENOUGH
        if may_train and self._has_gradients:
            passes, entries = _MOST_MICROBATCHES, math.inf
        if len(own) > 3 and (len(own) > passes or own[-1] - own[0] > entries):
            if may_train:
                end(self._no_update(len(own)))
            self._tape.notes.add(
                f"The script was stopped after {len(own) - 1} calls of its model. Whatever it does "
                "later is not forecast."
            )
            self._stop()

    def _no_update(self, passes: int) -> ValueError:
        cure = "If it evaluates first, shorten that for the forecast"
        if self._has_gradients:
            cure = "If it updates the weights by hand, remove the optimizer that it does not use"
        return ValueError(
            f"the script called its model {passes:,} times and no optimizer stepped. {cure}"
        )

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if capture := self._graphs.capturing:
            capture.after_replay.append(lambda: self.after_update(optimizer))
            return
        if self._updates and self._updates[-1].at == len(self.entries):
            self._optimizers.discard(optimizer)  # it wraps another, or has nothing to do
            if len(self._updates) > _MOST_STEPS or any(map(_is_kernel, self.entries)):
                return
        self._updates.append(Boundary(id(optimizer), len(self.entries)))
        self._batches.note_update()
        self._reads.repeats.clear()
        self.on_progress()
        ends = self._ends()
        warms_up = self._may_capture and not self._has_replayed and len(ends) < _MOST_WARM_UP_STEPS
        if len(ends) < 2 or warms_up:
            return
        steps = [self.entries[a:b] for a, b in itertools.pairwise([self._start(), *ends])]
        stepped = {each.owner for each in self._updates}
        is_settled = self._batches.are_settled and stepped >= set(map(id, self._optimizers))
        grows = sum(map(change, steps[-1])) >= LEAK_BYTES and len(ends) < _STEPS_THAT_SHOW_A_LEAK
        if is_settled and not grows and any(_repeats(each, steps[-1]) for each in steps[:-1]):
            self._stop()
        if len(ends) >= _MOST_STEPS:
            self._stop()

    def _ends(self) -> list[int]:
        """With several optimizers, a step ends with the one that was the last to begin."""
        last = [*dict.fromkeys(each.owner for each in self._updates)][-1]
        return [each.at for each in self._updates if each.owner == last]

    def _start(self) -> int:
        """Of the first step: all before the first call of a model is set-up."""
        first = next((each.at for each in self._passes if each.owner), 0)
        return first if first < self._updates[0].at else 0

    def cut(self, has_ended: bool) -> None:
        """Divide the tape, so that its last step is the one to time."""
        for module in heap.instances(nn.Module):
            if "_modules" in vars(module) and not module._modules:
                self._count(module)
        for model in self._models:
            self._count(model)
            with internals.unobserved():
                self._work.storages.count_as("gradients", (p.grad for p in model.parameters()))
        bounds = self._training(has_ended) if self._updates else self._inference()
        tape, entries = self._tape, self.entries
        tape.before += entries[: bounds[0]]
        tape.steps = [entries[a:b] for a, b in itertools.pairwise(bounds)]
        tape.after = entries[bounds[-1] :]
        if not any(_is_kernel(each) and each.kernel.kind != "copy" for each in tape.steps[-1]):  # type: ignore[union-attr]
            end(ValueError("the script ran nothing on the GPU: it never moves its model there"))

    def _training(self, has_ended: bool) -> list[int]:
        bounds, notes = [self._start(), *self._ends()], self._tape.notes
        steps, taken = [self.entries[a:b] for a, b in itertools.pairwise(bounds)], len(bounds) - 1
        repeated = [i for i in range(taken) if any(_repeats(s, steps[i]) for s in steps[:i])]
        if repeated:
            timed = repeated[-1]
        elif taken == 1:
            timed = 0
            notes.add(
                "The script takes one step only. A second step would begin with any state of the "
                "optimizer already allocated, and may need more memory."
            )
        else:
            timed = sorted(range(1, taken), key=lambda i: _flops(steps[i]))[(taken - 1) // 2]
            notes.add(
                f"No two of the {taken} steps that were run are alike. The peak is the highest "
                "among them, and a later step may exceed it. The time is that of the median step."
            )
        inside = [p.owner for p in self._passes if bounds[timed] <= p.at < bounds[timed + 1]]
        calls = max(Counter(inside).values(), default=1)
        what = f"A step is one optimizer update, with {counted(calls, 'call')} of the model."
        later = (
            f" The script was stopped after {counted(taken, 'step')}, so whatever it does later, "
            "such as an evaluation, is not forecast."
        )
        notes.add(what if has_ended else what + later)
        return bounds[: timed + 2]

    def _inference(self) -> list[int]:
        if self._optimizers and (self._has_gradients or self._reads.doubts):
            end(self._no_update(len(self._passes)))
        if not self._passes[1:] and not any(each.owner for each in self._passes):
            self._tape.notes.add("The script calls no module, so all that it does is one step.")
            return [0, len(self.entries)]
        flops = Counter[int]()
        for each, until in zip(
            self._passes, [*(p.at for p in self._passes[1:]), None], strict=True
        ):
            flops[each.owner] += _flops(self.entries[each.at : until]) + 1
        heaviest = flops.most_common(1)[0][0]
        own = [each.at for each in self._passes if each.owner == heaviest]
        self._tape.notes.add(
            "The script never steps an optimizer, so a step is one call of the model or of its "
            "generate, and everything until the next call."
            if own[1:]
            else (
                "The script never steps an optimizer, so the step runs from the first call of a "
                "model to the end."
            )
        )
        return own if own[1:] else [self._passes[0].at, len(self.entries)]


def _is_kernel(entry: Entry) -> bool:
    return isinstance(entry, Call) and entry.kernel is not None


def _flops(step: list[Entry]) -> int:
    return sum(each.kernel.flops for each in step if isinstance(each, Call) and each.kernel)


def _products(step: list[Entry], backward: bool) -> list[tuple[str, int]]:
    return [
        (each.kernel.kind, each.kernel.flops)
        for each in step
        if isinstance(each, Call)
        and each.kernel
        and each.kernel.kind in ("matmul", "attention", "convolution")
        and each.place.phase != "optimizer"
        and (each.place.phase == "backward") == backward
    ]


def _repeats(earlier: list[Entry], step: list[Entry]) -> bool:
    """The earlier one may begin with more, such as an evaluation."""
    forward, before = _products(step, False), _products(earlier, False)
    same_forward = before[len(before) - len(forward) :] == forward
    return same_forward and _products(step, True) == _products(earlier, True)

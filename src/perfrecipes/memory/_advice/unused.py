"""Memory that is reserved and not used, with a remedy that a replay has confirmed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, size
from perfrecipes._step.allocator import MIB, Settings
from perfrecipes.memory._advice import codes
from perfrecipes.memory._advice.shortage import NOTABLE
from perfrecipes.memory._analysis.replaying import Answer, Question, ask
from perfrecipes.memory._data.history import History

_LEAST_BYTES = 128 * MIB
_SPLITS_MB = (512, 128, 32)
_ON_ONE_STREAM = (
    "Allocate these tensors on the main stream, and order the streams with wait_stream in place "
    "of record_stream. Then"
)
_IN_ONE_POOL = "Let the graphs share one pool (pool=), or capture less. With no private pool"


class Unused:
    def __init__(self, history: History, capacity: int | None, step_ends: list[int]) -> None:
        self._history, self._capacity, self._ends = history, capacity, step_ends

    def at_the_failure(self) -> Finding | None:
        history, shortage = self._history, self._history.shortage()
        assert history.failure and shortage
        # Before it fails, the allocator waits for every stream. So no block is pending.
        moment, idle = history.failure.moment, shortage.reserved - shortage.allocated
        needed = int(history.requested[moment]) + shortage.asked
        fitted_before = needed <= history.requested[: moment + 1].max()
        is_known = history.is_complete  # the rest of the step is
        if idle < NOTABLE * (shortage.reserved + shortage.free) and not (fitted_before or is_known):
            return None
        problem = (
            f"{size(shortage.asked)} was asked for, with {size(shortage.free)} free and "
            f"{size(idle)} reserved but unused"
        )
        outcome = "fits, and reserves" if is_known else "gets past this request, and reserves"
        return self._explain(
            problem,
            (idle, shortage.private, shortage.other_streams),
            lambda answer: answer.replayed.fits,
            outcome,
            history.failure.stack.line,
        )

    def without_a_failure(self) -> Finding | None:
        history, capacity = self._history, self._capacity
        reserved, requested = int(history.reserved.max()), history.peak_held
        private = sum(
            s.size - sum(n for _, n in s.used) for s in history.segments if s.kind.private
        )
        since = self._ends[0] if self._ends else 0
        retries = sum(forced and place >= since for place, forced in history.flushes.items())
        if retries >= (1 if history.is_modelled else 2):
            self._capacity = capacity or reserved
            problem = (
                "The run fits only because the allocator empties its cache "
                f"{counted(retries, 'time')}, and that makes it wait for the GPU"
            )
            found = self._explain(
                problem,
                (reserved - requested, private, None),
                lambda answer: answer.replayed.fits and not answer.recurring_flushes(),
                "does not empty the cache, and reserves",
            )
            cure = "No other setting avoids that in a replay of the allocations, so lower the peak."
            return found or codes.FRAGMENTED(f"{problem}. {cure}", reserved - requested)
        # What was cached before the history began may have served a higher peak.
        gap = max(
            reserved - max(requested, int(history.reserved[0])), min(private, reserved - requested)
        )
        if gap < min(max(reserved / 3, _LEAST_BYTES), NOTABLE * (capacity or math.inf)):
            return None
        return self._explain(
            f"The allocator reserves {size(reserved)}, for a peak of {size(requested)} in tensors",
            (reserved - requested, private, None),
            lambda answer: answer.replayed.fits and answer.peak_reserved < reserved - gap / 3,
            "reserves",
        )

    def _explain(
        self,
        problem: str,
        parts: tuple[int, int, int | None],
        is_cured: Callable[[Answer], bool],
        outcome: str,
        source: str | None = None,
    ) -> Finding | None:
        """``parts`` are the unused bytes, those of private pools, and those of other streams."""
        history, (idle, private, streams) = self._history, parts
        as_it_is = Question(history.settings, self._capacity or math.inf)

        def confirmed(*options: tuple[str, Question]) -> str | None:
            for words, question in options:
                if is_cured(answer := ask(history, question, self._ends, False)):
                    return (
                        f"{words} a replay of the allocations {outcome} "
                        f"{size(answer.peak_reserved)}."
                    )
            return None

        settings = [(words, replace(as_it_is, settings=each)) for words, each in self._settings()]
        if private >= idle / 2 and (
            cure := confirmed((_IN_ONE_POOL, replace(as_it_is, one_pool=True)))
        ):
            why = f"{size(private)} lies in private pools, which only their CUDA graphs can use"
            return codes.GRAPH_POOL(f"{problem}. {why}. {cure}", private, source=source)
        blocks = history.blocks
        has_streams = (
            len(set(blocks.stream.tolist())) > 1 or (blocks.released < blocks.died - 1).any()
        )
        one_stream = _ON_ONE_STREAM, replace(as_it_is, one_stream=True)
        is_theirs = has_streams if streams is None else streams >= idle / 2
        if is_theirs and (cure := confirmed(*settings[:1] * (streams is not None), one_stream)):
            why = (
                "Each stream has a cache of its own, and a freed block cannot be reused until "
                "every stream that used it has finished with it"
            )
            return codes.OTHER_STREAM(f"{problem}. {why}. {cure}", streams or idle, source=source)
        if cure := confirmed(*settings):
            why = "The free memory is in pieces that are too small for the later requests"
            return codes.FRAGMENTED(f"{problem}. {why}. {cure}", idle, source=source)
        return None

    def _settings(self) -> Iterator[tuple[str, Settings]]:
        own = self._history.settings
        if not own.expandable:
            expandable = replace(own, expandable=True, max_split=math.inf)
            yield "With PYTORCH_ALLOC_CONF=expandable_segments:True", expandable
        # How older blocks would have lain under it is not known.
        for each in _SPLITS_MB if self._history.is_whole and not own.expandable else ():
            limited = replace(own, max_split=each * MIB)
            yield f"With PYTORCH_ALLOC_CONF=max_split_size_mb:{each}", limited

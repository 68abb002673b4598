"""Embedding bags that train through FBGEMM's cache."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from perfrecipes._instrument import inspection, internals
from perfrecipes.embedding import _torch
from perfrecipes.embedding._bag import backward, ranks, state_dict
from perfrecipes.embedding._bag.backward import BackwardPass, Lookup
from perfrecipes.embedding._bag.bags import read_bags
from perfrecipes.embedding._bag.handle import Handle, Trained
from perfrecipes.embedding._bag.layout import Layout, Rule
from perfrecipes.embedding._bag.stats import Stats
from perfrecipes.embedding._bag.store import NoCache, RowStore, from_version_1
from perfrecipes.embedding._bag.table_file import Resume, TableFile
from perfrecipes.embedding._bag.tiers import Tiers, empty_cache, host_tensor
from perfrecipes.embedding._directory.cache import Cache, Policy, sets_for
from perfrecipes.embedding._ids import Rows, positive, table_sizes
from perfrecipes.embedding._torch import outside_graphs

File = str | os.PathLike[str]


class CachedEmbeddingBag(torch.nn.Module):
    """Embedding tables in host memory, under one cache on ``device`` that behaves as FBGEMM's.

    Rows are float32 and start as standard normal. Train them with a :class:`BagOptimizer`.
    ``requires_grad_(False)``, here or on a module around this one, freezes them, as ``lr=0`` does.

    :param rows: The table's height, or a list with that of each table.
    :param dim: The table's width, or a list with that of each table.
    :param mode: How a bag's rows are pooled: ``"sum"`` or ``"mean"``.
    :param lr: Give it for FBGEMM's fused step, which each backward pass takes by itself, with no
        :class:`BagOptimizer`.
    :param load_factor: The cache's lines, as a share of the rows. The default is 0.2, and 0 means
        no cache.
    :param sets: The cache's size in sets, in place of ``load_factor``. 0 means no cache.
    :param ways: The lines in a set, a power of two. FBGEMM has 32, or 64 on AMD's GPUs.
    :param policy: ``"lru"``, ``"lfu"``, or ``"lru_locked"`` for FBGEMM's ``prefetch_pipeline``.
    :param device: Where the cache is, and so the output.
    :param file: A ``.npy`` file to keep the tables in, memory-mapped. It must be new, unless you
        pass ``resume``.
    :param resume: True trains the rows that ``file`` holds. ``"unflushed"`` also accepts a file
        whose writer was killed.
    :param optimizer: The rule of a step: ``"sgd"``, or FBGEMM's ``"rowwise_adagrad"``.
    :param eps: What Adagrad adds to the root of a row's sum, before it divides by that.
    """

    specialize = True
    """Set it to False to take the per-row path for every batch."""

    handle: Handle | None
    """The bag's one parameter, or None with ``lr``. It is empty, and its ``grad`` has a row for
    each id that was used since the last ``zero_grad``."""

    def __init__(
        self,
        rows: Rows,
        dim: int | Sequence[int],
        *,
        mode: Literal["sum", "mean"] = "sum",
        lr: float | None = None,
        load_factor: float | None = None,
        sets: int | None = None,
        ways: int = 32,
        policy: Policy = "lru",
        device: torch.device | str = "cpu",
        file: File | None = None,
        resume: Resume = False,
        optimizer: Rule = "sgd",
        eps: float = 1e-8,
        _tables: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__()
        _refuse_fake_tensors()
        self.rows = table_sizes(rows)
        widths = dim if isinstance(dim, Iterable) else [dim] * len(self.rows)
        self.dims = [positive("dim", width) for width in widths]
        if len(self.dims) != len(self.rows):
            raise ValueError(f"there are {len(self.rows)} tables but {len(self.dims)} widths")
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode is 'sum' or 'mean', not {mode!r}")
        if lr is not None:
            _check_lr(lr)
        if optimizer not in ("sgd", "rowwise_adagrad"):
            raise ValueError(f"optimizer is 'sgd' or 'rowwise_adagrad', not {optimizer!r}")
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive, not {eps!r}")
        if sets is not None and load_factor is not None:
            raise ValueError("give load_factor or sets, not both")
        if resume not in (False, True, "unflushed"):
            raise ValueError(f"resume is True, False or 'unflushed', not {resume!r}")
        if resume and (file is None or _tables is not None):
            raise ValueError("resume=True takes the rows from file=, and from nowhere else")
        if sets is None:
            share = 0.2 if load_factor is None else load_factor
            sets = sets_for(sum(self.rows), share, ways) if share else 0
        self.mode, self.sets, self.ways, self.policy = mode, sets, ways, policy
        self.optimizer = optimizer

        layout = Layout(self.rows, self.dims, optimizer)
        directory = (Cache if sets else NoCache)(layout.shape[0], sets or 1, ways, policy)
        cache = empty_cache(sets * ways, layout.shape[1], device)
        if file is not None and resume:
            table: Tensor | TableFile = TableFile.resume(Path(file), layout, resume)
        else:
            table = _new_table(layout, file, cache, partial(_fill, layout, _tables))
        self.register_parameter("handle", Handle.on(cache.device) if lr is None else None)
        self._adopt(Trained(RowStore(Tiers(table, cache), directory), layout, eps, lr))

    def _adopt(self, trained: Trained) -> None:
        self._trained, self._store = trained, trained.store
        self._settings = vars(trained)  # an inspection puts back a module's dictionaries
        # Of the latest forward pass: the ranks that it averages over, or why it cannot train.
        self._group: Any = None
        self._inspected: inspection.Purpose | None = None
        self._recomputing: dict[int, weakref.ref[BackwardPass]] = {}  # by thread
        if self.handle is None:
            backward.watch_scalers()
        else:
            self.handle.trained = trained
        # An optimizer or an old loss can outlive the bag, and would otherwise keep its file.
        weakref.finalize(self, _let_go, weakref.ref(trained.store)).atexit = False

    @property
    def lr(self) -> float | None:
        """The fused step's learning rate, which you may change. None if an optimizer steps."""
        return self._trained.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        if self.lr is None:
            raise ValueError(
                "this bag was made without lr=, so the learning rate is its optimizer's"
            )
        self._trained.lr = _check_lr(lr)

    @property
    def eps(self) -> float:
        """What Adagrad adds to the root of a row's sum."""
        return self._trained.eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self._trained.eps = eps

    @classmethod
    def from_pretrained(cls, tables: Tensor | Iterable[Tensor], **options: Any) -> Self:
        """A trainable copy of one table or several.

        :param tables: Each of shape ``(rows, dim)``.
        :param options: The constructor's.
        """
        given = [tables] if isinstance(tables, Tensor) else list(tables)
        if any(table.ndim != 2 for table in given):
            raise ValueError("each table must have the shape (rows, dim)")
        rows, dims = [len(table) for table in given], [table.shape[1] for table in given]
        return cls(rows, dims, _tables=given, **options)

    def prefetch(self, indices: Tensor, offsets: Tensor | None = None) -> None:
        """Bring in a later batch's rows. Batches must then reach ``forward`` in the same order.

        :param indices: As in :meth:`forward`.
        :param offsets: As in :meth:`forward`.
        """
        outside_graphs(self._prefetch)(indices, offsets)

    def _prefetch(self, indices: Tensor, offsets: Tensor | None) -> None:
        _refuse_fake_tensors()
        self._store.prefetch(read_bags(indices, offsets, self.rows))

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pool a batch into the shape ``(batch, sum of the widths)``, prefetching it if need be.

        :param indices: With offsets they are flat, table after table. Without, their shape is
            ``(tables, batch, bag)``, or ``(batch, bag)`` for one table.
        :param offsets: The ``tables * batch + 1`` edges of the bags.
        :param per_sample_weights: Has the shape of ``indices``, and needs ``mode="sum"``.
        """
        return outside_graphs(self._forward)(indices, offsets, per_sample_weights)

    def _forward(self, indices: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        _refuse_fake_tensors()
        bags = read_bags(indices, offsets, self.rows)
        if weights is not None:
            if self.mode != "sum" or weights.shape != np.shape(indices):
                raise ValueError("per_sample_weights needs mode='sum' and the shape of indices")
            weights = weights.reshape(-1)
        trains = backward.trains(self._trained, self.handle)
        again = _torch.backward_pass_id() is not None  # activation checkpointing
        outer = self._note_context(again) if trains else None
        if trains := trains and torch.is_grad_enabled():
            self._refuse_wrappers()
        # The weights' gradient needs the rows as they are now, and only one path copies them.
        learned = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        per_row = learned or not self.specialize
        peek = again or bool(inspection.current())
        pooled, batch = self._store.pool(bags, self.mode, weights, per_row, peek)
        if trains:
            scales = None if weights is None else weights.detach().to(pooled, copy=True)
            context = self._group, outer, self._inspected
            lookup = Lookup(self._trained, self.handle, batch, self.mode, scales, *context)
            pooled = lookup.attach(pooled)
        tables = pooled.unflatten(0, (len(self.rows), len(pooled) // len(self.rows))).unbind()
        return torch.cat([out[:, :dim] for out, dim in zip(tables, self.dims, strict=True)], 1)

    def _note_context(self, again: bool) -> "weakref.ref[BackwardPass] | None":
        """A recomputed pass is outside its wrappers, so it goes by what the first one saw.

        Returns the outermost backward pass that is recomputing.
        """
        if not again:
            self._inspected = inspection.current()
            self._recomputing.clear()
            try:
                self._group = ranks.averaging_group(_torch.data_parallel_around(self), self.handle)
            except ranks.Unsupported as refusal:
                self._group = str(refusal)
            return None
        thread = threading.get_ident()
        outer = backward.unended(self._recomputing.get(thread)) or BackwardPass.current()
        assert outer
        self._recomputing[thread] = reference = weakref.ref(outer)
        return reference

    def _refuse_wrappers(self) -> None:
        if isinstance(self._group, str):
            raise RuntimeError(self._group)
        if _torch.is_replica(self) or not isinstance(self.handle, Handle | None):
            raise RuntimeError(
                "a CachedEmbeddingBag cannot train with its parameters replaced, as by FSDP, "
                "DataParallel or functional_call: its rows are not among them"
            )

    def flush(self) -> None:
        """Write every cached row to the table, and a mapped table to disk. The rows stay cached."""
        self._store.flush()
        if file := self._store.tiers.file:
            file.check_not_deleted()

    def release_file(self) -> None:
        """Flush, and let another process train the file. Collection and exit do this too."""
        self.flush()
        self._store.release_file()

    def keep_in(self, file: File | None) -> None:
        """Copy the tables to a new file, or to memory, and train them there from now on.

        :param file: One that does not exist yet, or None for memory.
        """
        layout, cache = self._trained.layout, self._store.tiers.cache
        self._store.keep_in(lambda old: _new_table(layout, file, cache, lambda new: new.copy_(old)))

    def weights(self) -> list[Tensor]:
        """Flush, and return a view of each table, which you may also write to."""
        return self._store.views(self._trained.layout.tables())

    def stats(self) -> Stats:
        """The counters, for the latest prefetch and in total."""
        return self._store.stats()

    def reset_cache(self) -> None:
        """Flush, and then empty the cache, the prefetch queue and the counters."""
        self._store.reset()

    def extra_repr(self) -> str:
        names = ["rows", "dims", "mode", "lr", "sets", "ways", "policy"]
        if self.optimizer != "sgd":
            names += ["optimizer", "eps"]
        values = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)

    # The rows are not parameters or buffers, so torch.nn.Module must be told how to handle them.

    def named_modules(
        self, memo: set[torch.nn.Module] | None = None, prefix: str = "", *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        purpose = _torch.purpose_of_walk()
        if isinstance(purpose, bool):
            # With lr= there is no parameter to hear of it: one would change what an optimizer's
            # checkpoint expects of the model.
            self._trained.requires_grad = purpose
        elif (
            purpose
            and self.handle is not None
            and f"{prefix}.handle".lstrip(".") not in purpose.ignored
        ):
            ranks.broadcast(self._store, purpose.group, purpose.source)
        yield from super().named_modules(memo, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if backward.trains(self._trained, self.handle) and _torch.copying_to_average():
            raise RuntimeError(
                "AveragedModel would not average the rows of a CachedEmbeddingBag, but keep them "
                "as they are now. Give it only the rest of the model"
            )
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for name in ("_trained", "_settings", "_group", "_inspected", "_recomputing"):
            del state[name]
        trained = self._trained
        return state | {"lr": self.lr, "eps": self.eps, "_requires_grad": trained.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tiers" in state:
            state["_store"] = from_version_1(state)
        # Earlier formats lack some of these.
        state = {"optimizer": "sgd", "eps": 1e-8, "_requires_grad": True, **state}
        state["_parameters"].setdefault("handle", None)
        settings = [state.pop(name) for name in ("eps", "lr", "_requires_grad")]
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt(Trained(self._store, Layout(self.rows, self.dims, self.optimizer), *settings))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(self._store.tiers.cache.new_empty(1))
        if probe.dtype != torch.float32:
            raise ValueError(f"the rows stay in float32: convert the output to {probe.dtype}")
        if probe.is_meta:
            raise ValueError(
                "a CachedEmbeddingBag would lose its cached rows on the meta device. For a "
                "forecast, leave it out of the model"
            )
        if probe.is_cpu and probe.is_shared() and backward.trains(self._trained, self.handle):
            raise ValueError("processes cannot share a bag that trains: each has its own cache")
        self._store.move(probe.device)
        if isinstance(self.handle, Handle):
            self.handle.move(probe.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        regions = state_dict.regions(self._trained.layout, prefix)
        views = self._store.views(list(regions.values()), contiguous=True)
        destination.update(zip(regions, views, strict=True))

    def _load_from_state_dict(
        self,
        given: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        wanted = state_dict.regions(self._trained.layout, prefix)
        missing = [key for key in wanted if key not in given]
        unexpected = [key for key in given if key.startswith(prefix) and key not in wanted]
        found, errors = state_dict.read(given, wanted, self._store.tiers.table)
        if (missing or unexpected) and _torch.loading_strictly():
            errors.append(
                f"The bag {prefix[:-1]!r} is left as it was; strict=False loads what fits."
            )
        missing_keys += missing
        unexpected_keys += unexpected
        error_msgs += errors
        if found and not error_msgs:
            self._store.overwrite(found)


def _refuse_fake_tensors() -> None:
    if internals.active_fake_mode():
        raise RuntimeError(
            "a CachedEmbeddingBag cannot run on fake tensors, as in a forecast or an export: what "
            "it does depends on the values of its ids. Size it with embedding.place"
        )


def _check_lr(lr: float) -> float:
    if lr is None or not 0 <= lr < math.inf:
        raise ValueError(f"lr must be zero or more, not {lr!r}")
    return lr


def _new_table(
    layout: Layout, file: File | None, cache: Tensor, fill: Callable[[Tensor], Any]
) -> Tensor | TableFile:
    if file is not None:
        return TableFile.create(Path(file), layout, lambda rows: fill(torch.from_numpy(rows)))
    fill(table := host_tensor(layout.shape, pinned=cache.is_cuda))
    return table


def _fill(layout: Layout, given: Sequence[Tensor] | None, table: Tensor) -> None:
    for index, (rows, columns) in enumerate(layout.tables()):
        table[rows, columns.stop :].zero_()
        if given is None:
            table[rows, columns].normal_()
        else:
            table[rows, columns].copy_(given[index].detach())


def _let_go(reference: "weakref.ref[RowStore]") -> None:
    if (store := reference()) and store.tiers.file:
        store.release_file_if_idle()

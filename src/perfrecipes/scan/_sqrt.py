"""Nested scans that keep one carry for each chunk of √T steps, and replay a chunk at a time."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from perfrecipes.scan import _torch
from perfrecipes.scan._operators import own
from perfrecipes.scan._steer import outputs_of

Tensors = list[torch.Tensor]


def chunks(length: int) -> list[tuple[int, int]]:
    """(number of chunks, steps in each), for the even part of a length and for what is left.

    A divisor near the root is preferred, as a remainder costs a second loop and a copy of ys.
    """
    root = math.isqrt(length)
    size = next((n for n in range(root, root // 2, -1) if length % n == 0), root)
    return [(length // size, size)] + [(1, length % size)] * (length % size > 0)


class SquareRootScan:
    """Stands in for torch's ``ScanAutogradImpl``, and shares its names."""

    def __init__(
        self,
        partition: _torch.Partition,
        saved: list[Node],
        init: Sequence[torch.Tensor],
        xs: Sequence[torch.Tensor],
        closure: Sequence[Any],
    ) -> None:
        self.backward_step = partition.backward
        self.init, self.saved_fw_xs, self.closure = list(init), list(xs), tuple(closure)
        self.n = len(init)
        self.parts = chunks(int(xs[0].shape[0]))
        self.checkpoints: list[Tensors] = []

        # A saved value is one of xs or the closure (by position), or is stacked in the replay.
        inputs = partition.forward.graph.find_nodes(op="placeholder")[self.n :]
        self.sources = [inputs.index(node) if node in inputs else None for node in saved]
        stacked = [partition.outputs + i for i, source in enumerate(self.sources) if source is None]
        self.step = _returning(partition.forward, list(range(partition.outputs)))
        self.replay_step = _returning(partition.forward, [*range(self.n), *stacked])

    def call_forward(self) -> tuple[torch.Tensor, ...]:
        n, width = self.n, len(self.saved_fw_xs)

        def chunk(*args: Any) -> Tensors:
            carry, xs, closure = args[:n], args[n : n + width], args[n + width :]
            outputs = _torch.scan_op(self.step, list(carry), list(xs), closure)
            return [*outputs, *map(own, carry)]

        carry, pieces = self.init, []
        for xs in self._split(self.saved_fw_xs):
            outputs = list(_torch.scan_op(chunk, carry, xs, self.closure))
            carry = outputs[:n]
            pieces.append(outputs[n:-n])
            self.checkpoints.append(outputs[-n:])
        return *carry, *_joined(pieces)

    def call_backward(self, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        n = self.n
        learns = [
            isinstance(c, torch.Tensor) and c.is_floating_point() | c.is_complex()
            for c in self.closure
        ]
        totals = [
            c.new_zeros(c.shape) for c, wanted in zip(self.closure, learns, strict=True) if wanted
        ]
        state = [*gradients[:n], *totals]
        pieces: list[Tensors] = []
        parts = zip(
            self.checkpoints, self._split(self.saved_fw_xs), self._split(gradients[n:]), strict=True
        )
        for checkpoints, xs, grad_ys in reversed(list(parts)):
            state, grad_xs = self._backward_part(state, [*checkpoints, *xs, *grad_ys], learns)
            pieces.insert(0, grad_xs)
        sums = iter(state[n:])
        return *state[:n], *_joined(pieces), *(next(sums) if wanted else None for wanted in learns)

    def _backward_part(
        self, state: Tensors, by_chunk: Tensors, learns: list[bool]
    ) -> tuple[Tensors, Tensors]:
        """``state`` is the carry's gradient, then the running gradients of the closure."""
        n, width, held, tables = self.n, len(self.saved_fw_xs), len(state), len(by_chunk)
        stacks = self.sources.count(None)

        def step(*args: Any) -> Tensors:
            end = len(args) - len(self.closure)
            xs, saved = args[held : held + width], iter(args[held + width : held + width + stacks])
            given = [*xs, *args[end:]]
            values = [next(saved) if source is None else given[source] for source in self.sources]
            grads = self.backward_step(*values, *args[:n], *args[held + width + stacks : end])
            learnt = [g for g, wanted in zip(grads[n + width :], learns, strict=True) if wanted]
            totals = [total + g for total, g in zip(args[n:held], learnt, strict=True)]
            return [*map(own, grads[:n]), *totals, *map(own, grads[n : n + width])]

        def chunk(*args: Any) -> Tensors:
            index, closure = args[held], args[held + 1 + tables :]
            mine = [t.index_select(0, index)[0] for t in args[held + 1 : held + 1 + tables]]
            carry, xs, grad_ys = mine[:n], mine[n : n + width], mine[n + width :]
            saved = _torch.scan_op(self.replay_step, carry, xs, closure)[n:]
            backwards = [t.flip(0) for t in (*xs, *saved, *grad_ys)]
            return list(_torch.scan_op(step, list(args[:held]), backwards, closure))

        # Chunks are picked by index: flipping xs, as torch does, would copy all of it.
        order = torch.arange(len(by_chunk[0]) - 1, -1, -1, device=by_chunk[0].device)[:, None]
        outputs = list(_torch.scan_op(chunk, state, [order], (*by_chunk, *self.closure)))
        state = outputs[:held]
        del outputs[:held]
        return state, [outputs.pop(0).flip(0, 1) for _ in range(width)]

    def _split(self, tensors: Sequence[torch.Tensor]) -> list[Tensors]:
        parts, start = [], 0
        for count, size in self.parts:
            end = start + count * size
            parts.append([t[start:end].unflatten(0, (count, size)) for t in tensors])
            start = end
        return parts


def _joined(pieces: list[Tensors]) -> Tensors:
    flat = [[tensor.flatten(0, 1) for tensor in piece] for piece in pieces]
    return flat[0] if len(flat) == 1 else [torch.cat(each) for each in zip(*flat, strict=True)]


def _returning(module: GraphModule, positions: list[int]) -> GraphModule:
    """A copy of a graph that computes only some outputs, each in a tensor of its own."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    graph, outputs = module.graph, outputs_of(module)
    with graph.inserting_before(graph.output_node()):
        kept = [graph.call_function(torch.ops.aten.clone.default, (outputs[i],)) for i in positions]
    graph.output_node().args = (tuple(kept),)
    graph.eliminate_dead_code()
    module.recompile()
    return module

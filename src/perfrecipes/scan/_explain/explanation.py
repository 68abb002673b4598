"""What scan would save for a body, found from one step of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node

from perfrecipes._instrument.lines import Line
from perfrecipes._instrument.state import objects_restored
from perfrecipes._report.findings import Finding, Findings, by_cost
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result
from perfrecipes._report.table import Table
from perfrecipes._report.units import shape
from perfrecipes.scan import _torch
from perfrecipes.scan._explain import codes, origins
from perfrecipes.scan._explain.saved import Policy, Saved
from perfrecipes.scan._run import guards, steering
from perfrecipes.scan._run.runner import Body, Save, _scan_dim, _tensors, run
from perfrecipes.scan._run.square_root import chunks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABEL = Label.modelled("the partition of one step")


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """The partition of one step, and what it adds up to. ``to_dict`` gives each graph as code."""

    save: Save
    """The mode."""
    steps: int
    """The length of the scan."""
    saved: list[Saved]
    """One row a value. For ``"sqrt"``, those of the chunk that is being replayed."""
    held_bytes: int
    """What the scan holds from its forward to its backward pass, beyond inputs and outputs."""
    loop_bytes: int
    """The same for a Python loop."""
    joint: GraphModule
    """One step and its gradient, before the cut."""
    forward: GraphModule
    """The part before the cut."""
    backward: GraphModule
    """The part after it."""
    _findings: Findings
    _names: dict[str, str]

    _json_adds = ("bytes_per_step",)

    @property
    def bytes_per_step(self) -> int:
        """The sum of the saved values' bytes."""
        return sum(saved.nbytes for saved in self.saved)

    def findings(self) -> Findings:
        """What is worth changing, most bytes first."""
        return self._findings

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the joint graph, with the forward pass on the left of the cut.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.scan._explain import drawing

        step = drawing.Step(self.forward, self.backward, self.saved, self._names)
        title = f"save={self.save!r}: {self.bytes_per_step:,} bytes a step"
        return drawing.draw_cut(step, title, _LABEL, ax)

    def _data(self) -> dict[str, Any]:
        graphs = {name: getattr(self, name).code for name in ("joint", "forward", "backward")}
        return super()._data() | graphs | self._findings._data()

    def _parts(self) -> list[Table]:
        rows = [[s.value, s.policy, s.shape, s.nbytes, s.source] for s in self.saved]
        title = (
            f"save={self.save!r} holds {self.held_bytes:,} bytes for {self.steps:,} steps; "
            f"a Python loop holds {self.loop_bytes:,}"
        )
        columns = ["value", "policy", "shape", "bytes a step", "line"]
        return [Table(columns, rows, title, _LABEL, formats={"shape": shape})]

    def _report_html(self) -> str:
        """The reader of a report cannot ask for the findings."""
        return super()._report_html() + (self._findings._report_html() if self._findings else "")


def explain(body: Body, init: Any, xs: Any, save: Save = "default", *, dim: int = 0) -> Explanation:
    """Show what :func:`run` would save. The tensors may be on the ``meta`` device.

    Only the first few steps run, whatever the length, and no gradient or random state changes.

    :param body: As in :func:`run`.
    :param init: The first carry.
    :param xs: The inputs of all the steps.
    :param save: One of :func:`run`'s modes.
    :param dim: The dimension of ``xs`` to scan along.
    :returns: Each saved value, and the bytes held.
    :raises TypeError: As :func:`run` does.
    :raises ValueError: As :func:`run` does, or if there is no step or nothing requires a gradient.

    >>> def body(h, x):
    ...     return torch.tanh(h + x), None
    >>> xs = torch.ones(10, 4, requires_grad=True)
    >>> scan.explain(body, torch.zeros(4), xs, "recompute").held_bytes
    160
    """
    inputs, xs_spec = _tensors(xs, "xs")
    dim = _scan_dim(inputs, dim)
    inputs, steps = [x.movedim(dim, 0) for x in inputs], inputs[0].shape[dim]
    if steps == 0:
        raise ValueError("xs has no steps to explain")
    with torch.enable_grad(), objects_restored():
        with guards.watching() as seen:
            run(body, init, _torch.tree_unflatten([x[:1] for x in inputs], xs_spec), save)
        if not seen:
            raise ValueError("nothing is saved, since no input or parameter requires a gradient")
        scan = seen[-1]
        slices = [
            _torch.tree_unflatten([x[index] for x in inputs], xs_spec)
            for index in range(min(steps, 4))
        ]
        with origins.LineRecorder() as recorder:
            body(init, slices[0])
        carries = _torch.tree_flatten(init)[0]
        loop_bytes = _loop_bytes(body, init, slices, steps, [*carries, *scan.operands])

    partition, known = scan.partition, origins.closure_names(body)
    closure = scan.operands[len(carries) + len(inputs) :]
    roles: list[tuple[str, Policy]] = [
        *((f"carry{path}", "CLONE") for path in _torch.leaf_paths(init)),
        *((f"x{path}", "REMOVE_XS") for path in _torch.leaf_paths(xs)),
        *(
            (known.get(id(value), f"closure[{index}]"), "REMOVE_ADDITIONAL_INPUTS")
            for index, value in enumerate(closure)
        ),
    ]
    primals = partition.joint.graph.find_nodes(op="placeholder")[: len(roles)]
    names = {node.name: name for node, (name, _) in zip(primals, roles, strict=True)}
    policies = {node.name: policy for node, (_, policy) in zip(primals, roles, strict=True)}
    lines = origins.lines_of(partition.joint, recorder.calls)
    saved = [_row(node, names, policies.get(node.name, "KEEP"), lines) for node in scan.saved]

    held = steps * sum(row.nbytes for row in saved)
    if save == "sqrt":
        held = sum(count for count, _ in chunks(steps)) * sum(leaf.nbytes for leaf in carries)
    found = list(_stacked_copies(partition.joint, primals, len(carries), len(inputs), saved, steps))
    if held > loop_bytes and not found:
        message = (
            f"scan holds {held:,} bytes where a Python loop holds {loop_bytes:,}. "
            'save="recompute" keeps only the carries, and save="sqrt" keeps only a few of those.'
        )
        found.append(codes.MORE_THAN_A_LOOP(message, held - loop_bytes))
    graphs = partition.joint, partition.forward, partition.backward
    return Explanation(save, steps, saved, held, loop_bytes, *graphs, by_cost(found, _LABEL), names)


def _row(node: Node, names: dict[str, str], policy: Policy, lines: dict[str, Line]) -> Saved:
    value = node.meta["val"]
    is_tensor = isinstance(value, torch.Tensor)
    nbytes = (
        value.numel() * value.element_size() if is_tensor and policy in ("KEEP", "CLONE") else 0
    )
    source, code = (line.source, line.code) if (line := lines.get(node.name)) else (None, "")
    sizes = tuple(value.shape) if is_tensor else ()
    return Saved(node.name, _describe(node, names), policy, sizes, int(nbytes), source, code)


def _describe(node: Node, names: dict[str, str]) -> str:
    if node.name in names:
        return names[node.name]
    operator, origin = steering.operator_name(node), node
    if operator in ("detach", "alias"):
        return _describe(node.all_input_nodes[0], names)
    if operator == "getitem":
        return f"{_describe(node.all_input_nodes[0], names)}[{node.args[1]}]"
    while len(origin.all_input_nodes) == 1:
        origin = origin.all_input_nodes[0]
    return f"{operator}({names[origin.name]})" if origin.name in names else operator


def _stacked_copies(
    joint: GraphModule, primals: list[Node], carries: int, xs: int, saved: list[Saved], steps: int
) -> Iterator[Finding]:
    kinds = [
        (
            codes.WEIGHT_SAVED,
            "is the same at every step",
            steering.invariants(joint, primals[carries + xs :]),
        ),
        (
            codes.INPUT_SAVED,
            "is only a copy of what xs holds",
            steering.copies_of(joint, primals[carries : carries + xs]),
        ),
    ]
    for code, what, nodes in kinds:
        names = {node.name for node in nodes}
        for row in saved:
            if row.node in names and row.nbytes:
                message = (
                    f"{row.value} {what}, and scan stacks it {steps:,} times. "
                    'save="lean" computes it again in the backward pass.'
                )
                yield code(message, steps * row.nbytes, source=row.source)


def _loop_bytes(body: Body, init: Any, slices: list[Any], steps: int, given: list[Any]) -> int:
    """Count what autograd saves in a few steps of a loop. After those, each adds the same."""

    def storages(tree: Any) -> dict[int, torch.UntypedStorage]:
        tensors = [leaf for leaf in _torch.tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]
        return {id(storage): storage for storage in map(torch.Tensor.untyped_storage, tensors)}

    saved: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: torch.Tensor) -> None:
        saved.update(storages(tensor))

    carry, totals, free = init, [], storages(given)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: torch.empty(0)):
        for x in slices:
            carry, _ = body(carry, x)
            returned = storages(carry)
            totals.append(sum(s.nbytes() for k, s in saved.items() if k not in free | returned))
    growth = totals[-1] - totals[-2] if len(totals) > 1 else 0
    return totals[-1] + (steps - len(totals)) * growth

"""The findings of :func:`check`: its symptoms, and the patterns that are known to cause them."""

from typing import Literal

from perfrecipes._report.findings import Code

Symptom = Literal[
    "wrong output", "wrong gradient", "wrong result when compiled", "error", "error when compiled"
]

WRONG_OUTPUT = Code("wrong-output", "An output differs from the loop's.")
WRONG_GRADIENT = Code("wrong-gradient", "The outputs agree, and a gradient does not.")
SCAN_ERROR = Code("scan-error", "The loop ran, and scan raised an error.")
NAN_REFERENCE = Code("nan-reference", "The loop itself gave NaN, which proves nothing.")

# A pattern is harmless on a torch that has fixed it, so it is named only beside its symptom.
SYMPTOMS: dict[Code, tuple[Symptom, ...]] = {}


def _pattern(name: str, message: str, *symptoms: Symptom) -> Code:
    code = Code(name, message, f"{', or '.join(symptoms).capitalize()}.")
    SYMPTOMS[code] = symptoms
    return code


CARRY_ORDER = _pattern(
    "carry-order",
    "The body returns the carry's keys in another order than init's, and scan matches them by "
    "position. Return them in init's order.",
    "wrong output",
    "error",
)
SCAN_DIM = _pattern(
    "scan-dim",
    "With dim other than 0, scan may leave the steps of ys on dim 0. Move the axis to the front "
    "yourself with movedim, scan over dim 0, and move it back.",
    "wrong output",
    "error",
)
RANDOM_BODY = _pattern(
    "random-body",
    "The body draws random numbers, and a backward that recomputes the step draws different ones. "
    "Draw the masks or noise outside and pass them as xs.",
    "wrong output",
    "wrong gradient",
    "wrong result when compiled",
)
DOUBLE_BACKWARD = _pattern(
    "double-backward",
    "The scan is differentiated with create_graph=True, and its backward does not track what it "
    "saved. Use a loop for higher derivatives.",
    "wrong gradient",
    "error",
)
XS_CHANGED = _pattern(
    "xs-changed",
    "xs is changed in place between the scan and its backward, which reads the new values. Pass "
    "xs.clone().",
    "wrong gradient",
)
INIT_WITHOUT_GRAD = _pattern(
    "init-without-grad",
    "init needs no gradient, so scan may pass no gradient from step to step. Call "
    "requires_grad_() on init.",
    "wrong gradient",
)
SUMMED_CARRY = _pattern(
    "summed-carry",
    "The last carry is summed inside the compiled function, so its gradient is a broadcast view, "
    "which Inductor's scan misreads. Return the carry and sum it outside.",
    "wrong result when compiled",
)
CHAINED_SCANS = _pattern(
    "chained-scans",
    "One compiled function holds several scans, and Inductor may reuse a buffer that one still "
    "needs. Set torch._functorch.config.donated_buffer = False.",
    "wrong result when compiled",
)
ALIASED_OUTPUT = _pattern(
    "aliased-output",
    "The body returns one tensor twice, an input, or a view of either. Clone each result.",
    "error",
)
IN_PLACE = _pattern(
    "in-place",
    "The body changes its carry or its x in place, which scan does not allow. Make a new tensor: "
    "write c = c + x instead of c += x or c.add_(x).",
    "wrong output",
    "error",
)
NONE_OUTPUT = _pattern(
    "none-output",
    "The body returns None as y. Return [] instead.",
    "error",
)
INTEGER_OUTPUT = _pattern(
    "integer-output",
    "An integer carry or y breaks scan's backward. Hold it as a float, or pass a counter as xs "
    "with torch.arange.",
    "error",
)
CARRY_CHANGES = _pattern(
    "carry-changes",
    "The carry's shape, dtype or strides change in a step. Give init the shape and dtype that "
    "the body returns, and call contiguous() on both.",
    "error",
)
ZERO_LENGTH = _pattern(
    "zero-length",
    "xs has no steps. Skip the scan and use init.",
    "error",
)
FUNC_TRANSFORM = _pattern(
    "func-transform",
    "scan runs under a torch.func transform. Use torch.autograd.grad, or a loop.",
    "error",
)
UNCLONED_CARRY = _pattern(
    "uncloned-carry",
    "The new carry may also be saved for backward, as the result of tanh is, and Inductor "
    "rejects that alias. Return carry.clone(), y.clone().",
    "error when compiled",
)

"""The ways in which a line breaks a CUDA graph, each with its rewrite."""

from typing import NamedTuple

from perfrecipes._report.findings import Code
from perfrecipes.trace._lint import codes


class Hazard(NamedTuple):
    code: Code
    problem: str
    rewrite: str


_MOVE_IT = "Move it out of the step."

READ = Hazard(
    codes.HOST_READ,
    "reads a tensor's value in Python, which waits for the GPU.",
    "Keep it a tensor: choose with torch.where, and read or print results after the step.",
)
WAIT = Hazard(codes.HOST_READ, "waits for the GPU.", _MOVE_IT)
INNER_READ = Hazard(
    codes.HOST_READ, "calls an operator that reads a tensor's value on the host.", _MOVE_IT
)
SOLVER = Hazard(
    codes.HOST_READ,
    "reads a solver's error code.",
    "Use its _ex form, such as torch.linalg.cholesky_ex, with check_errors=False, or move it out "
    "of the step.",
)
DECOMPOSITION = Hazard(
    codes.HOST_READ,
    "calls a matrix routine that reads its progress or its error code on the host, and no variant "
    "of the routine avoids that.",
    "Move it out of the step, or use solve_ex or a fixed number of iterations.",
)
FILL_VALUE = Hazard(
    codes.HOST_READ,
    "fills with a tensor's value, which the operator reads on the host.",
    "Use torch.where(mask, value, x), or pass a Python number.",
)
END_POINTS = Hazard(
    codes.HOST_READ,
    "has a tensor as an end point, which the operator reads on the host.",
    "Scale a fixed range: start + (end - start) * torch.linspace(0, 1, steps).",
)
DEVIATION = Hazard(
    codes.HOST_READ,
    "checks on the host that std is not negative.",
    "Use mean + std * torch.randn_like(std), or a distribution's rsample.",
)
HISTOGRAM_RANGE = Hazard(
    codes.HOST_READ, "reads the smallest and largest value on the host.", "Pass min and max."
)
SEGMENTS = Hazard(codes.HOST_READ, "checks the lengths on the host.", "Pass unsafe=True.")
SORTER = Hazard(
    codes.HOST_READ,
    "checks the sorter on the host.",
    "Sort the sequence first, and pass no sorter.",
)
GROUP_OFFSETS = Hazard(
    codes.HOST_READ,
    "calls grouped_mm, which reads its offsets on the host unless it has a kernel for the GPU and "
    "the dtype.",
    "Use bfloat16 on an H100 or B200, or pad the groups and use bmm.",
)
PRODUCT_GRADIENT = Hazard(
    codes.HOST_READ,
    "takes a product, whose gradient looks for zeros on the host.",
    "For positive values, sum the logarithms and take exp.",
)
UNSAFE_OPERATOR = Hazard(
    codes.HOST_READ, "calls an operator that its author tagged cudagraph_unsafe.", _MOVE_IT
)
MASK = Hazard(
    codes.DYNAMIC_SHAPE,
    "selects by a mask, so a shape depends on the data.",
    "Keep every element, and use torch.where or masked_fill.",
)
REPEATS = Hazard(
    codes.DYNAMIC_SHAPE, "adds up the repeats to size its result.", "Pass output_size."
)
CLASSES = Hazard(
    codes.DYNAMIC_SHAPE, "finds the largest label to size its result.", "Pass num_classes."
)
LENGTHS = Hazard(
    codes.DYNAMIC_SHAPE,
    "sizes its work by sequence lengths that it needs on the host.",
    "Work on the padded batch with a mask, or move it out of the step.",
)
MEMBERS = Hazard(
    codes.DYNAMIC_SHAPE,
    "tests against so many values that isin calls unique.",
    "Compare by broadcasting: (x[..., None] == values).any(-1).",
)
SMOOTHING = Hazard(
    codes.DYNAMIC_SHAPE,
    "selects the labels by a mask, to average a loss with both weight and label_smoothing.",
    'Pass reduction="sum", and divide by the sum of the labels\' weights.',
)
SHAPE = Hazard(
    codes.DYNAMIC_SHAPE,
    "has a result whose shape depends on the data.",
    "Use a fixed size, with torch.nonzero_static or index_add_ into a buffer, or move it out of "
    "the step.",
)
UPLOAD = Hazard(
    codes.HOST_COPY,
    "copies data from the host.",
    "Make that tensor once, outside the step, or on the device with torch.full or torch.arange.",
)
ASSIGN = Hazard(
    codes.HOST_COPY, "copies a Python number from the host.", "Use fill_ or index_fill_."
)
OPTIMIZER = Hazard(
    codes.OPTIMIZER, "counts its steps on the host.", "Build the optimizer with capturable=True."
)
AUTOCAST = Hazard(
    codes.AUTOCAST_CACHE,
    "runs under autocast's cache of cast weights, which a graph may go on reading after it is "
    "stale or freed.",
    "Pass cache_enabled=False.",
)
VALUE = Hazard(
    codes.FROZEN_VALUE,
    "uses a Python number that changes between calls, and a graph would keep one value for ever.",
    "Hold it in a tensor, and fill_ that before each step.",
)
HOST_RANDOM = Hazard(
    codes.FROZEN_VALUE,
    "draws a random number on the host, and a graph would keep one draw for ever.",
    "Draw it with device=, and choose with torch.where. If the draw decides which layers to drop, "
    "set layerdrop to 0, after which the draw is harmless.",
)
RATE = Hazard(
    codes.FROZEN_VALUE,
    "uses a learning rate, or another setting, that changes between calls, and a graph would keep "
    "one value for ever.",
    "Pass lr as a tensor on the device, and change it outside the step.",
)
SCHEDULE = Hazard(
    codes.FROZEN_VALUE,
    "works out the learning rate in Python, which a replay skips.",
    "Pass lr as a tensor on the device, and call the scheduler outside the step.",
)
INPUT = Hazard(
    codes.FROZEN_INPUT,
    "reads a different tensor on each call, and a graph would read one address for ever.",
    "Keep one tensor, and copy_ new values into it.",
)
BRANCH = Hazard(
    codes.FROZEN_BRANCH,
    "does not run the same operators on the same shapes in every call, and a graph would repeat "
    "one call for ever.",
    "Pad to one shape, and move occasional work out of the step.",
)

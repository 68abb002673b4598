"""Find what keeps ``torch.compile`` from helping."""

from collections.abc import Callable

from perfrecipes._instrument.state import restored_from_copies
from perfrecipes._report.findings import Findings, by_cost
from perfrecipes.trace._compile import breaks, codes, cuda_graphs, dynamo, guards


def check_compile(step: Callable[[], object], *, calls: int = 4) -> Findings:
    """Name the graph breaks and recompilations of the compiled code that ``step`` calls.

    It reads the logs that ``TORCH_LOGS=graph_breaks,recompiles`` would print, and gives one finding
    for each cause. Dynamo traces your code, and Inductor is left out, so this takes seconds and
    needs no GPU. Let the step draw a new batch each time, as your loop does.

    Afterwards every tensor, module, optimizer and scheduler is as it was. It calls
    ``torch.compiler.reset()`` before and after, so all compiled code is traced again at its next
    call. It does not see a change that comes less often than these calls.

    :param step: A function of no arguments, which calls what you have compiled.
    :param calls: How often to call it. While the last call has recompiled, it goes on, until
        torch's limit would be reached.
    :returns: The limit if it was reached, then recompilations, graph breaks and obstacles to CUDA
        graphs.
    :raises TypeError: If ``step`` is no function.
    :raises ValueError: If it calls nothing that is compiled, or ``calls`` is less than 2.

    >>> double = torch.compile(lambda x: x * 2 if x.sum() > 0 else x)
    >>> [f.code for f in trace.check_compile(lambda: double(torch.ones(4)))]
    ['graph-break']
    """
    if not callable(step):
        raise TypeError(f"step must be a function of no arguments, not {type(step).__name__}")
    if type(calls) is not int or calls < 2:
        raise ValueError(f"calls must be an integer of 2 or more, not {calls!r}")
    with restored_from_copies(step), dynamo.listening() as heard:
        before = dynamo.frames_compiled()
        for call in range(1, max(calls, dynamo.recompile_limit() + 3) + 1):
            recompiles = len(heard.recompiles)
            step()
            if call >= calls and (len(heard.recompiles) == recompiles or heard.limits):
                break
        if dynamo.frames_compiled() == before:
            raise ValueError(
                "the step ran no compiled code. Have it call what torch.compile has returned, on "
                "real tensors. Under module.compile(), Dynamo skips a module of torch.nn's own"
            )
    limits = [
        codes.RECOMPILE_LIMIT(
            f"{function.function} has been compiled {limit} times, which is torch's limit, so new "
            "cases now run eagerly. Fix what makes it recompile. If it truly has more cases, "
            "raise torch._dynamo.config.recompile_limit.",
            source=function.source,
        )
        for function, limit in dict.fromkeys(heard.limits)
    ]
    return Findings(
        [
            *limits,
            *by_cost(guards.findings(heard.recompiles)),
            *breaks.findings(heard.breaks),
            *cuda_graphs.findings(heard.for_cuda_graphs),
        ]
    )

"""What a forecast has no model of. It refuses a step that does any of these."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from perfrecipes._instrument.lines import users_line
from perfrecipes._instrument.patching import patched

PIPELINE = (
    "one stage of a pipeline by itself, since the stages wait for each other. Use "
    "plan.forecast_pipeline"
)
SPARSE = (
    "sparse tensors, whose size depends on the data. For an upper bound, forecast the step with "
    "dense ones, as in sparse=False"
)
RECURRENT = (
    "an LSTM, GRU or RNN, which a GPU runs in kernels of its own. Forecast the rest of the step "
    "with a linear layer in its place"
)
CTC = (
    "the CTC loss, whose work depends on the lengths of the labels. Forecast the rest of the step: "
    "pass no labels, and take logits.float().log_softmax(-1).sum() as the loss"
)
_RECURRENT_LAYERS = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell)


class Refusals:
    def __init__(self) -> None:
        self.on_refusal: Callable[[Exception], None] = lambda error: None
        self._first: NotImplementedError | None = None

    def refuse(self, what: str) -> NoReturn:
        line = users_line()
        where = f"{line.source}: " if line else ""
        self._first = self._first or NotImplementedError(f"{where}forecasts do not model {what}.")
        self.on_refusal(self._first)
        raise self._first

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Refuse what no operator shows. A step that catches a refusal is refused all the same."""

        def refusing(what: str) -> Callable[[Any], Callable[..., NoReturn]]:
            return lambda original: lambda *args, **kwargs: self.refuse(what)

        layers = [(layer, "forward", refusing(RECURRENT)) for layer in _RECURRENT_LAYERS]
        try:
            with patched([*layers, (nn.functional, "ctc_loss", refusing(CTC))]):
                yield
        except Exception:  # such as the compiler's own, around a refusal
            if not self._first:
                raise
        if self._first:
            raise self._first from None

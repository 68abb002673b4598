"""What a forecast has no model of is refused by name, and its near neighbours are not."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from perfrecipes import comm, plan
from support.forecasts import run, stack, training

pytestmark = pytest.mark.usefixtures("own_heap")


def refused(what):
    return pytest.raises(NotImplementedError, match=f"do not model {what}")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_a_recurrent_layer_is_refused_if_it_runs(layer):
    model = nn.ModuleList([layer(64, 64, device="meta"), nn.Linear(64, 64, device="meta")])
    with comm.fake_tensors(model):
        x = torch.randn(4, 64)
        with refused("an LSTM") as caught:
            plan.forecast(lambda: model[0](x), model)
        assert plan.forecast(lambda: model[1](x), model).fits
    assert "test_refusals.py:" in str(caught.value)


def test_the_ctc_loss_is_refused_by_name():
    model = nn.Linear(64, 32, device="meta")
    with comm.fake_tensors(model), refused("the CTC loss"):
        x, labels = torch.randn(50, 4, 64), torch.ones(4, 10, dtype=torch.long)
        plan.forecast(lambda: nn.CTCLoss()(model(x), labels, [50] * 4, [10] * 4), model)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_are_refused(table):
    model = table(1000, 64, sparse=True, device="meta")
    with comm.fake_tensors(model), refused("sparse tensors"):
        ids = torch.randint(1000, (512, 8))
        plan.forecast(training(model, lambda: model(ids).sum(), torch.optim.SGD), model)


def test_a_schedule_is_refused():
    model = stack(1)
    with comm.fake_mesh(pp=4), comm.fake_tensors(model), refused("one stage of a pipeline"):
        x = torch.ones(16, 1024, dtype=torch.bfloat16)
        stage = PipelineStage(model, 0, 4, "cpu", input_args=x[:4])
        schedule = ScheduleGPipe(stage, 4, loss_fn=nn.MSELoss())
        plan.forecast(lambda: schedule.step(x), model)


def test_a_pipeline_by_hand_is_refused_and_a_ring_is_not():
    def ring(x):
        both = [dist.P2POp(dist.isend, x * 2, 1), dist.P2POp(dist.irecv, x, 3)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    with comm.fake_mesh(pp=4):
        with refused("one stage of a pipeline"):
            run(lambda x: dist.send(x * 2, 1), 1024)
        assert run(ring, 1024).fits


def test_a_refusal_that_the_step_catches_is_still_one():
    model = nn.LSTM(8, 8, device="meta")

    def step():
        with contextlib.suppress(RuntimeError):
            model(torch.ones(2, 8))

    with comm.fake_tensors(model), refused("an LSTM"):
        plan.forecast(step, model)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only without a GPU does torch forget")
@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
def test_an_earlier_autocast_is_followed_if_its_source_tells_and_otherwise_refused():
    @torch.autocast("cuda")
    def on(x):
        return x @ x

    @torch.autocast("cuda", torch.bfloat16, enabled=False)
    def off(x):
        return x @ x

    dtypes, unknown = [], torch.autocast("cuda", torch.float16)
    run(lambda x: dtypes.extend([on(x).dtype, off(x).dtype]), (8, 8), dtype=torch.float32, steps=1)
    assert dtypes == [torch.float16, torch.float32]
    with pytest.raises(ValueError, match="create it inside"):
        run(unknown(lambda x: x @ x), (8, 8))

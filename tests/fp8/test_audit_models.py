"""The audit on models as people have them: experts, padding, batches, a loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from perfrecipes import fp8
from support.language_models import build, tokens

pytestmark = pytest.mark.slow


def figures(report, scaling="rowwise"):
    found = {name: error.sqnr_db for name, error in report.layers[scaling].items()}
    return found | {"kl": 1e3 * report.outputs[scaling].kl}


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_experts_are_audited_however_they_run(name):
    reports = []
    for way in "eager", "grouped_mm", "batched_mm":
        model = build(name, experts_implementation=way, num_local_experts=4, num_experts_per_tok=2)
        reports.append(fp8.audit(model, tokens(2, 8), scalings="rowwise", skip="lm_head"))
        assert figures(reports[-1]) == pytest.approx(figures(reports[0]), rel=0.02)
    experts = [name for name in reports[0].layers["rowwise"] if "experts" in name]
    assert len(experts) == 4 and not reports[0].not_run
    audited = [p for n, p in model.named_parameters() if n.endswith(("_proj", "_proj.weight"))]
    assert reports[0].coverage == sum(p.numel() for p in audited) / model.num_parameters()
    fewer = fp8.audit(model, tokens(2, 8), scalings="rowwise", skip=["lm_head", experts[0]])
    assert fewer.coverage < reports[0].coverage


def test_experts_of_ones_own_equal_a_list_of_layers():
    class Stacked(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.w = nn.Parameter(torch.stack([layer.weight.T for layer in layers]))

        def forward(self, x):
            return (x @ self.w).sum(0)

    class Listed(nn.ModuleList):
        def forward(self, x):
            return sum(layer(x) for layer in self)

    listed, x = Listed(nn.Linear(32, 16, bias=False) for _ in range(3)), torch.randn(8, 32)
    one, many = (fp8.audit(m, x).outputs["rowwise"] for m in (Stacked(listed), listed))
    assert vars(one) == pytest.approx(vars(many), rel=1e-3)


@pytest.mark.parametrize("scaling", ["blockwise", "rowwise"])  # where it shares no scale
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
def test_padding_does_not_count(name, scaling):
    model, ids = build(name), tokens(1, 16)
    padded = F.pad(ids, (0, 48))
    plain = fp8.audit(model, ids, scalings=scaling)
    masked = fp8.audit(model, {"input_ids": padded, "attention_mask": padded > 0}, scalings=scaling)
    assert figures(masked, scaling) == pytest.approx(figures(plain, scaling), rel=0.01)


def test_an_encoders_padding_hides_nothing_of_its_decoder():
    model, ids = build("T5ForConditionalGeneration"), tokens(1, 16)
    short = {"input_ids": ids[:, :8], "decoder_input_ids": ids}
    padded = short | {"input_ids": ids, "attention_mask": torch.arange(16)[None] < 8}
    plain, masked = (fp8.audit(model, each, scalings="rowwise") for each in (short, padded))
    assert figures(masked) == pytest.approx(figures(plain), rel=0.01)


@pytest.mark.parametrize("length", [24, 64])  # 64 is also the model's width
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BertForQuestionAnswering", {}),
        ("BertForTokenClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 24}),  # as many classes as positions
        ("XLNetForQuestionAnsweringSimple", {"d_head": 16, "d_inner": 64}),  # positions first
    ],
)
def test_padding_does_not_count_in_any_shape_of_output(name, options, length):
    model, ids = build(name, **options), tokens(2, 16)
    padded = F.pad(ids, (0, length - 16))
    plain = fp8.audit(model, ids, scalings="rowwise")
    batch = {"input_ids": padded, "attention_mask": (padded > 0).long()}
    masked = fp8.audit(model, batch, scalings="rowwise", max_kl=0)
    assert figures(masked) == pytest.approx(figures(plain), rel=0.02)
    assert vars(masked.outputs["rowwise"]) == pytest.approx(vars(plain.outputs["rowwise"]), 0.02)
    assert not masked.unmasked


def test_it_says_where_it_cannot_find_the_padding():
    class Strided(nn.ModuleDict):
        def forward(self, x, attention_mask):
            return self.speech(x[:, ::2])

    model, x = Strided({"speech": nn.Linear(16, 16)}), torch.randn(2, 8, 16)
    report = fp8.audit(model, {"x": x, "attention_mask": torch.arange(8).expand(2, 8) < 6})
    assert report.unmasked == ["speech"] and "padding may count" in str(report)
    assert not fp8.audit(model, {"x": x, "attention_mask": torch.ones(2, 8)}).unmasked


def test_a_decoder_with_no_inputs_is_named():
    with pytest.raises(ValueError, match="add labels or decoder_input_ids"):
        fp8.audit(build("T5ForConditionalGeneration"), {"input_ids": tokens(1, 16)})


def test_many_batches_pool_as_one():
    model, ids = build(), tokens(6, 16)
    whole = fp8.audit(model, ids, scalings="rowwise")
    for batches in list(ids.split(4)), torch.utils.data.DataLoader(ids, 2), iter(ids.split(3)):
        found = fp8.audit(model, batches, scalings="rowwise")
        assert figures(found) == pytest.approx(figures(whole), rel=0.01)


def test_a_layer_with_a_good_sqnr_is_named_if_it_hurts_the_output():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    with torch.no_grad():  # large logits that nearly cancel, as GPT-2's head gives
        model[3].weight += 20 * torch.randn(64)
    x = torch.randn(256, 64)
    report = fp8.audit(model, x, scalings="rowwise")
    assert report.layers["rowwise"]["3"].sqnr_db > 25 and report.outputs["rowwise"].kl > 0.1
    assert report.keep["rowwise"] == ["3"] and "keeping 3 gives" in repr(report)
    cured = fp8.audit(model, x, scalings="rowwise", skip="3").outputs["rowwise"].kl
    assert report.kl_after_keeping["rowwise"] == pytest.approx(cured) and cured < 0.01
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_the_gradients_errors_are_those_of_training(scaling):
    torch.manual_seed(0)
    layer, x, pull = nn.Linear(64, 32), torch.randn(48, 64), torch.randn(48, 32)
    report = fp8.audit(layer, x, scalings=scaling, loss=lambda out: (out * pull).sum())
    grads = []
    for each in layer, fp8.convert(copy.deepcopy(layer), scaling, training=True):
        grads.append(torch.autograd.grad(each(x.requires_grad_()), [x, each.weight], pull))
    expected = [
        float(20 * (a.norm() / (a - b).norm()).log10()) for a, b in zip(*grads, strict=True)
    ]
    assert report.gradients(scaling).rows[0][1:3] == pytest.approx(expected, abs=0.01)


def test_the_head_is_measured_and_is_in_no_advice_unless_it_is_rounded():
    model, options = build(), {"scalings": "rowwise", "min_sqnr_db": 99}
    default, with_head = (fp8.audit(model, tokens(1, 8), head=h, **options) for h in (False, True))
    assert default.layers == with_head.layers and default.wide == {"lm_head": "the output head"}
    assert set(with_head.keep["rowwise"]) - set(default.keep["rowwise"]) == {"lm_head"}
    assert "lm_head" not in repr(default.worst(top=99))


def test_a_hugging_face_loss():
    model, ids = build(), tokens(2, 16)
    report = fp8.audit(model, {"input_ids": ids, "labels": ids}, loss=lambda output: output.loss)
    assert all(15 < e.weight_grad_sqnr_db < 40 for e in report.layers["rowwise"].values())
    with pytest.raises(ValueError, match="labels"):
        fp8.audit(model, ids, loss=lambda output: output.loss)


def test_ignored_labels_pad_a_decoder():
    model, labels = build("T5ForConditionalGeneration"), tokens(2, 8)
    labels[0, 3:] = -100
    batch = {"input_ids": tokens(2, 6), "labels": labels}
    masked = batch | {"decoder_attention_mask": labels != -100}
    found, expected = (fp8.audit(model, b, scalings="rowwise").outputs for b in (batch, masked))
    assert found["rowwise"].kl == pytest.approx(expected["rowwise"].kl, rel=1e-3)

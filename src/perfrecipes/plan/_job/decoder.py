"""Build a decoder from its config, and record a pass through each kind of its layers."""

import copy
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

from perfrecipes import comm, fp8
from perfrecipes._costs.gpus import Gpu
from perfrecipes._instrument.on_gpu import record
from perfrecipes._instrument.private_api import require
from perfrecipes._step.tape import Allocate, Block, Call, Entry, Free

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_HEADS = ("num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class Weights:
    """Numbers of parameters."""

    dense: int
    experts: int = 0


@dataclass(frozen=True, eq=False)
class Unit:
    """The embedding, a kind of layer, or the head with the loss."""

    name: str
    weights: Weights
    forward: list[Entry]
    backward: list[Entry]
    saved: list[Block]
    is_a_layer: bool


@dataclass(frozen=True, eq=False)
class Recording:
    batch: int  # a prime that no other size has as a factor, so it marks what grows with the tokens
    embedding: Unit
    layers: list[Unit]  # alike ones are one object
    head: Unit
    notes: set[str]


class Decoder:
    def __init__(self, config: Any) -> None:
        self.config = _text_config(config)
        model = self._build()
        self._list, layers = _layers_of(model, self.config.num_hidden_layers)
        types = getattr(self.config, "layer_types", None) or [None] * len(layers)
        kinds = [(_signature(layer), kind) for layer, kind in zip(layers, types, strict=False)]
        self._first_alike = [kinds.index(each) for each in kinds]
        self.depth, self.width = len(layers), model.get_input_embeddings().weight.size(-1)
        self.parameters = sum(each.numel() for each in model.parameters())
        self.heads = {name: n for name in _HEADS if (n := getattr(self.config, name, None))}
        self._weights = list(map(_weights_of, layers))
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        self.is_tied = table is head
        others = self.parameters - sum(each.dense + each.experts for each in self._weights)
        self._ends = Weights(table.numel()), Weights(others - table.numel() * (not self.is_tied))
        own = [(name, p) for layer in layers for name, p in layer.named_parameters()]
        experts = [p for name, p in own if _is_experts(name) and p.dim() > 1]
        if any(each.dim() < 3 for each in experts[:1]) and not any(p.dim() == 3 for p in experts):
            raise NotImplementedError(
                f"{self.config.model_type} keeps each expert in a module of its own, and a Job "
                "needs them stacked. Forecast it with plan.forecast"
            )
        self.experts = experts[0].size(0) if experts else 0
        self.expert_sizes = frozenset(each.numel() for each in experts)
        self.weight_sizes = frozenset(p.numel() for p in model.parameters() if p.dim() > 1)
        self._is_recurrent = any(name.endswith("A_log") for name, _ in own)
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        tables = (m.weight for m in model.modules() if isinstance(m, nn.Embedding))
        is_learned = any(0 <= len(t) - positions <= 2 for t in tables if t is not table)
        self._positions = positions * is_learned
        self._sizes = {size for each in model.parameters() for size in each.shape}

    def check_length(self, length: int) -> None:
        if self._positions and length > self._positions:
            raise ValueError(
                f"the model has learned only {self._positions:,} positions, not {length:,}"
            )

    def caveats(self, length: int) -> Iterator[str]:
        """Where the kernels that transformers runs by default are not those of a tuned job."""
        if self._is_recurrent:
            yield (
                "The model's state-space or linear-attention layers run as transformers' fallback "
                "in plain PyTorch. Dedicated kernels, such as mamba-ssm's or fla's, are many "
                "times faster and use far less memory. If you use such kernels, these figures and "
                "the ranking of layouts do not hold."
            )
        if 0 < (getattr(self.config, "sliding_window", None) or 0) < length and (
            "sliding_attention"
            in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        ):
            yield (
                "The model's sliding window is forecast as a mask on whole sequences, as in "
                "transformers' default attention. Flash or flex attention would skip the masked "
                "positions, and be faster."
            )

    def record(
        self, gpu: Gpu, length: int, checkpoint: bool | str, compiled: bool, scaling: str | None
    ) -> Recording:
        """Its first layers, as far as a new kind appears, in bfloat16 on one fake GPU."""
        sizes = {*self._sizes, *self.heads.values(), length - 1, length, length + 1}
        sizes.add(getattr(self.config, "num_experts_per_tok", None) or 1)
        batch = next((p for p in _PRIMES if all(size % p for size in sizes if size)), 41)
        model = self._build()
        # One more, since what a layer saves of its input is made by the layer before it.
        layers, kept = model.get_submodule(self._list), min(max(self._first_alike) + 2, self.depth)
        del layers[kept:]
        model.config.num_hidden_layers = kept
        if scaling:
            fp8.convert(layers, scaling, training=True)  # type: ignore[arg-type]
        for index, layer in enumerate(layers):
            layers[index] = _checkpointed(layer, checkpoint) if checkpoint else layer
            if compiled:
                layers[index].compile()
        if compiled:
            model.loss_function = torch.compile(model.loss_function)
        with comm.fake_tensors(model), _in_one_graph() if compiled else nullcontext():
            ids = torch.randint(1, 100, (batch, length))
            tape = record(lambda: model(ids, labels=ids).loss.backward(), model, gpu, steps=1)
        embedding, *units, head = self._units(tape.steps[0], kept)
        return Recording(batch, embedding, [units[n] for n in self._first_alike], head, tape.notes)

    def _build(self) -> Any:
        import transformers

        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).train()

    def _units(self, entries: list[Entry], layers: int) -> Iterator[Unit]:
        """Whatever runs between two layers counts with the one before it."""
        placed = [(n, e.block if isinstance(e, Allocate) else e) for n, e in enumerate(entries)]
        places = [(n, e.place) for n, e in placed if isinstance(e, Block | Call)]
        turn = next(n for n, place in places if place.phase != "forward")
        spans: dict[tuple[bool, int], list[int]] = {}
        for n, place in places:
            if (module := place.module or "").startswith(f"{self._list}."):
                index = int(module.removeprefix(f"{self._list}.").partition(".")[0])
                spans.setdefault((n >= turn, index), [n, n])[1] = n

        def after(n: int) -> int:
            """Past the calls and the releases that follow an allocation."""
            return next((m for m, _ in places if m > n), len(entries))

        forward = [
            0,
            *(spans[False, n][0] for n in range(layers)),
            after(spans[False, layers - 1][1]),
            turn,
        ]
        backward = [
            len(entries),
            after(spans[True, 0][1]),
            *(spans[True, n][0] for n in range(layers)),
            turn,
        ]
        freed = {entry.block for entry in entries[:turn] if isinstance(entry, Free)}
        names = ["embedding", *[f"{self._list}.*"] * layers, "head and loss"]
        weights = [self._ends[0], *self._weights[:layers], self._ends[1]]
        for n, name in enumerate(names):
            own = entries[forward[n] : forward[n + 1]]
            saved = [e.block for e in own if isinstance(e, Allocate) and e.block not in freed]
            gradients = entries[backward[n + 1] : backward[n]]
            yield Unit(name, weights[n], own, gradients, saved, 0 < n <= layers)


def _text_config(config: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise RuntimeError('a Job needs transformers: pip install "perfrecipes[models]"') from None
    if isinstance(config, dict):
        if "model_type" not in config:
            raise ValueError("the config has no model_type")
        if config["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers knows no model_type {config['model_type']!r}")
        config = transformers.AutoConfig.for_model(**config)
    elif isinstance(config, str | os.PathLike):
        if not Path(config).exists() and (
            os.fspath(config).endswith(".json") or not isinstance(config, str)
        ):
            raise FileNotFoundError(f"there is no file {config}")
        config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=False)
    if not isinstance(config, transformers.PretrainedConfig):
        raise TypeError(f"config must be Hugging Face's, or its file; not {type(config).__name__}")
    decoders = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    text = copy.deepcopy(config.get_text_config())
    is_an_encoder = type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        text, "is_decoder", False
    )
    if config.is_encoder_decoder or is_an_encoder or type(text) not in decoders:
        raise ValueError(f"{config.model_type} is no decoder: forecast it with plan.forecast")
    if not 0 < text.num_hidden_layers <= 1000:
        raise ValueError(f"a Job takes 1 to 1,000 layers, not {text.num_hidden_layers}")
    text.use_cache = False
    vars(text).pop("quantization_config", None)
    return text


def _layers_of(model: nn.Module, count: int) -> tuple[str, nn.ModuleList]:
    lists = [
        (name, each)
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList) and len(each) == count
    ]
    if not lists:
        raise ValueError(f"{type(model).__name__} has no list of its {count} layers")
    return max(lists, key=lambda pair: sum(each.numel() for each in pair[1].parameters()))


def _signature(layer: nn.Module) -> tuple[Any, ...]:
    switches = [v for each in layer.modules() for v in vars(each).values() if isinstance(v, bool)]
    return type(layer), [(name, each.shape) for name, each in layer.named_parameters()], switches


def _is_experts(name: str) -> bool:
    return "experts." in name and "shared" not in name


def _weights_of(layer: nn.Module) -> Weights:
    counts = Counter[bool]()
    for name, each in layer.named_parameters():
        counts[_is_experts(name)] += each.numel()
    return Weights(counts[False], counts[True])


@contextmanager
def _in_one_graph() -> Iterator[None]:
    """A layer of transformers sets a variable, for which Dynamo would leave a checkpoint eager."""
    settings, name = (
        require("torch._dynamo", "config"),
        "skip_fwd_side_effects_in_bwd_under_checkpoint",
    )
    with settings.patch({name: True} if hasattr(settings, name) else {}), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", module=r"torch\._(dynamo|inductor)"
        )  # not the reader's code
        yield


def _checkpointed(layer: nn.Module, mode: bool | str) -> Any:
    wrap = require(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "checkpoint_wrapper"
    )
    options = {"context_fn": _selectively} if mode == "selective" else {}
    return wrap(layer, preserve_rng_state=False, **options)


def _selectively() -> Any:
    """As torchtitan's policy by operator: keep attention's result, and every second product."""
    products = {True: itertools.count(), False: itertools.count()}
    keep, again = (
        checkpointing.CheckpointPolicy[name] for name in ("MUST_SAVE", "PREFER_RECOMPUTE")
    )

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if operator is torch.ops.aten.mm.default:
            return again if next(products[context.is_recompute]) % 2 else keep
        return keep if "_scaled_dot_product" in str(operator) else again

    return checkpointing.create_selective_checkpoint_contexts(policy)

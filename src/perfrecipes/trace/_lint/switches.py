"""The settings by which a library avoids a hazard, for a reader who cannot rewrite its lines."""

from collections.abc import Iterable
from typing import NamedTuple

from perfrecipes._report.findings import Code
from perfrecipes.trace._lint import codes, hazards
from perfrecipes.trace._lint.hazards import Hazard
from perfrecipes.trace._lint.sites import Site


class Switch(NamedTuple):
    function: str  # a regular expression, for a function on the way to the line
    codes: tuple[Code, ...]
    advice: str


_READS = (codes.HOST_READ,)
_WAITS = (codes.HOST_READ, codes.DYNAMIC_SHAPE)
_FROZEN = (codes.FROZEN_VALUE, codes.FROZEN_INPUT, codes.FROZEN_BRANCH)

_GROWING_CACHE = Switch(
    r"transformers\.cache_utils\.Dynamic\w+\.update",
    _FROZEN,
    "A DynamicCache grows with every token. Give the model a StaticCache(model.config, "
    "max_cache_len=...), and fill it with the prompt before the step. An encoder-decoder takes "
    "EncoderDecoderCache(StaticCache(...), StaticCache(...)), where the second cache is as long "
    "as the encoder's input.",
)
_SLIDING_CACHE = Switch(
    r"transformers\.cache_utils\.StaticSlidingWindowLayer\.update",
    (*_FROZEN, codes.HOST_COPY),
    "A StaticCache counts the tokens of a sliding window in Python. Give it layers of full length "
    "before the prompt: cache.layers = [StaticLayer(max_cache_len) for _ in cache.layers].",
)
# The first that fits is named.
_SWITCHES = (
    Switch(
        r"transformers\.[\w.]+(Experts\.forward|grouped_mm_experts_forward)",
        (*_WAITS, codes.FROZEN_VALUE, codes.FROZEN_BRANCH),
        'Call model.set_experts_implementation("batched_mm").',
    ),
    Switch(
        r"transformers\.modeling_rope_utils\..*dynamic_frequency_update",
        _READS,
        'Set a rope_type that does not depend on the sequence length, such as "default" or '
        '"yarn", in config.rope_parameters.',
    ),
    Switch(
        r"transformers\.generation\.",
        (*_WAITS, *_FROZEN, codes.HOST_COPY),
        "generate decides in Python when to stop. Capture one call of the model with a "
        "StaticCache, and loop outside the step.",
    ),
    Switch(
        r"transformers\.cache_utils\.\w+\.lazy_initialization",
        (codes.HOST_COPY,),
        "The step starts a new cache. Pass use_cache=False, or a StaticCache from before the step.",
    ),
    _GROWING_CACHE,
    _SLIDING_CACHE,
    Switch(r"torch\.distributions\.distribution\.", _READS, "Pass validate_args=False."),
    Switch(r"torch\.nn\.utils\.clip_grad\.", _READS, "Pass error_if_nonfinite=False."),
    Switch(
        r"torch\.nn\.modules\.transformer\._detect_is_causal_mask",
        _READS,
        "Say whether the mask is causal, with is_causal or tgt_is_causal.",
    ),
    Switch(
        r"torch\.nn\.modules\.transformer\.TransformerEncoder\.forward",
        _WAITS,
        "Build the encoder with enable_nested_tensor=False.",
    ),
    Switch(
        r"torch\.optim\.(lr_scheduler|swa_utils)\.",
        _READS,
        "Call the scheduler or the averaged model outside the step.",
    ),
    Switch(
        r"torch\.optim\.(sgd|adam|adagrad)\.",
        _READS,
        "Pass fused=True, which keeps a tensor lr on the device, and Python numbers for the other "
        "settings.",
    ),
    Switch(
        r"torch\.optim\.(adadelta|rmsprop)\._single_tensor",
        _READS,
        "Pass foreach=True, which keeps a tensor lr on the device.",
    ),
    Switch(
        r"torch\.optim\.(lbfgs|_adafactor|sparse_adam)\.",
        (*_WAITS, *_FROZEN),
        "This optimizer has no capturable form. Call it outside the step.",
    ),
    Switch(
        r"torch\.optim\.adagrad\.",
        (codes.FROZEN_VALUE,),
        "Pass fused=True, which counts the steps on the device.",
    ),
    Switch(
        r"torch\.optim\.(?!optimizer\.)",
        _READS,
        "Pass lr and the other settings as Python numbers, or call the optimizer outside the step.",
    ),
    Switch(
        r"torch\.amp\.grad_scaler\.GradScaler\._maybe_opt_step",
        _READS,
        "Build the optimizer with fused=True, which skips an overflowed step on the device.",
    ),
)


def switch_for(site: Site, hazard: Hazard) -> Switch | None:
    fitting = (s for s in _SWITCHES if hazard.code in s.codes and site.passes(s.function))
    return next(fitting, None)


def cache_to_blame(sites: Iterable[Site]) -> Switch | None:
    """The cache whose length, a Python number, changes a model's positions, masks and shapes."""
    caches = (_GROWING_CACHE, _SLIDING_CACHE)
    return next((cache for site in sites for cache in caches if site.passes(cache.function)), None)


def is_avoided_on_a_gpu(site: Site, hazard: Hazard) -> bool:
    """Whether the library looks at the device, and would not come here during a capture."""
    # "auto" takes batched_mm wherever grouped_mm would wait, but always grouped_mm on a CPU.
    chooser = r"transformers\.integrations\.moe\.auto_experts_forward"
    return hazard is hazards.GROUP_OFFSETS and site.passes(chooser)

"""The findings of a forecast."""

from perfrecipes._report.findings import Code
from perfrecipes._step import codes as shared

MODEL_STATE = Code(
    "model-state",
    "Parameters, gradients and optimizer state alone exceed the GPU.",
    "Their bytes. For a ``Job``, those that the cure saves.",
    "bytes",
)
UNSYNCED_GRADIENTS = Code(
    "unsynced-gradients",
    "The step does not fit, and FSDP2 accumulates over microbatches without reducing.",
    "The bytes that sharded gradients would save.",
    "bytes",
)
UNTOUCHED = Code(
    "untouched",
    "The step does not fit, and would without the live tensors that it never uses.",
    "Their bytes.",
    "bytes",
)
CHECKPOINTING = Code(
    "checkpointing",
    "The step does not fit, and would with its numbered layers checkpointed.",
    "The bytes that the peak would fall by.",
    "bytes",
)
ACTIVATIONS = Code(
    "activations",
    "The step does not fit, neither checkpointing nor the allocator is the cure, and fewer tokens "
    "would fit.",
    "The bytes of activations and temporaries at the peak. For a ``Job``, those that the cure "
    "saves.",
    "bytes",
)
TOO_LARGE = Code(
    "too-large",
    "The step does not fit, and none of the cures above is enough.",
    "The bytes that are missing.",
    "bytes",
)
FLOAT32_LOGITS = Code(
    "float32-logits",
    "Float32 tensors with the shape of a loss's logits are at least a tenth of the peak, and a "
    "twentieth of the GPU.",
    "Their bytes.",
    "bytes",
)
PLAIN_ATTENTION = Code(
    "plain-attention",
    "No fused kernel takes a call of ``scaled_dot_product_attention``, and the plain kernel's "
    "scores are at least a tenth of the peak.",
    "Their bytes.",
    "bytes",
)
OPTIMIZER_TEMPORARIES = Code(
    "optimizer-temporaries",
    "The peak is in a ``foreach`` optimizer, and a tenth or more of it is its temporaries.",
    "Their bytes.",
    "bytes",
)
FRAGMENTATION = Code(
    "fragmentation",
    "The snapshot of the step has the finding ``fragmented``, ``other-stream`` or ``graph-pool``.",
    "Reserved less allocated bytes.",
    "bytes",
)
OFFLOADING = Code(
    "offloading",
    "The GPU is idle for much of the step, while the host works on offloaded tensors.",
    "That idle time.",
    "µs",
)
NOT_COMPILED = Code(
    "not-compiled",
    "Nothing is compiled, the GPU is busy, and fusing its chains of memory-bound kernels would "
    "save 15% of the step. A fused chain is taken to last as long as its slowest kernel. Also "
    "when the step calls ``torch.compile``, and that makes no graph.",
    "That saving.",
    "µs",
)
NO_TENSOR_CORES = Code(
    "no-tensor-cores",
    "Products run in float32, or in bfloat16 on a GPU that lacks it, and running them in 16 bits "
    "would save a tenth of the step, after the casts of the weights.",
    "That saving.",
    "µs",
)
UNALIGNED_PRODUCT = Code(
    "unaligned-product",
    "Padding the products whose rows are no multiple of 16 bytes would save a tenth of the step.",
    "That saving.",
    "µs",
)
NEEDLESS_CHECKPOINTING = Code(
    "needless-checkpointing",
    "Nothing is compiled, recomputing takes a tenth of the step, and the step would fit even if it "
    "kept every tensor that it recomputes.",
    "That time.",
    "µs",
)
UNBALANCED = Code(
    "unbalanced-stage",
    "Moving layers between a pipeline's stages would shorten the slowest by a twentieth. Or, where "
    "no layers are found, one stage takes a tenth longer than the mean.",
    "That time.",
    "µs",
)
BUBBLE = Code(
    "bubble",
    "Even a pipeline's busiest stage waits for the others for 15% of the step.",
    "That time.",
    "µs",
)
NO_LAYOUT = Code("no-layout", "No layout of a search fits.", "None.")
GROWING = shared.GROWING
EXPOSED_COMMUNICATION, LAUNCH_BOUND = shared.EXPOSED_COMMUNICATION, shared.LAUNCH_BOUND
REGRESSION = Code(
    "regression", "In :meth:`Forecast.against`, a figure has grown by more than the limit.", "None."
)

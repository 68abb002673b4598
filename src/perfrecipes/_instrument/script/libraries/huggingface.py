"""Hugging Face's libraries, with no weights to load and no checkpoints to save."""

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from perfrecipes._instrument import internals
from perfrecipes._instrument.patching import Patch, always
from perfrecipes._instrument.recorder.refusals import CTC
from perfrecipes._instrument.script.libraries import bitsandbytes
from perfrecipes._instrument.script.libraries.context import Context, Hooks
from perfrecipes._instrument.script.refusing import refuse, refusing
from perfrecipes._instrument.script.sandbox.trackers import Inert
from perfrecipes._instrument.script.weights import NoWeights

_NOTHING = always(lambda *args, **kwargs: None)
_WEIGHTS = ["*.safetensors", "*model*.bin", "*.gguf", "*.pth", "*.ckpt", "*.msgpack", "*.onnx"]
_UPLOADS = "create_repo create_commit create_branch upload_file upload_folder upload_large_folder"
_SPLIT = "a model that device_map splits over several GPUs or the disk. Put all of it on one GPU"


def _models(context: Context, module: Any) -> Iterator[Patch]:
    notes, model_class = context.work.tape.notes, module.PreTrainedModel
    if not hasattr(module, "LoadStateDictInfo"):
        refuse("transformers before version 5. Upgrade it")

    def dtype_of_the_config(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_dtype(dtype: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            if dtype == "auto" and getattr(config, "dtype", None) is None:
                notes.add("The config names no dtype, so the weights are taken to be float32.")
                dtype = torch.float32
            return original(dtype, files, config, *args, **kwargs)

        return get_dtype

    def on_one_gpu(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_device_map(model: nn.Module, device_map: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(device_map, str) and context.request.gpus > 1:
                refuse(_SPLIT)
            if isinstance(device_map, str):
                notes.add(
                    f'device_map="{device_map}" is taken to keep the whole model on the GPU. Where '
                    "the weights do not fit, that setting moves layers to the host instead."
                )
            elif len(set(device_map.values())) > 1 or "disk" in device_map.values():
                refuse(_SPLIT)
            return {"": 0} if isinstance(device_map, str) else device_map

        return get_device_map

    def load(model: Any, state_dict: Any, files: Any, settings: Any, *args: Any, **_: Any) -> Any:
        _create_weights(model, settings)
        fields = module.LoadStateDictInfo.__dataclass_fields__
        empty: dict[str, Any] = {"error_msgs": [], "conversion_errors": {}}
        return module.LoadStateDictInfo(**{name: empty.get(name, set()) for name in fields}), None

    def finalize(model: Any, settings: Any, info: Any) -> Any:
        model.tie_weights()
        return info

    def without_hub_kernels(
        model: Any, use_kernels: Any, kernel_config: Any = None, *args: Any
    ) -> None:
        if kernel_config:
            refuse("kernels from the hub. Leave kernel_config out")
        model._use_kernels = False

    def with_flash_installed(original: Callable[..., str]) -> Callable[..., str]:
        def check(model: Any, implementation: str | None, *args: Any, **kwargs: Any) -> Any:
            if implementation and "flash" in implementation and model._supports_flash_attn:
                module.lazy_import_flash_attention(implementation)
                return implementation if "/" not in implementation else "flash_attention_2"
            return original(model, implementation, *args, **kwargs)

        return check

    yield model_class, "_check_and_adjust_attn_implementation", with_flash_installed
    yield module, "_get_resolved_checkpoint_files", always(lambda *args, **kwargs: ([], None))
    yield module, "_get_dtype", dtype_of_the_config
    yield module, "_get_device_map", on_one_gpu
    yield model_class, "_load_pretrained_model", always(staticmethod(load))
    yield model_class, "_finalize_model_loading", always(staticmethod(finalize))
    yield model_class, "initialize_weights", _NOTHING
    yield model_class, "save_pretrained", _NOTHING
    yield model_class, "set_use_kernels", always(without_hub_kernels)


def _create_weights(model: Any, settings: Any) -> None:
    """What loading would leave, of a model that is on the meta device."""
    quantizer, device = (
        settings.hf_quantizer,
        next(iter((settings.device_map or {"": "cpu"}).values())),
    )
    if quantizer and (method := type(quantizer).__name__) != "Bnb4BitHfQuantizer":
        refuse(f"models quantized by {method.removesuffix('HfQuantizer')}. Use 4-bit bitsandbytes")
    places: dict[int, list[tuple[str, Any, str]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                places[id(tensor)].append((f"{path}.{name}".lstrip("."), module, name))
    tied = getattr(model, "all_tied_weights_keys", {})
    for (key, module, name), *others in places.values():
        old = getattr(module, name)
        if key in tied and not others:
            continue
        wanted = (kind for part, kind in settings.dtype_plan.items() if re.search(part, key))
        dtype = next(wanted, old.dtype) if old.is_floating_point() else old.dtype
        if quantizer and quantizer.param_needs_quantization(model, key):
            new = bitsandbytes.quantized(module, old, settings.dtype, device)
        else:
            new = torch.empty_like(old, dtype=dtype, device=device)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.is_floating_point() and old.requires_grad)
        for _, owner, attribute in [(key, module, name), *others]:
            setattr(owner, attribute, new)


def _tracing(context: Context, module: Any) -> Iterator[Patch]:
    """transformers reads a mask to see if it can do without it, unless the mask is fake."""

    def is_unknown(tensor: object) -> bool:
        return isinstance(tensor, internals.FakeTensor) and not context.mode.values.has(tensor)

    yield module, "is_fake_tensor", always(is_unknown)


def _generation(context: Context, module: Any) -> Iterator[Patch]:
    def as_one_pass(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            before, context.reads.in_generate = context.reads.in_generate, True
            try:
                with torch.no_grad(), context.steps.a_pass(model):
                    return original(model, *args, **kwargs)
            finally:
                context.reads.in_generate = before

        return generate

    kind = getattr(module, "WhisperGenerationMixin", module.GenerationMixin)
    yield kind, "generate", as_one_pass


def _trainer(context: Context, module: Any) -> Iterator[Patch]:
    for name in "_save_checkpoint", "save_model", "_load_best_model", "push_to_hub", "init_hf_repo":
        yield module.Trainer, name, _NOTHING
    yield module.Trainer, "_load_from_checkpoint", _NOTHING
    yield module.Trainer, "_load_optimizer_and_scheduler", _NOTHING


def _tokenizers(context: Context, module: Any) -> Iterator[Patch]:
    yield module.PreTrainedTokenizerBase, "save_pretrained", always(lambda *args, **kwargs: ())


def _accelerate(context: Context, module: Any) -> Iterator[Patch]:
    for name in "save_state", "load_state", "save_model", "save":
        yield module.Accelerator, name, _NOTHING


def _peft(context: Context, module: Any) -> Iterator[Patch]:
    yield module.PeftModel, "save_pretrained", _NOTHING
    yield module, "load_peft_weights", always(lambda *args, **kwargs: NoWeights())
    yield (
        module,
        "set_peft_model_state_dict",
        always(lambda model, *args, **kwargs: model.load_state_dict(NoWeights())),
    )


def _safetensors(context: Context, module: Any) -> Iterator[Patch]:
    def unless_fake(original: Callable[..., None]) -> Callable[..., None]:
        def save_file(tensors: dict[str, Any], filename: Any, *args: Any, **kwargs: Any) -> None:
            real = {name: each for name, each in tensors.items() if not internals.is_fake(each)}
            original(real, filename, *args, **kwargs)

        return save_file

    def mapped(original: Callable[..., Any]) -> Callable[..., Any]:
        def load_file(filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
            tensors = original(filename, **kwargs)
            return {name: each.to(device) for name, each in tensors.items()} or NoWeights()

        return load_file

    yield module, "save_file", unless_fake
    yield module, "save_model", _NOTHING
    yield module, "load_file", mapped


def _downloads(context: Context, module: Any) -> Iterator[Patch]:
    def without_weights(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def download(repo_id: str, filename: str, **kwargs: Any) -> Any:
            is_weights = any(fnmatch.fnmatch(filename, each) for each in _WEIGHTS)
            if is_weights and kwargs.get("repo_type") in (None, "model"):
                refuse(f"a download of weights, {filename}. Build that model from its config")
            return original(repo_id, filename, **kwargs)

        return download

    yield module, "hf_hub_download", without_weights


def _snapshots(context: Context, module: Any) -> Iterator[Patch]:
    def without_weights(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def download(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("repo_type") in (None, "model"):
                own = kwargs.get("ignore_patterns") or []
                kwargs["ignore_patterns"] = [*([own] if isinstance(own, str) else own), *_WEIGHTS]
            return original(*args, **kwargs)

        return download

    yield module, "snapshot_download", without_weights


def _uploads(context: Context, module: Any) -> Iterator[Patch]:
    for name in _UPLOADS.split():
        yield from (
            (each, name, always(Inert)) for each in (module, module.HfApi) if hasattr(each, name)
        )


def _timm(context: Context, module: Any) -> Iterator[Patch]:
    yield module, "load_pretrained", _NOTHING
    yield module, "load_custom_pretrained", _NOTHING


def _diffusers(context: Context, module: Any) -> Iterator[Patch]:
    what = "diffusers' from_pretrained, which reads weights. Use from_config"
    yield module.ModelMixin, "from_pretrained", refusing(what)


def _ctc(context: Context, module: Any) -> Iterator[Patch]:
    yield module, "ForCTCLoss", refusing(CTC)  # it would first be refused for masking its labels


HOOKS: Hooks = {
    "transformers.loss.loss_ctc": _ctc,
    "transformers.modeling_utils": _models,
    "transformers.utils.import_utils": _tracing,
    "transformers.generation.utils": _generation,
    "transformers.models.whisper.generation_whisper": _generation,
    "transformers.trainer": _trainer,
    "transformers.tokenization_utils_base": _tokenizers,
    "accelerate.accelerator": _accelerate,
    "peft.peft_model": _peft,
    "safetensors.torch": _safetensors,
    "huggingface_hub.file_download": _downloads,
    "huggingface_hub._snapshot_download": _snapshots,
    "huggingface_hub.hf_api": _uploads,
    "timm.models._builder": _timm,
    "diffusers.models.modeling_utils": _diffusers,
}

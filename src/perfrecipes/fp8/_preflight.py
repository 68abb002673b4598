"""Would this ``torch._scaled_mm`` call run on that GPU? Answered from shapes, with no GPU."""

from collections.abc import Iterator

import torch

from perfrecipes._costs.gpus import Architecture
from perfrecipes._report.findings import Code, Findings
from perfrecipes.fp8 import _codes, _hardware
from perfrecipes.fp8._elements import E2M1, E4M3, E5M2, E8M0, FP8
from perfrecipes.fp8._formats import FORMATS
from perfrecipes.fp8._hardware import ALIGNMENT, FNUZ

_TILE = 128  # rows of a tile of block scales, and the side of DeepSeek's blocks


def preflight(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    gpu: str,
    out_dtype: torch.dtype | None = torch.bfloat16,
    bias: torch.Tensor | None = None,
) -> Findings:
    """Every reason why ``torch._scaled_mm(a, b, scale_a, scale_b, ...)`` would fail on ``gpu``.

    The tensors may be on any device, ``meta`` included. The rules cover tensorwise, rowwise,
    DeepSeek's, MX and NVFP4 scales. They are read from torch's source, not tried on a GPU. That MX
    and NVFP4 scales are in the kernel's tiled order cannot be seen from their shapes.

    Where releases differ in what they accept, it takes the strictest: a recent torch also gives
    other rowwise result types, and takes other layouts on Blackwell. A missing or faulty rowwise
    kernel is reported for the torch and the operating system that run this call.

    :param a: The left operand, of shape ``(M, K)``.
    :param b: The right operand, of shape ``(K, N)``.
    :param scale_a: The scale of ``a``.
    :param scale_b: The scale of ``b``.
    :param gpu: A name such as ``"H100"`` or ``"MI300X"``, or ``"sm_90"``.
    :param out_dtype: That of the call's result.
    :param bias: The call's bias, if any.
    :returns: Findings that each say how to mend the call. If there are none, it should run.
    :raises TypeError: If ``gpu`` is no string.
    :raises ValueError: If the GPU is unknown.

    >>> a = torch.empty(16, 16, dtype=torch.float8_e4m3fn)
    >>> one = torch.ones(())
    >>> [f.code for f in fp8.preflight(a, a, one, one, gpu="H100")]
    ['layout']
    """
    family = _hardware.named(gpu)
    problems: list[tuple[Code, str]] = []
    if not family.fp8:
        first = "the MI300" if family.is_amd else "sm_89"
        advice = "Store the weights in FP8 if you like, and multiply in 16 bits."
        message = f"{gpu} has no FP8 tensor cores, which begin with {first}. {advice}"
        problems.append((_codes.NO_FP8, message))
    if a.ndim != 2 or b.ndim != 2:
        problems.append((_codes.NOT_2D, "a and b must be matrices: use a.flatten(0, -2)."))
        return Findings(code(message) for code, message in problems)
    scaling = _scaling(a, b, scale_a, scale_b)
    problems += [*_dtypes(a, b, scaling, family), *_operands(a, b)]
    if scaling in family.unsure:
        message = f"The rules for {scaling} on {gpu} depend on the build, so try the call there."
        problems.append((_codes.CANNOT_JUDGE, message))
    elif family.fp8 and scaling not in family.scalings:
        takers = _hardware.families_with(scaling)
        message = f"torch takes {scaling} scales on {takers}, and not on {gpu}: use rowwise ones."
        problems.append((_codes.NO_KERNEL, message))
    elif FORMATS[scaling].block:
        problems += _tiled_scales(a, b, scale_a, scale_b, scaling)
    else:
        problems += _float_scales(a, b, scale_a, scale_b, scaling)
    problems += _output(b, scaling == "rowwise", out_dtype, bias)
    if scaling == "rowwise" and family.is_amd and out_dtype == torch.float16 and bias is not None:
        problems.append((_codes.OUTPUT, "AMD's rowwise kernel writes only torch.bfloat16."))
    if scaling == "rowwise" and (fault := _hardware.rowwise_fault(family)):
        advice = "Pass two scales of 1, and scale the result, as fp8.matmul does"
        problems.append((_codes.ROWWISE_KERNEL, f"{advice}: {fault}."))
    return Findings(code(message) for code, message in problems)


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _scaling(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor) -> str:
    """The one that the caller seems to mean."""
    dtypes = scale_a.dtype, scale_b.dtype
    if E8M0 in dtypes:
        return "mxfp4" if a.dtype in (E2M1, torch.uint8) else "mxfp8"
    if E4M3 in dtypes or a.dtype == E2M1:
        return "nvfp4"
    if scale_a.numel() == scale_b.numel() == 1:
        return "tensorwise"
    (m, k), n = a.shape, b.shape[1]
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        return "rowwise"
    by_block = scale_a.shape in ((m, _tiles(k)), (_tiles(m), _tiles(k)))
    return "blockwise" if by_block and (k > _TILE or scale_b.shape == (1, _tiles(n))) else "rowwise"


def _dtypes(
    a: torch.Tensor, b: torch.Tensor, scaling: str, family: Architecture
) -> Iterator[tuple[Code, str]]:
    fixed = FORMATS[scaling].values
    wanted = (fixed,) if fixed else _hardware.dtypes(family) or FP8
    for name, operand in (("a", a), ("b", b)):
        if operand.dtype in wanted:
            continue
        message = f"{name} is {operand.dtype}: quantize it to {wanted[0]}."
        if operand.dtype == torch.uint8 and fixed:
            message = f"{name} holds packed FP4 as bytes: pass {name}.view({E2M1})."
        if operand.dtype == E4M3 and wanted == FNUZ:
            message = (
                f"This GPU takes {FNUZ[0]}, in which the same bits mean half as much: set each "
                f"byte 0x80 of {name} to 0, view it as that dtype, and double its scale."
            )
        yield _codes.DTYPE, message
    if a.dtype == b.dtype == E5M2 and not family.is_amd:
        yield _codes.DTYPE, "No kernel multiplies e5m2 by e5m2: make b torch.float8_e4m3fn."
    elif scaling == "rowwise" and b.dtype in wanted[1:]:
        yield _codes.DTYPE, f"The rowwise kernel takes b as e4m3: make it {wanted[0]}."


def _operands(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[Code, str]]:
    (m, k), (inner, n) = a.shape, b.shape
    if k != inner:
        yield (
            _codes.SHAPES,
            f"a is {m} × {k} and b is {inner} × {n}. For a weight of (N, K), pass w.T.",
        )
    if a.numel() and not (a.stride(1) == 1 and a.stride(0) >= k):
        yield _codes.LAYOUT, "a must be row-major: pass a.contiguous()."
    if b.numel() and not (b.stride(0) == 1 and b.stride(1) >= inner):
        yield (
            _codes.LAYOUT,
            "b must be column-major: keep the weight as (N, K) and pass w.T, or pass "
            "b.T.contiguous().T.",
        )
    for name, size, where in (("K", k, "both operands"), ("N", n, "b, and slice the result")):
        if size % ALIGNMENT:
            padded = size + -size % ALIGNMENT
            yield (
                _codes.ALIGNMENT,
                f"{name} = {size} is no multiple of 16: pad with zeros to {padded} in {where}.",
            )
    clone = "clone(memory_format=torch.contiguous_format)"
    for name, rows, copy in (("a", a, f"a.{clone}"), ("b", b.T, f"b.T.{clone}.T")):
        if not rows.numel() or rows.stride(1) != 1 or rows.shape[1] % ALIGNMENT:
            continue  # the copy that mends those faults also aligns it
        if start := rows.storage_offset() * rows.element_size() % ALIGNMENT:
            yield (
                _codes.ALIGNMENT,
                f"{name} starts {start} bytes past a 16-byte boundary: pass {copy}.",
            )
        elif len(rows) > 1 and (stride := rows.stride(0) * rows.element_size()) % ALIGNMENT:
            yield (
                _codes.ALIGNMENT,
                f"{name} has a stride of {stride} bytes, which is no multiple of 16: pass {copy}.",
            )


def _tiled_scales(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, scaling: str
) -> Iterator[tuple[Code, str]]:
    kind = FORMATS[scaling]
    assert kind.block
    blocks = -(-a.shape[1] * (2 if kind.values else 1) // kind.block[1])
    for name, scale, rows in ("scale_a", scale_a, a.shape[0]), ("scale_b", scale_b, b.shape[1]):
        padded = _TILE * _tiles(rows), blocks + -blocks % 4
        if scale.dtype != kind.scale_dtype:
            yield _codes.SCALES, f"{name} is {scale.dtype}, and {scaling} needs {kind.scale_dtype}."
        elif scale.numel() != padded[0] * padded[1] or not scale.is_contiguous():
            pad = f"pad its {rows} × {blocks} to {padded[0]} × {padded[1]}, and "
            yield (
                _codes.SCALES,
                f"{name} must be {padded[0] * padded[1]:,} contiguous values: "
                f"{pad * ((rows, blocks) != padded)}tile it as torchao's to_blocked does.",
            )


def _float_scales(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, scaling: str
) -> Iterator[tuple[Code, str]]:
    if scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        yield _codes.SCALES, "Both scales must be float32: call .float() on them."
    m, n = a.shape[0], b.shape[1]
    if scaling == "blockwise":
        yield from _deepseek_scales(m, a.shape[1], n, scale_a, scale_b)
    elif scaling == "tensorwise":
        return
    elif scale_a.shape != (m, 1) or scale_b.shape != (1, n):
        yield (
            _codes.SCALES,
            f"Scales must be two scalars, or have the shapes ({m}, 1) and (1, {n}); these have "
            f"{tuple(scale_a.shape)} and {tuple(scale_b.shape)}. Transpose the weight's scale "
            "with the weight, and if one scale is rowwise, expand the other from a scalar to "
            "match.",
        )
    elif not (scale_a.is_contiguous() and scale_b.is_contiguous()):
        yield _codes.SCALES, "Rowwise scales must be contiguous: call .contiguous() on them."


def _deepseek_scales(
    m: int, k: int, n: int, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> Iterator[tuple[Code, str]]:
    """A scale for each 1 × 128 block runs down the rows in memory, and a tile's across."""
    across = _tiles(k)
    if scale_b.shape not in ((across, n), (across, _tiles(n))) or (
        len(scale_a) != m and scale_b.shape[1] != n
    ):
        shapes = f"({across}, {n})"
        if len(scale_a) == m:
            shapes += f" or ({across}, {_tiles(n)})"
        yield _codes.SCALES, f"scale_b must have the shape {shapes}, not {tuple(scale_b.shape)}."
        return
    for name, scale, rows in ("scale_a", scale_a, m), ("scale_b", scale_b.T, n):
        wanted = (1, rows) if len(scale) == rows else (across, 1)
        pairs = zip(scale.shape, scale.stride(), wanted, strict=True)
        if any(size > 1 and stride != right for size, stride, right in pairs):
            flips = (len(scale) == rows) == (name == "scale_a")
            mended = f"{name}.T.contiguous().T" if flips else f"{name}.contiguous()"
            yield _codes.SCALES, f"{name} has the wrong strides for its blocks: pass {mended}."


def _output(
    b: torch.Tensor, rowwise: bool, out_dtype: torch.dtype | None, bias: torch.Tensor | None
) -> Iterator[tuple[Code, str]]:
    halves = (torch.bfloat16, torch.float16)
    if out_dtype is None:
        yield _codes.OUTPUT, "With no out_dtype the result is FP8: pass out_dtype=torch.bfloat16."
    elif rowwise and out_dtype not in halves:
        yield (
            _codes.OUTPUT,
            "Not every release of torch has this rowwise output type: pass "
            "out_dtype=torch.bfloat16.",
        )
    elif rowwise and out_dtype == torch.float16 and bias is None:
        yield (
            _codes.OUTPUT,
            "With no bias, the rowwise kernel writes bfloat16, whatever out_dtype says: pass "
            "out_dtype=torch.bfloat16, and convert the result.",
        )
    if bias is None:
        return
    if bias.numel() != b.shape[1]:
        yield _codes.BIAS, f"The bias has {bias.numel()} values, and needs N = {b.shape[1]}."
    if out_dtype == torch.float32:
        yield _codes.BIAS, "A float32 result takes no bias: add it afterwards."
    elif bias.dtype not in halves or (out_dtype in halves and bias.dtype != out_dtype):
        yield _codes.BIAS, f"The bias is {bias.dtype}: convert it to the 16-bit type of the result."

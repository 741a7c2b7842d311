"""Quantize and rebuild arrays in memory, with the kernels that checkpoints go through."""

import math
from typing import Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from quantize_cli.errors import InvalidValueError, require_type
from quantize_cli.numerics import tensors
from quantize_cli.numerics.clipping import check_method
from quantize_cli.numerics.elements import BF16, F16, F32, Element
from quantize_cli.numerics.encoder import Encoder, find_peak, global_scale_for
from quantize_cli.numerics.packing import Bytes, Packing, require_shape, require_size
from quantize_cli.numerics.quantized import Array, Quantized, decoder_of
from quantize_cli.numerics.schemes import Method, Scheme
from quantize_cli.numerics.screening import largest_value, refuse_unusable
from quantize_cli.numerics.tiling import matrices


def real_array(values: ArrayLike, what: str) -> NDArray[Any]:
    if np.ma.is_masked(values):
        raise InvalidValueError(f"{what} has masked values, which qz would read; fill them, with .filled(0)")
    values = tensors.to_numpy(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidValueError(f"{what} is not an array: {error}") from None
    if not np.can_cast(array.dtype, np.longdouble):
        raise InvalidValueError(f"{what} must hold real numbers, not {array.dtype}")
    return array


def narrowed(values: NDArray[Any], dtype: DTypeLike, what: str) -> NDArray[Any]:
    """`values` as a contiguous array of a float `dtype`, in which none of them may overflow."""
    with np.errstate(over="ignore"):
        result = np.ascontiguousarray(values, dtype)
    if not np.can_cast(values.dtype, dtype) and (lost := np.isinf(result) & np.isfinite(values)).any():
        value = np.atleast_1d(values)[lost][0]
        raise InvalidValueError(f"{what} holds {value!s}, which is past the range of {result.dtype}")
    return result


def _kernel_element(dtype: np.dtype[Any]) -> Element | None:
    return next((element for element in (F32, F16, BF16) if dtype == element.dtype), None)


@overload
def quantize(array: tensors.Tensor, scheme: Scheme | str = ..., method: Method = ...) -> Quantized[Any]: ...
@overload
def quantize(array: ArrayLike, scheme: Scheme | str = ..., method: Method = ...) -> Quantized: ...
def quantize(array: Any, scheme: Scheme | str = "int4", method: Method = "search") -> Quantized[Any]:
    """Quantize finite real values of any shape. Dtypes but F32, F16 and BF16 are first rounded to F32.

    A CUDA tensor gives the same bytes, in tensors on its device.
    """
    scheme = Scheme.named(scheme) if isinstance(scheme, str) else scheme
    require_type("scheme", scheme, Scheme)
    check_method(method)
    if (device := tensors.gpu_of(array)) is not None and tensors.has_kernels(device):
        from quantize_cli.numerics.gpu import arrays as gpu

        if (quantized := gpu.quantize(array, scheme, method)) is not None:
            return quantized
    return _quantize_on_cpu(real_array(array, "the array"), scheme, method).to(device)


def _quantize_on_cpu(values: NDArray[Any], scheme: Scheme, method: Method) -> Quantized:
    source = _kernel_element(values.dtype) or F32
    data = narrowed(scheme.block.to_matrix(values), source.dtype, "the array").reshape(-1).view(np.uint8)

    def read(start: int, stop: int) -> Bytes:
        return data[start * source.bits // 8 : stop * source.bits // 8]

    packing, limit = Packing(scheme.element.bits), largest_value(scheme)
    work = [
        (matrix, Encoder(matrix, source, scheme, method, packing))
        for matrix in matrices(values.shape, scheme.block)
    ]
    global_scale = None
    if scheme.has_global_scale:
        peak = max((find_peak(matrix, read, source) for matrix, _ in work), default=0.0)
        global_scale = global_scale_for(peak, scheme)

    codes, scales, zero_points = bytearray(), bytearray(), bytearray()
    for matrix, encoder in work:
        for run in encoder.encode(matrix, read, lambda _: None, global_scale or 1.0):
            if not encoder.stats.is_within(limit):
                refuse_unusable("the array", values.shape, scheme, [matrix], read, source, limit)
            codes += run.codes.data
            scales += run.scales.data
            zero_points += run.zero_points.data
    return Quantized(
        scheme,
        values.shape,
        np.frombuffer(codes, np.uint8),
        np.frombuffer(scales, scheme.scale.dtype),
        None if scheme.symmetric else np.frombuffer(zero_points, np.int16).astype(scheme.element.dtype),
        global_scale,
    )


def dequantize(quantized: Quantized[Array], out: Array | None = None) -> Array:
    """The values as F32, or rounded into `out`: a float array of the same shape, or a flat one.

    A value that would overflow `out` is refused. On a GPU, the result and `out` are tensors there.
    """
    require_type("quantized", quantized, Quantized)
    if out is not None:
        _check_buffer(out, quantized)
    return cast(
        Array, (_dequantize_on_cpu if quantized.device is None else _dequantize_on_gpu)(quantized, out)
    )


def _dequantize_on_gpu(quantized: Quantized[Any], out: Any) -> Any:
    target = None if out is None else out.detach()
    if tensors.has_kernels(quantized.device):
        from quantize_cli.numerics.gpu import arrays as gpu

        if (values := gpu.dequantize(quantized, target)) is not None:
            return values if out is None else out
    buffer = None if out is None else tensors.to_numpy(out.new_empty(out.shape, device="cpu"))
    values = tensors.to_device(_dequantize_on_cpu(quantized.cpu(), buffer), quantized.device)
    if target is None:
        return values
    target.copy_(values)
    return out


def _dequantize_on_cpu(quantized: Quantized[Any], out: Any) -> Any:
    shape, block = quantized.shape, quantized.scheme.block
    if out is None:
        out = np.empty(shape, np.float32)
    element = _kernel_element(out.dtype)
    is_direct = element is not None and out.flags.c_contiguous and block.row_axis(shape) == 0
    element = element if element and is_direct else F32
    values = out.reshape(-1) if is_direct else np.empty(quantized.size, np.float32)
    decoder = decoder_of(quantized)
    for matrix in matrices(shape, block):
        peak = decoder.decode(matrix, element, values[matrix.start : matrix.stop].view(np.uint8))
        if element != F32 and not peak <= element.largest:
            # The kernel saturates where a cast would give Inf or NaN.
            values[:] = narrowed(dequantize(quantized), out.dtype, "the quantized array").reshape(-1)
    if not is_direct:
        out[...] = narrowed(block.from_matrix(values, shape), out.dtype, "the quantized array").reshape(
            out.shape
        )
    return out


def _check_buffer(out: Any, quantized: Quantized[Any]) -> None:
    tensors.require_device("out", out, quantized.device, "the quantized array")
    if quantized.device is None:
        is_float = isinstance(out, np.ndarray) and (out.dtype.kind == "f" or out.dtype == BF16.dtype)
        if not (is_float and out.flags.writeable):
            raise InvalidValueError("out must be a writable numpy array of floats")
    elif not (out.is_floating_point() and out.itemsize > 1):
        raise InvalidValueError(f"out must be a tensor of floats of 16 bits or more, not of {out.dtype}")
    require_size("out", quantized.size, math.prod(out.shape))
    if out.ndim != 1:
        require_shape("out", quantized.shape, tuple(out.shape))

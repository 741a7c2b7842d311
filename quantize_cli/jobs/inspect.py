"""What a checkpoint holds, from its headers and config."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor as a header lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    stored_bytes: int
    file: str


@dataclass(frozen=True, slots=True)
class InspectedTensor:
    """A tensor as a model sees it."""

    name: str
    dtype: str
    """For a quantized tensor, the dtype that a loader rebuilds it in."""
    shape: tuple[int, ...]
    scheme: str | None
    """None for a dense tensor."""
    activations: str | None
    format: str | None
    stored_bytes: int
    bits_per_weight: float
    parts: tuple[StoredTensor, ...]
    """Its codes, scales and zero points, or the dense tensor itself."""


@dataclass(frozen=True, slots=True)
class InspectResult:
    path: str
    quantization: str | None
    """The config's `quant_method`. None for a plain checkpoint."""
    shards: int
    file_bytes: int
    """The size of the weight files, headers included."""
    parameters: int
    quantized_parameters: int
    bits_per_weight: float
    """Over all tensors, with scales and zero points."""
    quantized_bits_per_weight: float
    """The same, over the quantized tensors alone. 0 if there are none."""
    warnings: tuple[str, ...]
    tensors: tuple[InspectedTensor, ...]
    activation_scales: tuple[StoredTensor, ...]
    """Calibrated scales and zero points for activations and the KV cache. They belong to no weight."""

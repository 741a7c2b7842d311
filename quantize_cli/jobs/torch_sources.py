"""Hand a checkpoint to calibration, through the readers that every job uses."""

import numpy as np

from quantize_cli.calibration.sources import Source
from quantize_cli.checkpoint.model import Model
from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import byte_size
from quantize_cli.compressed.weights import Weight
from quantize_cli.jobs.checksums import PIECE_BYTES, spans
from quantize_cli.jobs.readers import open_dense_bytes
from quantize_cli.numerics.packing import Bytes
from quantize_cli.planning.stored import read_weights


def torch_source(model: Model) -> Source:
    return Source(model, read_weights(model), _read_bytes)


def _read_bytes(weight: Weight) -> Bytes:
    data = np.empty(byte_size(weight.dtype, weight.shape), np.uint8)
    with OpenFiles() as files:
        read = open_dense_bytes(files, weight, "source")
        for start, stop in spans(data.size, PIECE_BYTES):
            data[start:stop] = read(start, stop)
    return data

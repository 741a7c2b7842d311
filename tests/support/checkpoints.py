"""Small model folders for tests, built with numpy and the safetensors library alone."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

INDEX_NAME = "model.safetensors.index.json"

NUMPY_DTYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    "U32": np.uint32,
    "I32": np.int32,
    "U64": np.uint64,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
}
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def write_file(path, tensors, metadata=None):
    """One safetensors file, written by the reference library."""
    # The library scrambles arrays that are not contiguous.
    contiguous = {name: np.array(array, order="C") for name, array in tensors.items()}
    Path(path).write_bytes(safetensors.numpy.save(contiguous, metadata or {"format": "pt"}))
    return Path(path)


def write_tensors(folder, tensors, config=None, shards=1):
    """A model folder that holds `tensors`, in order, over `shards` files."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        write_file(folder / "model.safetensors", tensors)
        return folder
    names, weight_map = list(tensors), {}
    for number in range(shards):
        file_name = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        members = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        write_file(folder / file_name, {name: tensors[name] for name in members})
        weight_map |= dict.fromkeys(members, file_name)
    size = sum(array.nbytes for array in tensors.values())
    (folder / INDEX_NAME).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
    return folder


def write_llama(
    folder,
    *,
    dtype="BF16",
    hidden=64,
    intermediate=128,
    layers=2,
    vocabulary=96,
    shards=1,
    tied=False,
    seed=0,
):
    """A random Llama that transformers loads."""
    shapes = {"model.embed_tokens": (vocabulary, hidden)}
    for layer in range(layers):
        layer_shapes = {
            "input_layernorm": (hidden,),
            **{f"self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"},
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    shapes["model.norm"] = (hidden,)
    if not tied:
        shapes["lm_head"] = (vocabulary, hidden)
    random = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": random.normal(1 if len(shape) == 1 else 0, 0.02, shape).astype(NUMPY_DTYPES[dtype])
        for name, shape in shapes.items()
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": TORCH_NAMES[dtype],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 128,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }
    return write_tensors(folder, tensors, config, shards)


def read_tensors(path):
    """Every tensor of a safetensors file, or of all those in a folder, as the reference library sees them."""
    files = sorted(Path(path).glob("*.safetensors")) if Path(path).is_dir() else [Path(path)]
    return {
        name: np.frombuffer(entry["data"], NUMPY_DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for file in files
        # The library's order changes from call to call.
        for name, entry in sorted(safetensors.deserialize(file.read_bytes()))
    }


def folder_contents(folder):
    """The bytes of every file under `folder`, by relative path."""
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_raw(path, header, data=b""):
    """A safetensors file with any header, valid or not, given as bytes or as a document."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return Path(path)


def write_side_files(folder, contents):
    """Add files, given as text by relative path."""
    for name, text in contents.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Path(folder)

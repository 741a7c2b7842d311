"""The real loader as the judge of an output."""

import torch
import transformers

from quantize_cli.jobs.quantize import quantize_checkpoint
from quantize_cli.jobs.validation.validate import validate_checkpoint
from quantize_cli.planning.options import Options
from tests.support.reconstruction import rebuild

CAUSAL = transformers.AutoModelForCausalLM
TOKENS = {"input_ids": torch.arange(10, 18)[None]}


def quantized(source, output, **options):
    """Quantizes, and requires that `validate` passes the output."""
    result = quantize_checkpoint(source, output, Options(**options), threads=1)
    validation = validate_checkpoint(output, min_sqnr=options.get("min_sqnr"), threads=1)
    assert validation.passed, validation
    return result


def run(model, inputs):
    """The first output of a forward pass, which is also what makes transformers expand the weights."""
    cast = {
        key: value.to(model.dtype) if value.is_floating_point() else value for key, value in inputs.items()
    }
    with torch.no_grad():
        return model(**cast)[0]


def load(folder, auto_class=CAUSAL, **arguments):
    """The model, which must have loaded with a clean key report."""
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **arguments)
    assert {key: set(names) for key, names in report.items() if names} == {}
    return model


def dense_twin(folder, model):
    """The same architecture, loaded with no quantizer from qz's own reconstruction of the weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    config._is_quantized = True  # FalconMamba orders its arithmetic by this.
    weights = {name: torch.from_numpy(values) for name, values in rebuild(folder).items()}
    twin, report = type(model).from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"]
    return twin


def assert_loads_exactly(folder, auto_class=CAUSAL, inputs=TOKENS, **arguments):
    """transformers loads and runs `folder`, and holds just the weights that qz rebuilds, bit for bit."""
    model = load(folder, auto_class, **arguments)
    assert run(model, inputs).isfinite().all()
    twin, held = dense_twin(folder, model), model.state_dict()
    for name, expected in twin.state_dict().items():
        assert held[name].dtype == expected.dtype, name
        assert torch.equal(held[name], expected), name
    groups = model.config.quantization_config.quantization_config.config_groups.values()
    if not any(group.input_activations for group in groups):
        # BLAS sums in another order where a tensor lies unaligned in a mapped file.
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.data = parameter.data.clone()
        assert torch.equal(run(model, inputs), run(twin, inputs))
    return model


def unguarded(monkeypatch):
    """Lets a test write what qz refuses to, and so see what transformers makes of it."""
    monkeypatch.setattr("quantize_cli.planning.planner.judge", lambda *arguments: ())


def failure(folder, auto_class=CAUSAL, inputs=TOKENS):
    """`loud` if transformers raises on `folder`, `silent` if it runs on other weights, else None."""
    try:
        assert_loads_exactly(folder, auto_class, inputs)
    except AssertionError:
        return "silent"
    except (AttributeError, RuntimeError, ValueError):
        return "loud"
    return None

"""The files in examples/ do what their comments say."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.loaders.architectures import SPECIMENS
from tests.support.checkpoints import write_llama
from tests.support.loading import assert_loads_exactly, quantized

EXAMPLES = Path(__file__).parents[1] / "examples"
POLICIES = {
    "sensitive-layers": (
        "llama",
        {"0.mlp.up_proj": "int8", "1.mlp.up_proj": "int4", "1.mlp.down_proj": "int8"},
    ),
    "mixture-of-experts": ("mixtral", {"experts.0.w1": "int4", "q_proj": "int8", "moe.gate": None}),
    "vision-language": ("llava", {"fc1": "int8", "down_proj": "int4", "linear_1": None}),
}


@pytest.mark.parametrize("policy", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_policy_gives_the_widths_that_it_describes_and_loads(tmp_path, policy):
    model_type, expected = POLICIES[policy.stem]
    specimen = SPECIMENS[model_type]
    result = quantized(specimen.save(tmp_path / "source"), tmp_path / "out", policy=policy)
    for ending, element in expected.items():
        found = {tensor.scheme for tensor in result.tensors if tensor.name.endswith(f"{ending}.weight")}
        assert {scheme and scheme.split()[0] for scheme in found} == {element}
    assert_loads_exactly(tmp_path / "out", specimen.auto_class, specimen.inputs())


def test_the_release_job_passes_a_good_model_and_stops_a_poor_one(tmp_path):
    source, out = write_llama(tmp_path / "source", hidden=128), tmp_path / "a release"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def release(*flags):
        command = [EXAMPLES / "release.sh", source, out, *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    passed = release()
    assert (passed.returncode, "ready to publish" in passed.stdout) == (0, True), passed.stderr
    assert json.loads((tmp_path / "a release.validate.json").read_text())["exit_status"] == 0
    assert (tmp_path / "a release.html").is_file()
    assert release("--scheme", "int2").returncode == 1
    assert release("--group", "100").returncode == 2

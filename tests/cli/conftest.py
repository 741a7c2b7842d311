import pytest

from tests.support.checkpoints import write_llama
from tests.support.cli import run_qz


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Only `down_proj` divides by 128, so the default scheme has fallbacks to report."""
    folder = write_llama(tmp_path_factory.mktemp("cli") / "model", layers=3, shards=2)
    (folder / "optimizer.pt").write_bytes(b"left out")
    return folder


@pytest.fixture(scope="session")
def quantized(model):
    output = model.with_name("quantized")
    finished = run_qz("quantize", model, "-o", output)
    assert finished.status == 0, finished.stderr
    return output


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

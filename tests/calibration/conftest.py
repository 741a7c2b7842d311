import pytest
import torch

from tests.support.language import save_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama") / "model", num_hidden_layers=3)


@pytest.fixture(autouse=True)
def _compute_in_f32_on_any_cpu(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)

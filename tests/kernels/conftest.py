import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fresh buffers hold NaN, so that a cell which is read before it is written spoils the result."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def five_multiprocessors(monkeypatch):
    """So that small products take several waves."""
    monkeypatch.setattr(pytest.importorskip("onepass.kernels.fused.tiles"), "multiprocessors", lambda device: 5)

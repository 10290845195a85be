import jax
import pytest


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    """Tests have two devices, but most users have one, and so get a scan that is one kernel."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)

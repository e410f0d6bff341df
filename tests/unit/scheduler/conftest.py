import pytest

from csi_driver.kubernetes.extender import extender


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(extender, "WAIT_SECONDS", 0)

import pytest

from tests.linear.fusing.watching import watch_calls


@pytest.fixture
def calls(monkeypatch):
    return watch_calls(monkeypatch)

import pytest


@pytest.fixture
def halves_from_8_wires(monkeypatch):
    """That is as narrow as halves can be, and the oracle is four times as quick there."""
    monkeypatch.setattr("inspan.quantum.compiler.mixed.rewriting.MIN_HALVED_WIRES", 8)

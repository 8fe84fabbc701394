import pytest

from inspan.quantum.statevector.evolution import Evolution


@pytest.fixture
def in_engine(monkeypatch):
    """Sends the engine even those evolutions that are narrow enough for a quick oracle."""
    monkeypatch.setattr("inspan.quantum.plugin.convert.exponentials._MAX_NARROW_WIRES", 0)
    monkeypatch.setattr("inspan.quantum.plugin.convert.exponentials._MAX_COMPILED_WIRES", 0)


@pytest.fixture
def on_states(in_engine, monkeypatch):
    """Makes the engine apply H to the states, as it does when they are wide."""
    monkeypatch.setattr("inspan.quantum.statevector.evolution._MAX_MATRIX_WIRES", -1)


@pytest.fixture(params=["series", "matrix"])
def method(request, in_engine, monkeypatch):
    monkeypatch.setattr(Evolution, "_matrix_wins", lambda *_: request.param == "matrix")

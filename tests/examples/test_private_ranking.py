import numpy as np
import pytest

from examples import private_ranking
from inspan import fhe
from tests.fhe.pairs import pair


@pytest.mark.parametrize(
    "values", [[7, 7], [3, 65535, 2, 65535, 0], [1, 2, 3], list(range(9, 0, -1))]
)
def test_the_first_of_the_largest_wins(values, capsys, monkeypatch):
    keys = pair()
    monkeypatch.setattr(fhe, "keygen", lambda: keys)
    private_ranking.main(values, "cpu")
    assert f"largest is {max(values)}, at index {np.argmax(values)}." in capsys.readouterr().out

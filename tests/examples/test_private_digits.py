import pytest

from examples import private_digits
from inspan import fhe
from tests.fhe.arrays.test_integers import assert_holds, encrypt
from tests.fhe.clear import clear_evaluator
from tests.fhe.pairs import pair

pytestmark = pytest.mark.slow


def test_every_new_image_gets_the_plain_networks_answer():
    seen, unseen, seen_labels, labels = private_digits.load()
    network = private_digits.train(seen, seen_labels)
    plain = private_digits.classify(unseen, network)
    assert (plain == labels).mean() >= 0.9
    assert private_digits.classify.cost(encrypt(unseen[0]), network).bootstraps < 4000
    with clear_evaluator()[0]:
        assert_holds(private_digits.classify(encrypt(unseen), network), plain)


@pytest.mark.parametrize(
    ("device", "parameters", "images"),
    [
        ("cpu", fhe.INSECURE_FOR_TESTS, 2),
        pytest.param("cuda:0", fhe.DEFAULT, 64, marks=pytest.mark.gpu),
    ],
)
def test_under_encryption(device, parameters, images, capsys, monkeypatch):
    keys = pair(parameters)
    monkeypatch.setattr(fhe, "keygen", lambda: keys)
    private_digits.main(images, device)
    assert f"{images} of {images} are the plain network's" in capsys.readouterr().out

import numpy as np
import pytest

from examples import sealed_auction
from inspan import fhe
from tests.fhe import oracle
from tests.fhe.pairs import pair

pytestmark = pytest.mark.filterwarnings("ignore:.*insecure key")


@pytest.mark.parametrize("bids", [[7, 7], [0, 0, 0], [3, 65535, 2, 65534, 0], [1, 2, 3]])
def test_the_first_of_the_highest_pays_the_second_price(bids, capsys, monkeypatch):
    keys = pair()
    monkeypatch.setattr(fhe, "keygen", lambda: keys)
    sealed_auction.main(bids, "cpu")
    expected = f"bidder {bids.index(max(bids)) + 1} wins, and pays {sorted(bids)[-2]}."
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("amount", [np.uint32(70_000), np.uint16([1, 2])])
def test_a_bid_of_another_form_is_refused(amount):
    secret, cloud = pair()
    envelopes = [oracle.dumps(secret.public_key().encrypt(each)) for each in (np.uint16(1), amount)]
    with pytest.raises(ValueError, match="one uint16 from bidder 2"):
        sealed_auction.serve(oracle.dumps(cloud), envelopes, "cpu")

"""A sealed-bid auction in which the highest bidder pays the second price.

Bidders hold only the public key, and the server only the cloud key. The seller could decrypt any
bid, so bids go straight to the server, and the seller gets just the outcome.
"""

import io
import sys
import time
from typing import Annotated

import numpy as np
import typer

import inspan

try:
    from inspan import fhe
except inspan.MissingExtraError as error:
    sys.exit(f"error: {error}")

BIDS = [310, 1250, 980, 4075, 2600, 4010]


def bid(public_key: bytes, amount: int) -> bytes:
    """What a bidder runs."""
    return message(fhe.load(public_key, fhe.PublicKey).encrypt(np.uint16(amount)))


@fhe.jit
def outcome(bids):
    """The winner's index and the price. Of equal bids, the earliest wins."""
    winner = np.argmax(bids)
    price = np.max(np.where(np.arange(len(bids)) == winner, 0, bids))
    return np.stack([winner.astype(np.uint16), price])


def serve(cloud_key: bytes, envelopes: list[bytes], devices: str | None) -> bytes:
    """What the server runs. It cannot read the bids, but must check their shape and type."""
    sealed = [fhe.load(envelope, fhe.Packed) for envelope in envelopes]
    for number, each in enumerate(sealed, 1):
        if (each.shape, each.dtype) != ((), np.uint16):
            raise ValueError(f"Expected one uint16 from bidder {number}, but got {each}.")
    with fhe.Evaluator(fhe.load(cloud_key, fhe.CloudKey), devices) as evaluator:
        bids = np.stack([evaluator.unpack(each) for each in sealed])
        return message(evaluator.pack(outcome(bids)))


def message(thing: fhe.PublicKey | fhe.CloudKey | fhe.Packed) -> bytes:
    thing.save(content := io.BytesIO())
    return content.getvalue()


def main(
    bids: Annotated[
        list[int] | None, typer.Argument(min=0, max=65535, help="At least two; by default six.")
    ] = None,
    devices: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0,cuda:1.")] = None,
) -> None:
    """Seal each bid with a public key, and have a server find the winner and the price."""
    bids = bids or BIDS
    if not 2 <= len(bids) <= 65536:
        raise typer.BadParameter("Give from 2 to 65,536 bids.")
    secret, cloud = fhe.keygen()
    public_key = message(secret.public_key())
    print(f"The seller publishes a key of {len(public_key):,} bytes.")

    envelopes = [bid(public_key, amount) for amount in bids]
    print(f"{len(bids)} bidders each send the server {len(envelopes[0]):,} bytes.")

    start = time.perf_counter()
    try:
        answer = serve(message(cloud), envelopes, devices)
    except inspan.InspanError as error:
        sys.exit(f"error: {error}")
    print(f"After {time.perf_counter() - start:.1f} s, the server returns {len(answer):,} bytes.")

    winner, price = secret.decrypt(fhe.load(answer, fhe.Packed)).tolist()
    print(f"The seller reads: bidder {winner + 1} wins, and pays {price}.")


if __name__ == "__main__":
    typer.run(main)

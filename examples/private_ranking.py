"""A server finds the largest of an owner's values, and its place, without learning either."""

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


def serve(cloud_key: bytes, question: bytes, devices: str | None) -> bytes:
    """Finds the largest value by a knockout tournament. The server has only these arguments."""
    evaluator = fhe.Evaluator(fhe.load(cloud_key, fhe.CloudKey), devices)
    values = fhe.load(question, fhe.EncryptedIntegers)
    places = np.arange(len(values), dtype=np.min_scalar_type(len(values)))
    with evaluator:
        while len(values) > 1:
            # With an odd number, the last plays itself. In a tie the earlier one wins.
            left = np.arange(0, len(values), 2)
            right = np.minimum(left + 1, len(values) - 1)
            upset = values[right] > values[left]
            values = fhe.where(upset, values[right], values[left])
            places = fhe.where(upset, places[right], places[left])
    return packed(values[0], places[0])


def packed(*things: fhe.CloudKey | fhe.EncryptedIntegers) -> bytes:
    message = io.BytesIO()
    for thing in things:
        thing.save(message)
    return message.getvalue()


def main(
    values: Annotated[
        list[int] | None,
        typer.Argument(min=0, max=65535, help="At least two; by default six bids."),
    ] = None,
    devices: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0,cuda:1.")] = None,
) -> None:
    """Encrypt values of 16 bits, have a server rank them, and decrypt its answer."""
    values = values or BIDS
    if len(values) < 2:
        raise typer.BadParameter("Give at least two values.")
    secret, cloud = fhe.keygen()
    key, question = packed(cloud), packed(secret.encrypt(np.array(values, np.uint16)))
    print(f"The owner sends a cloud key of {len(key):,} bytes, and {len(values)} encrypted values.")

    start = time.perf_counter()
    try:
        answer = io.BytesIO(serve(key, question, devices))
    except inspan.InspanError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    print(f"The server answers after {time.perf_counter() - start:.1f} s.")

    largest, place = (secret.decrypt(fhe.load(answer, fhe.EncryptedIntegers)) for _ in range(2))
    print(f"The owner reads: the largest is {largest}, at index {place}.")


if __name__ == "__main__":
    typer.run(main)

"""A server reads handwritten digits with a small network, and sees neither images nor answers.

The 1,797 images of 8 x 8 pixels are from the UCI data set "Optical Recognition of Handwritten
Digits", by E. Alpaydin and C. Kaynak, which comes with scikit-learn.
"""

import sys
import time
from typing import Annotated, Any, NamedTuple

try:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. In Inspan's folder, run: pip install '.[examples]'")

import numpy as np
import torch
import typer

import inspan
from inspan import fhe

HIDDEN = 16
MAX_PIXEL, MAX_WEIGHT, MAX_ACTIVATION = 3, 2, 15
SHIFT = 2  # scales the hidden layer's sums down to its activations
TESTED = 450


class Network(NamedTuple):
    weights: np.ndarray
    biases: np.ndarray
    output_weights: np.ndarray
    output_biases: np.ndarray


@fhe.jit
def classify(images: Any, network: Network) -> Any:
    """Plain NumPy, for plain or encrypted images. The mask tells the trace their range."""
    sums = (images & MAX_PIXEL) @ network.weights + network.biases
    hidden = np.clip(sums >> SHIFT, 0, MAX_ACTIVATION)
    scores = hidden @ network.output_weights + network.output_biases
    return np.argmax(scores, axis=-1).astype(np.uint8)


def load() -> list[np.ndarray]:
    """Images to train on and to test on, in four shades, and then the labels of each."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels * (MAX_PIXEL + 1) // 17).astype(np.uint8)
    return list(train_test_split(images, labels, test_size=TESTED, stratify=labels, random_state=0))


def train(images: np.ndarray, labels: np.ndarray) -> Network:
    """Trains through the rounding, which the gradient passes as if it were not there."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x + (x.round() - x).detach()

    generator = torch.Generator().manual_seed(0)
    shapes = (images.shape[1], HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)
    parameters = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    inputs, targets = torch.tensor(images, dtype=torch.float32), torch.tensor(labels)
    optimizer = torch.optim.Adam(parameters, lr=0.05)
    for _ in range(400):
        weights, biases, output_weights, output_biases = map(rounded, parameters)
        scaled = (inputs @ weights + biases + 0.5) / 2**SHIFT - 0.5  # rounds as the shift does
        scores = rounded(scaled).clamp(0, MAX_ACTIVATION) @ output_weights + output_biases
        optimizer.zero_grad()
        # A weight of 0 takes no bootstraps, so the loss favours those.
        loss = torch.nn.functional.cross_entropy(scores / 8, targets)
        (loss + 0.05 * parameters[0].abs().mean()).backward()
        optimizer.step()
        for matrix in parameters[::2]:
            matrix.data.clamp_(-MAX_WEIGHT, MAX_WEIGHT)
    return Network(*(each.detach().round().numpy().astype(np.int32) for each in parameters))


def main(
    images: Annotated[int, typer.Option(min=1, max=TESTED, help="How many to encrypt.")] = 2,
    devices: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0,cuda:1.")] = None,
) -> None:
    """Train a network of small integers, and run it on encrypted images."""
    seen, unseen, seen_labels, labels = load()
    network = train(seen, seen_labels)
    plain = classify(unseen, network)
    print(f"The plain network gets {(plain == labels).sum()} of {TESTED} new images right.")

    secret, cloud = fhe.keygen()
    question = secret.encrypt(unseen[:images])
    print(
        f"An encrypted image takes {classify.cost(question[0], network).bootstraps:,} bootstraps."
    )
    start = time.perf_counter()
    try:
        with fhe.Evaluator(cloud, devices):
            answer = classify(question, network)
    except inspan.InspanError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    print(f"The server answers after {time.perf_counter() - start:.1f} s.")

    digits = secret.decrypt(answer)
    print(f"The owner reads {digits}, and the labels are {labels[:images]}.")
    print(f"{(digits == plain[:images]).sum()} of {images} are the plain network's answers.")


if __name__ == "__main__":
    typer.run(main)

"""Trains a complex-valued network to tell radio signals apart, on any number of ranks.

python examples/complex_training.py
mpiexec -n 2 python examples/complex_training.py
torchrun --standalone --nproc-per-node 2 examples/complex_training.py --shard
"""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import inspan
import inspan.distributed as dist

KINDS = "tone", "rising chirp", "falling chirp", "phase flips"
SAMPLES, WINDOW, SYMBOL = 256, 32, 16
BATCH, TEST_SIGNALS, NOISE = 64, 1024, 0.7


def synthesise(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Spectrograms [signal, 1, frequency, time] of noisy signals, and the kind of each."""
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.randint(len(KINDS), (count, 1), generator=generator)
    frequency, phase, speed = torch.rand(3, count, 1, generator=generator)
    time = torch.arange(SAMPLES)
    sweep = torch.tensor([0, 1, -1, 0])[kinds] * (0.1 + 0.1 * speed) / SAMPLES
    symbols = torch.randint(2, (count, SAMPLES // SYMBOL), generator=generator)
    flips = (kinds == KINDS.index("phase flips")) * symbols.repeat_interleave(SYMBOL, 1) / 2
    turns = phase + flips + (frequency / 2 - 0.25) * time + sweep * (time - SAMPLES / 2) ** 2 / 2
    noise = torch.randn(count, SAMPLES, dtype=torch.complex64, generator=generator)
    signals = torch.exp(2j * torch.pi * turns) + NOISE * noise
    window = torch.hann_window(WINDOW)
    spectra = torch.stft(signals, WINDOW, WINDOW // 2, window=window, center=False, normalized=True)
    return torch.fft.fftshift(spectra, 1)[:, None], kinds[:, 0]


class ComplexConvolution(nn.Module):
    """A complex kernel, batch norm over all ranks, and a real threshold on the magnitude."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        weight = torch.randn(outputs, inputs, size, size, dtype=torch.complex64)
        self.weight = nn.Parameter(weight / weight[0].numel() ** 0.5)
        self.norm = dist.ComplexBatchNorm(outputs, momentum=0.3, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs, 1, 1))

    def forward(self, z: Tensor) -> Tensor:
        z = self.norm(functional.conv2d(z, self.weight))
        return z.sgn() * functional.relu(z.abs() + self.bias)


class Classifier(nn.Module):
    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.layers = nn.Sequential(ComplexConvolution(1, 8, 3), ComplexConvolution(8, channels, 5))
        self.head = nn.Sequential(nn.LayerNorm(2 * channels), nn.Linear(2 * channels, len(KINDS)))

    def forward(self, spectrograms: Tensor) -> Tensor:
        magnitudes = self.layers(spectrograms).abs()
        peaks = magnitudes.amax((2, 3)), magnitudes.mean(3).amax(2)
        return self.head(torch.cat(peaks, 1))


def my_share(world: dist.World, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """All ranks draw the same signals, so the result does not depend on how many they are."""
    signals, kinds = synthesise(count, seed)
    share = slice(world.rank, None, world.size)
    return signals[share].to(world.device), kinds[share].to(world.device)


def distribute(model: nn.Module, world: dist.World, shard: bool) -> nn.Module:
    if shard:
        return dist.fully_shard(model, mesh=init_device_mesh(world.device.type, (world.size,)))
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, dist.allreduce_hook)
    return model


def main(
    steps: Annotated[int, typer.Option(min=1)] = 150,
    shard: Annotated[bool, typer.Option(help="Use FSDP2 in place of DDP.")] = False,
    backend: Annotated[str | None, typer.Option(help="Such as gloo, mpi or ccl.")] = None,
) -> None:
    """Train a complex-valued network on spectrograms."""
    try:
        world = dist.init(backend)
    except inspan.InspanError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    console = Console(quiet=world.rank > 0, markup=False, highlight=False)
    console.print(f"{'FSDP2' if shard else 'DDP'} over {world.backend}, ranks: {world.size}")
    torch.manual_seed(0)
    model = distribute(Classifier().to(world.device), world, shard)
    optimizer, batch = torch.optim.Adam(model.parameters(), lr=0.01), max(BATCH, world.size)
    is_watched = world.rank == 0 and console.is_terminal
    for step in track(range(steps), "Training", console=console, disable=not is_watched):
        signals, kinds = my_share(world, batch, seed=step)
        # Shares may differ in size, and the ranks' gradients are averaged.
        loss = functional.cross_entropy(model(signals), kinds, reduction="sum") * world.size / batch
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    signals, kinds = my_share(world, TEST_SIGNALS, seed=steps)
    with torch.no_grad():
        scores = model.eval()(signals)
    totals = torch.stack(
        [
            functional.cross_entropy(scores, kinds, reduction="sum"),
            (scores.argmax(1) == kinds).sum(),
        ]
    )
    dist.all_reduce(totals)
    loss, accuracy = (totals / TEST_SIGNALS).tolist()
    console.print(f"On {TEST_SIGNALS} new signals: loss {loss:.4f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    typer.run(main)

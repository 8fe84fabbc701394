"""`inspan fhe`: a client and a server that exchange only files.

The engine is imported by each command, since its extra may be missing.
"""

import errno
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from inspan.cli.files import check_distinct, check_output, load_array, save_together
from inspan.cli.numbers import TakesNegativeNumbers, formatted, parse_number, words_of
from inspan.cli.reporting import reporting, warn

_MAX_BITS = 1 << 20
_PLAIN = "plain:"

app = typer.Typer(no_args_is_help=True, help="Compute on encrypted values, through files.")

SecretPath = Annotated[Path, typer.Option("--secret", help="The secret key's file.")]
CloudPath = Annotated[Path, typer.Option("--cloud", help="The cloud key's file.")]
_SECRET, _CLOUD = Path("secret.safetensors"), Path("cloud.safetensors")


class ParameterSet(StrEnum):
    DEFAULT = "default"
    LOW_FAILURE = "low-failure"


ParameterOption = Annotated[ParameterSet, typer.Option(case_sensitive=False)]


@app.command()
def keygen(
    secret: SecretPath = _SECRET,
    cloud: CloudPath = _CLOUD,
    parameters: ParameterOption = ParameterSet.DEFAULT,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace both files.")] = False,
) -> None:
    """Make a secret key to keep, and a cloud key to give to the server."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.io.saving import check_destination
        from inspan.fhe.parameters import SETS

        check_distinct([secret, cloud])
        for path in secret, cloud:
            if path.exists() and not overwrite:
                advice = "This file exists. Choose another name, or pass --overwrite"
                raise FileExistsError(errno.EEXIST, advice, str(path))
            check_destination(path, for_secret_key=path is secret)
        secret_key, cloud_key = fhe.keygen(SETS[parameters])
        save_together({cloud: cloud_key, secret: secret_key}, overwrite)
        typer.echo(f"Made key {secret_key.key_id}. Keep {secret}, and send {cloud}.", err=True)


@app.command(cls=TakesNegativeNumbers)
def encrypt(
    bits: Annotated[int, typer.Option(min=1, max=_MAX_BITS, help="The width of each value.")],
    output: Annotated[Path, typer.Option("--output", "-o")],
    values: Annotated[
        list[str] | None,
        typer.Argument(help="Decimal, or hex after 0x. By default, those on standard input."),
    ] = None,
    signed: Annotated[bool, typer.Option("--signed", help="Use two's complement.")] = False,
    secret: SecretPath = _SECRET,
) -> None:
    """Encrypt a value, or a batch of them, into one file."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.circuits.circuit import output_type
        from inspan.fhe.scheme.capacity import require_capacity
        from inspan.fhe.scheme.plaintext import bits_of

        is_integer = output_type(bits).kind == "u"
        check_distinct([output])
        check_output(output)
        key = fhe.load(secret, fhe.SecretKey)
        if not values and sys.stdin.isatty():
            typer.echo("Type the values, and then Ctrl-D.", err=True)
        numbers = _fitting(values or words_of(sys.stdin.buffer.read()), bits, signed)
        require_capacity(key.parameters, numbers.size * bits)
        plain = numbers.astype(f"{'i' if signed else 'u'}{bits // 8}") if is_integer else None
        key.encrypt(bits_of(numbers, bits) if plain is None else plain).save(output)
        if signed and not is_integer:
            warn("A file records a sign only at 8, 16, 32 and 64 bits. Decrypt it with --signed.")


@app.command(cls=TakesNegativeNumbers)
def run(
    circuit: Annotated[Path, typer.Argument(help="In Bristol Fashion, or old Bristol.")],
    inputs: Annotated[
        list[str], typer.Argument(help=f"A file for each input, or {_PLAIN}VALUE for a plain one.")
    ],
    outputs: Annotated[list[Path], typer.Option("--output", "-o", help="Once for each output.")],
    cloud: CloudPath = _CLOUD,
    devices: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0,cuda:1.")] = None,
) -> None:
    """Compute a circuit on encrypted values. This needs no secret."""
    with reporting():
        from inspan import fhe

        loaded = fhe.Circuit.load(circuit)
        ends = ("inputs", inputs, loaded.input_widths), ("outputs", outputs, loaded.output_widths)
        for name, given, widths in ends:
            if len(given) != len(widths):
                raise typer.BadParameter(
                    f"The circuit's {name} have {_listed(widths)} bits, so expected "
                    f"{len(widths)}, but got {len(given)}."
                )
        check_distinct(outputs, kept=[circuit])
        for path in outputs:
            check_output(path)
        values = [
            parse_number(each.removeprefix(_PLAIN), f"Input {number}")
            if each.startswith(_PLAIN)
            else load_array(Path(each))
            for number, each in enumerate(inputs, 1)
        ]
        evaluator = fhe.Evaluator(fhe.load(cloud, fhe.CloudKey), devices)
        save_together(dict(zip(outputs, evaluator.run(loaded, *values), strict=True)))
        if any(each < 0 if isinstance(each, int) else each.dtype.kind == "i" for each in values):
            warn("An input has a sign, but outputs record none. Decrypt signed ones with --signed.")


@app.command(cls=TakesNegativeNumbers)
def decrypt(
    file: Path,
    secret: SecretPath = _SECRET,
    as_hex: Annotated[bool, typer.Option("--hex", help="Print hex, not decimal.")] = False,
    signed: Annotated[bool, typer.Option("--signed", help="Read the top bit as a sign.")] = False,
) -> None:
    """Print a file's values, one to a line. Bits on the last axis are one value."""
    with reporting():
        from inspan import fhe

        plain = fhe.load(secret, fhe.SecretKey).decrypt(load_array(file))
        if plain.dtype.kind == "b":
            width = plain.shape[-1] if plain.ndim else 1
            rows = np.packbits(plain.reshape(plain.size // max(width, 1), width), -1, "little")
            numbers = [int.from_bytes(row.tobytes(), "little") for row in rows]
        else:
            width, numbers = 8 * plain.itemsize, plain.ravel().tolist()
        if signed:
            numbers = [each - (1 << width) if each >= 1 << width - 1 else each for each in numbers]
        for line in formatted(numbers, width, as_hex):
            print(line)


@app.command(cls=TakesNegativeNumbers)
def inspect(file: Path, parameters: ParameterOption = ParameterSet.DEFAULT) -> None:
    """Check and describe a key, encrypted values or a circuit. This shows no secret."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.parameters import SETS

        with file.open("rb") as opened:
            is_text = opened.peek(9)[8:9] != b"{"  # where a safetensors header begins
            found: Any = fhe.Circuit.load(opened) if is_text else fhe.load(opened)
        facts: dict[str, object] = {"kind": type(found).__name__}
        if isinstance(found, fhe.Circuit):
            facts |= {
                "inputs": _listed(found.input_widths),
                "outputs": _listed(found.output_widths),
            }
            facts |= found.cost(SETS[parameters])._asdict()
        else:
            facts |= {"parameters": found.parameters.name, "key": found.key_id or "none"}
            if isinstance(found, fhe.EncryptedBits | fhe.EncryptedIntegers):
                facts |= {"type": found.dtype, "shape": list(found.shape)}
        for name, value in facts.items():
            print(f"{name}: {value}")


def _fitting(words: list[str], bits: int, signed: bool) -> np.ndarray:
    """Parses values that must fit `bits`. A single one has no axis, so it joins any batch."""
    if not words:
        raise typer.BadParameter("Expected at least one value, as arguments or on standard input.")
    name = "The value in place {}".format  # and not the value itself, which may be secret
    numbers = [parse_number(word, name(place)) for place, word in enumerate(words, 1)]
    lowest = -(1 << bits - 1) if signed else 0
    for place, number in enumerate(numbers, 1):
        if not lowest <= number < lowest + (1 << bits):
            kind = "signed" if signed else "unsigned"
            raise typer.BadParameter(f"{name(place)} does not fit {bits} {kind} bits.")
    return np.array(numbers if numbers[1:] else numbers[0], object)


def _listed(widths: tuple[int, ...]) -> str:
    return ", ".join(map(str, widths))

"""`inspan fhe`: a client and a server that exchange only files.

The engine is imported by each command, since its extra may be missing.
"""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from inspan.cli import plaintext
from inspan.cli.files import (
    check_distinct,
    check_key_output,
    check_output,
    load_array,
    save_together,
)
from inspan.cli.numbers import TakesNegativeNumbers, parse_number
from inspan.cli.reporting import reporting, warn

_MAX_BITS = 1 << 20
_PLAIN = "plain:"

app = typer.Typer(no_args_is_help=True, help="Compute on encrypted values, through files.")

SecretPath = Annotated[Path, typer.Option("--secret", help="The secret key's file.")]
CloudPath = Annotated[Path, typer.Option("--cloud", help="The cloud key's file.")]
NewPublicPath = Annotated[Path | None, typer.Option("--public", help="Write a public key here.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the keys' files.")]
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
    overwrite: Overwrite = False,
    public: NewPublicPath = None,
) -> None:
    """Make a secret key to keep, and a cloud key to give to the server."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.parameters import SETS

        paths = [secret, cloud, *([public] if public else [])]
        check_distinct(paths)
        for path in paths:
            check_key_output(path, overwrite, is_secret=path is secret)
        secret_key, cloud_key = fhe.keygen(SETS[parameters])
        keys = {public: secret_key.public_key()} if public else {}
        save_together({**keys, cloud: cloud_key, secret: secret_key}, overwrite)
        typer.echo(f"Made key {secret_key.key_id}. Keep {secret}, and send {cloud}.", err=True)


@app.command()
def derive(
    secret: SecretPath = _SECRET,
    public: NewPublicPath = None,
    cloud: Annotated[Path | None, typer.Option(help="Write a cloud key here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a public key, or a new cloud key, for a secret key that you have."""
    with reporting():
        from inspan import fhe

        if not (paths := [path for path in (public, cloud) if path]):
            raise typer.BadParameter("Expected --public or --cloud, with the file to write.")
        check_distinct(paths, kept=[secret])
        for path in paths:
            check_key_output(path, overwrite)
        key = fhe.load(secret, fhe.SecretKey)
        keys = {path: key.public_key() if path is public else key.cloud_key() for path in paths}
        save_together(keys, overwrite)


@app.command(cls=TakesNegativeNumbers)
def encrypt(
    outputs: Annotated[
        list[Path], typer.Option("--output", "-o", help="Once, or once for each --column.")
    ],
    values: Annotated[
        list[str] | None,
        typer.Argument(help="Decimal, or hex after 0x. By default, those on standard input."),
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MAX_BITS, help="The width of each value. A .npy file has its own."
        ),
    ] = None,
    signed: Annotated[bool, typer.Option("--signed", help="Use two's complement.")] = False,
    secret: Annotated[
        Path | None, typer.Option(help="The secret key's file.", show_default=str(_SECRET))
    ] = None,
    public: Annotated[Path | None, typer.Option(help="A public key, in its place.")] = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="A .npy or CSV file of values.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", help="A name in the CSV file's header. By default, all columns."),
    ] = None,
    header: Annotated[
        bool, typer.Option("--header", help="Take all columns, below a header.")
    ] = False,
) -> None:
    """Encrypt values that you type, a .npy file, or columns of a CSV file."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.scheme.capacity import require_capacity

        if secret and public:
            raise typer.BadParameter("Expected --secret or --public, but got both.")
        if source and values:
            raise typer.BadParameter("Expected values or --input, but got both.")
        if not source and (columns or header):
            raise typer.BadParameter("--column and --header need a CSV file as --input.")
        if bits is None and (signed or not source):
            raise typer.BadParameter("Missing option '--bits', the width of each value.")
        if not source:
            outputs = outputs[-1:]  # as for any option that is repeated
        elif len(outputs) not in (1, len(columns or [])):
            raise typer.BadParameter(
                f"Expected one --output, or one for each --column, but got {len(outputs)}."
            )
        check_distinct(outputs, kept=[source] if source else [])
        for path in outputs:
            check_output(path)
        key = (
            fhe.load(public, fhe.PublicKey)
            if public
            else fhe.load(secret or _SECRET, fhe.SecretKey)
        )
        found = (
            plaintext.stored_values(source, columns or [], header, bits)
            if source
            else plaintext.typed_values(values or [])
        )
        if bits and not public:
            require_capacity(key.parameters, found.array.size * bits)
        plain = plaintext.in_width(found, bits, signed) if bits else found.array
        parts = plain.swapaxes(0, 1) if outputs[1:] else [plain]
        save_together({path: key.encrypt(part) for path, part in zip(outputs, parts, strict=True)})
        if signed and plain.dtype.kind == "b":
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
    pack: Annotated[bool, typer.Option("--pack", help="Write 6 bytes a bit, not 3.2 kB.")] = False,
    packed_only: Annotated[
        bool, typer.Option("--packed-only", help="Refuse other files, whose bits may be forged.")
    ] = False,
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
        load: Any = partial(fhe.load, expected=fhe.Packed) if packed_only else load_array
        values: list[Any] = [
            parse_number(each.removeprefix(_PLAIN), f"Input {number}")
            if each.startswith(_PLAIN)
            else load(Path(each))
            for number, each in enumerate(inputs, 1)
        ]
        key = fhe.load(cloud, fhe.CloudKey)
        for name, value in zip(inputs, values, strict=True):  # so that the error names the file
            if getattr(value, "key_id", None) not in (None, key.key_id):
                raise fhe.KeyMismatchError(
                    f"{name!r} belongs to another key ({value.key_id}) than {str(cloud)!r} "
                    f"({key.key_id}). Encrypt it again for that key."
                )
        evaluator = fhe.Evaluator(key, devices)
        values = [
            evaluator.unpack(each) if isinstance(each, fhe.Packed) else each for each in values
        ]
        results = [
            evaluator.pack(each) if pack else each for each in evaluator.run(loaded, *values)
        ]
        save_together(dict(zip(outputs, results, strict=True)))
        if any(each < 0 if isinstance(each, int) else each.dtype.kind == "i" for each in values):
            warn("An input has a sign, but outputs record none. Decrypt signed ones with --signed.")


@app.command(cls=TakesNegativeNumbers)
def decrypt(
    file: Path,
    secret: SecretPath = _SECRET,
    as_hex: Annotated[bool, typer.Option("--hex", help="Print hex, not decimal.")] = False,
    signed: Annotated[bool, typer.Option("--signed", help="Read the top bit as a sign.")] = False,
    flags: Annotated[bool, typer.Option("--flags", help="Take each bit as a value.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npy or .csv file to write.")
    ] = None,
) -> None:
    """Print a file's values, one to a line, or save them. Bits on the last axis are one value."""
    with reporting():
        from inspan import fhe
        from inspan.fhe.io.atomic import write_to_path

        suffix = output.suffix.lower() if output else None
        if suffix not in (None, ".npy", ".csv"):
            raise typer.BadParameter("Expected an --output that ends in .npy or .csv.")
        if as_hex and suffix == ".npy":
            raise typer.BadParameter("--hex is for text, but a .npy file holds numbers.")
        if flags and (as_hex or signed):
            raise typer.BadParameter("--flags gives 0 or 1, so it takes no --hex or --signed.")
        if output:
            check_distinct([output], kept=[file])
            check_output(output)
        plain = fhe.load(secret, fhe.SecretKey).decrypt(load_array(file))
        if flags and plain.dtype.kind != "b":
            raise typer.BadParameter(f"--flags is for bits, but this file holds {plain.dtype}.")
        if not output:
            for line in plaintext.as_text(plain, as_hex, signed, flags).flat:
                print(line)
            return
        content = (
            plaintext.as_npy(plain, signed)
            if suffix == ".npy"
            else plaintext.as_csv(plaintext.as_text(plain, as_hex, signed, flags))
        )
        write_to_path(output, content, private=True, overwrite=True)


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
            if isinstance(found, fhe.EncryptedBits | fhe.EncryptedIntegers | fhe.Packed):
                facts |= {"type": found.dtype, "shape": list(found.shape)}
        for name, value in facts.items():
            print(f"{name}: {value}")


def _listed(widths: tuple[int, ...]) -> str:
    return ", ".join(map(str, widths))

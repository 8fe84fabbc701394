"""The `inspan` command."""

from typing import Annotated

import typer

from inspan import __version__
from inspan.cli import fhe
from inspan.cli.doctor import doctor

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(doctor)
app.add_typer(fhe.app, name="fhe")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"inspan {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    """Inspan puts heavy numerical work on every device you have."""

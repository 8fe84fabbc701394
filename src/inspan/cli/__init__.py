"""The `inspan` command."""

import typer

from inspan.cli import fhe
from inspan.cli.doctor import doctor

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(doctor)
app.add_typer(fhe.app, name="fhe")


@app.callback()
def main() -> None:
    """Inspan puts heavy numerical work on every device you have."""

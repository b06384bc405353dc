"""covey policy."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import Json, show

app = typer.Typer(help="Bring your own policy.", no_args_is_help=True)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    hz: Annotated[float, typer.Option(help="The policy's control rate.")] = 50.0,
    as_json: Json = False,
) -> None:
    """Make a perceptron in ONNX trainable, with its normaliser."""
    from covey.core.onnx_import import import_policy

    imported = import_policy(file, out, hz)
    if as_json:
        print(imported.model_dump_json())
        return
    error = f"{imported.max_error:.1e}, against onnxruntime on the original"
    show(
        [("Network", imported.architecture), ("Largest error", error), ("Policy", imported.policy)]
    )

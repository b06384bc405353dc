"""covey redact, and covey models."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Json
from covey.cli.shared.output import emit, print_json, progress_bars, table, warn
from covey.core.errors import InputError

MAX_LINE_BYTES = 2**20

models_app = typer.Typer()

Models = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The models' folder; else COVEY_MODELS, else your cache."),
]


def redact(
    file: Annotated[Path | None, typer.Argument(help="A video, a picture or a recording.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new .mp4, picture, or .txt for what is said."),
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Scrub standard input instead, line for line.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Keep only the words of a fixed vocabulary.")
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LAYER", help="Leave faces or text visible. Else all layers must run."
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER", help="Fail even if --without names this layer."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1, max=256)] = min(os.cpu_count() or 1, 8),
    models: Models = None,
    as_json: Json = False,
) -> None:
    """Cover people in a video or a picture, turn speech into scrubbed text, or scrub text."""
    if text:
        if file or out or as_json or require or without:
            raise typer.BadParameter(
                "it reads standard input and writes lines; give no FILE, --out, layer or --json"
            )
        _scrub_lines(models, strict)
        return
    if not file or not out:
        raise typer.BadParameter("give FILE and --out FILE, or --text")
    from covey.privacy.redaction.files import redact

    with progress_bars() as progress:
        result = redact(
            file,
            out,
            models=models,
            require=require or (),
            without=without or (),
            strict=strict,
            threads=threads,
            progress=progress,
        )
    layers = ", ".join(result.layers)
    if result.missing:
        warn(f"{' and '.join(result.missing)} may be visible, since only {layers} ran")
    masked = (
        f"{result.masked_share:.0%} of {result.frames} frame(s) masked; " if result.frames else ""
    )
    emit(as_json, result, f"{out}: {masked}layers: {layers}")


@models_app.command()
def fetch(models: Models = None, as_json: Json = False) -> None:
    """Download the pinned models from the Hugging Face hub, and check them."""
    from covey.privacy.redaction.install import fetch_all

    with progress_bars() as progress:
        installed, warnings = fetch_all(models, progress)
    warn(*warnings)
    if as_json:
        sums = {model.name: model.sha256 for model in installed}
        print_json({"models": sums, "warnings": warnings})
    else:
        rows = [(model.name, model.sha256[:16], model.folder) for model in installed]
        table(("Model", "SHA-256", "Folder"), rows)


def _scrub_lines(models: Path | None, strict: bool) -> None:
    from covey.privacy.redaction.text import Scrubber

    scrubber = Scrubber(models, strict=strict)
    for number, data in enumerate(iter(lambda: sys.stdin.buffer.readline(MAX_LINE_BYTES), b""), 1):
        where = f"standard input, line {number}"
        if len(data) == MAX_LINE_BYTES and not data.endswith(b"\n"):
            raise InputError(f"{where}: longer than {MAX_LINE_BYTES:,} bytes; break it up")
        try:
            line = data.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            line = None
        if line is None or "\0" in line:  # UTF-16 decodes too, and no layer can read its words
            raise InputError(f"{where}: not UTF-8; convert the text")
        sys.stdout.buffer.write(scrubber.scrub(line).encode() + b"\n")
        sys.stdout.buffer.flush()

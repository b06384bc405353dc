"""Find and fetch the redaction models. Only `fetch` uses the network."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from covey.core.errors import InputError, RefusedError
from covey.core.system.files import file_sha256, make_folder, move
from covey.core.system.temporary import temporary_folder


class MissingModelError(InputError):
    pass


@dataclass(frozen=True, kw_only=True)
class RedactionModel:
    name: str  # of its folder
    repository: str  # on the Hugging Face hub
    revision: str
    files: Mapping[str, str]  # to download, each with its SHA-256
    prepare: Callable[[Mapping[str, Path], Path], None]  # fills the folder from those files
    main: str  # the file in that folder by which a manifest names the model


@dataclass(frozen=True)
class Installed:
    name: str
    folder: Path
    sha256: str  # of its main file


def models_folder(models: Path | None = None) -> Path:
    return models or Path(os.environ.get("COVEY_MODELS") or user_cache_path("covey") / "models")


def locate(name: str, main: str, models: Path | None = None) -> Installed:
    if not (path := models_folder(models) / name / main).is_file():
        raise MissingModelError(
            f"{path}: missing; run `covey models fetch`, save it there yourself, "
            "or name a folder with --models"
        )
    return Installed(name, path.parent, file_sha256(path))


def fetch(model: RedactionModel, models: Path | None = None) -> Installed:
    """The folder appears whole or not at all."""
    from huggingface_hub import hf_hub_download

    if not (folder := models_folder(models) / model.name).joinpath(model.main).is_file():
        files = {}
        for name, expected in model.files.items():
            try:
                files[name] = Path(hf_hub_download(model.repository, name, revision=model.revision))
            except Exception as error:  # the hub client's errors share no base class
                cause = str(error).strip().partition("\n")[0]
                raise MissingModelError(
                    f"{model.repository}: cannot get {name} ({cause})"
                ) from None
            if (actual := file_sha256(files[name])) != expected:
                raise RefusedError(f"{files[name]}: its SHA-256 is {actual}, not {expected}")
        make_folder(folder.parent)
        with temporary_folder(folder.parent) as scratch:
            (prepared := scratch / model.name).mkdir()
            model.prepare(files, prepared)
            shutil.rmtree(folder, ignore_errors=True)
            move(prepared, folder)
    return locate(model.name, model.main, models)

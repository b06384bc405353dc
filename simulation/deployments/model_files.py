"""Copy an MJCF or URDF with the files that it names, so that the copy stands alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from covey.core.errors import InputError
from covey.core.system.files import read_limited, write_atomically
from covey.simulation.described.assembly import MAX_MODEL_BYTES
from covey.simulation.described.packing import MAX_BYTES, SUFFIXES

_FOLDER_KEYS = "assetdir", "meshdir", "texturedir"


def copy_model(model: Path, folder: Path) -> str:
    """Returns the model's path in `folder`. The files keep their places beside each other."""
    model = _normal(model)
    elements = _elements(model)
    is_urdf = elements[0][0] == "robot"
    files = {model, *(_urdf_meshes(model, elements) if is_urdf else _mjcf_files(model))}
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(
            f"{model}: with its meshes it has {size:,} bytes; use {MAX_BYTES:,} or less"
        )
    root = Path(os.path.commonpath([file.parent for file in files]))
    copies = {file: file.relative_to(root) for file in files}
    copies[model] = copies[model].with_suffix(".urdf" if is_urdf else ".xml")  # all MuJoCo opens
    for file, copy in copies.items():
        write_atomically(folder / copy, file.read_bytes())
    return copies[model].as_posix()


def _elements(path: Path) -> list[tuple[str, dict[str, str]]]:
    """The tag and the attributes of each element, the root first."""
    try:
        root = ElementTree.fromstring(read_limited(path, MAX_MODEL_BYTES).lstrip())
    except (ElementTree.ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise InputError(f"{path}: not XML ({error}); give an MJCF or a URDF") from None
    return [(element.tag, element.attrib) for element in root.iter()]


def _mjcf_files(model: Path) -> set[Path]:
    """MuJoCo looks beside the model, and beside the included file that names another."""
    documents, waiting = dict[Path, list[tuple[str, dict[str, str]]]](), [model]
    while waiting:
        if (document := waiting.pop()) not in documents:
            documents[document] = _elements(document)
            for tag, attributes in documents[document]:
                if tag in ("include", "model") and "file" in attributes:
                    waiting += _existing(document, attributes["file"], [model.parent], [""])
    folders = [""] + [
        attributes[key]
        for elements in documents.values()
        for tag, attributes in elements
        for key in _FOLDER_KEYS
        if tag == "compiler" and key in attributes
    ]
    files, roots = set(documents), [document.parent for document in documents]
    for document, elements in documents.items():
        for _, attributes in elements:
            for name in (value for key, value in attributes.items() if key.startswith("file")):
                files.update(_existing(document, name, roots, folders))
    return files


def _existing(document: Path, name: str, roots: list[Path], folders: list[str]) -> list[Path]:
    """The files that a name may mean. If there is none, MuJoCo will say so."""
    paths = []
    for folder in folders:
        for relative in dict.fromkeys([name.replace("\\", "/"), Path(name).name]):  # for strippath
            path = Path(folder, relative)
            if path.is_absolute() and path.is_file():
                raise InputError(f"{document}: {path} would not move with a copy; make it relative")
            candidates = (root / path for root in {*roots, document.parent})
            if files := [_normal(file) for file in candidates if file.is_file()]:
                paths += files
                break
    return paths


def _urdf_meshes(model: Path, elements: list[tuple[str, dict[str, str]]]) -> Iterator[Path]:
    """A mesh is named by its ROS package, so look for the end of its path around the model."""
    roots = [model.parent / fields["meshdir"] for _, fields in elements if "meshdir" in fields]
    roots += [model.parent, *model.parent.parents[:2]]
    for tag, attributes in elements:
        name = Path(attributes.get("filename", "").rpartition("://")[2])
        if tag == "mesh" and name.suffix.lower() in SUFFIXES:
            endings = (Path(*name.parts[start:]) for start in range(len(name.parts)))
            paths = (root / end for end in endings if not end.is_absolute() for root in roots)
            if path := next(filter(Path.is_file, paths), None):
                yield _normal(path)
            elif name.is_absolute() and name.is_file():
                raise InputError(f"{model}: {name} would not move with a copy; make it relative")


def _normal(path: Path) -> Path:
    """Without `..`, but with its links, whose names the model uses."""
    return Path(os.path.abspath(path))  # noqa: PTH100

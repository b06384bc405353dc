"""The picture models, each pinned to one file of its makers."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from covey.privacy.redaction.models import RedactionModel

FILE = "model.onnx"


def _export(files: Mapping[str, Path], folder: Path) -> None:
    from covey.privacy.redaction.vision.detr import export

    export(files["model.safetensors"], folder / FILE)


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    (file,) = files.values()
    shutil.copyfile(file, folder / FILE)


PEOPLE = RedactionModel(
    name="detr-resnet-50",
    repository="facebook/detr-resnet-50",
    revision="1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    files={"model.safetensors": "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"},
    prepare=_export,
    main=FILE,
)
FACES = RedactionModel(
    name="yunet",
    repository="opencv/face_detection_yunet",
    revision="3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    files={
        "face_detection_yunet_2023mar.onnx": (
            "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
        )
    },
    prepare=_copy,
    main=FILE,
)
TEXT = RedactionModel(
    name="pp-ocrv6-small-det",
    repository="PaddlePaddle/PP-OCRv6_small_det_onnx",
    revision="28fe5895c24fd108c19eb3e8479f4ab385fbfc62",
    files={"inference.onnx": "d73e0058b7a8086bbd57f3d10b8bcd4ff95363f67e06e2762b5e814fe9c9410e"},
    prepare=_copy,
    main=FILE,
)

LAYERS = {"people": PEOPLE, "faces": FACES, "text": TEXT}

"""Presidio, with a BERT model as its recogniser of people, places and organisations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from presidio_analyzer import AnalyzerEngine, EntityRecognizer, RecognizerRegistry, RecognizerResult
from presidio_analyzer import predefined_recognizers as stock
from presidio_analyzer.nlp_engine import NoOpNlpEngine
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from covey.core.errors import InputError
from covey.core.inference.session import session_options
from covey.privacy.redaction.language.vocabulary import built_in

# Presidio's patterns take quadratic time, and one that times out is skipped. So text goes in parts.
_WINDOW, _OVERLAP = 600, 100
# The model's label, Presidio's entity, and the probability above which a word goes. The second
# is for the robot's vocabulary: trained on news, the model takes "go to dock" for a company.
_ENTITIES = (
    ("PER", "PERSON", (0.1, 0.6)),
    ("LOC", "LOCATION", (0.3, 0.8)),
    ("ORG", "ORGANIZATION", (0.5, 1.0)),
)


class Analyzer:
    def __init__(self, folder: Path) -> None:
        recognizers = [
            _Names(folder),
            stock.CreditCardRecognizer(),
            stock.EmailRecognizer(),
            stock.IbanRecognizer(),
            stock.IpRecognizer(),
            stock.MacAddressRecognizer(),
            stock.PhoneRecognizer(),
            stock.UrlRecognizer(),
        ]
        # Any other engine downloads a spaCy model.
        engine = NoOpNlpEngine(models=[{"lang_code": "en", "model_name": "none"}])
        self._engine = AnalyzerEngine(RecognizerRegistry(recognizers), engine)

    def find(self, line: str) -> Iterator[tuple[int, int]]:
        line = line.encode(errors="replace").decode()  # lone surrogates, at the same offsets
        for offset in range(0, max(len(line) - _OVERLAP, 1), _WINDOW - _OVERLAP):
            for entity in self._engine.analyze(line[offset : offset + _WINDOW], "en"):
                yield offset + entity.start, offset + entity.end


class _Names(EntityRecognizer):
    def __init__(self, folder: Path) -> None:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            self._columns = {
                label: [config["label2id"][f"{place}-{label}"] for place in "BI"]
                for label, _, _ in _ENTITIES
            }
            self._tokenizer = BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=True)
            self._tokenizer.enable_truncation(config["max_position_embeddings"], stride=32)
            self._session = onnxruntime.InferenceSession(
                folder / "model.onnx", session_options(), ["CPUExecutionProvider"]
            )
        except Exception as error:  # the errors of the native parts share no base class
            raise InputError(
                f"{folder}: damaged ({error}); delete it and run `covey models fetch`"
            ) from None
        super().__init__([entity for _, entity, _ in _ENTITIES], name="names")

    def load(self) -> None:
        """The constructor has done it."""

    def analyze(
        self, text: str, entities: list[str], nlp_artifacts: Any = None
    ) -> list[RecognizerResult]:
        first, known, results = self._tokenizer.encode(text), built_in().everything, []
        for part in first, *first.overflowing:
            (chances,) = self._session.run(None, {"ids": np.array(part.ids, np.int64)})
            # The model was trained on the first piece of each word only.
            heads = [i for i, token in enumerate(part.tokens[:-1]) if i and token[:2] != "##"]
            for label, entity, (least, least_if_known) in _ENTITIES:
                scores = chances[:, self._columns[label]].sum(axis=1).clip(max=1)
                results += [
                    RecognizerResult(entity, *part.offsets[index], float(scores[index]))
                    for index in heads
                    if scores[index] > (least_if_known if part.tokens[index] in known else least)
                ]
        return results

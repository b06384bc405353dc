"""Convert Whisper from safetensors to CTranslate2 with 8-bit weights."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec
from safetensors.numpy import load_file

from covey.core.values import Array


def convert(files: Mapping[str, Path], folder: Path) -> None:
    config, generation, tokenizer = (
        json.loads(files[f"{name}.json"].read_bytes())
        for name in ("config", "generation_config", "tokenizer")
    )
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _fill(spec, load_file(files["model.safetensors"]))
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    spec.register_vocabulary(sorted(ids, key=ids.get))
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.alignment_heads = generation["alignment_heads"]
    spec.config.lang_ids = sorted(generation["lang_to_id"].values())
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(folder))
    for name in "tokenizer.json", "preprocessor_config.json":
        shutil.copyfile(files[name], folder / name)


def _fill(spec: Any, weights: Mapping[str, Array]) -> None:
    def linear(target: Any, *names: str) -> None:
        """Several projections are stacked into one. Those of keys have no bias."""
        parts = [weights[f"{name}.weight"] for name in names]
        target.weight = np.concatenate(parts)
        absent = np.zeros(len(parts[0]), np.float32)
        target.bias = np.concatenate([weights.get(f"{name}.bias", absent) for name in names])

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def attention(target: Any, name: str, *stacks: str) -> None:
        for projection, stack in zip(target.linear, stacks, strict=False):
            linear(projection, *(f"{name}.{letter}_proj" for letter in stack))
        linear(target.linear[-1], f"{name}.out_proj")
        norm(target.layer_norm, f"{name}_layer_norm")

    for half, stem in (spec.encoder, "model.encoder"), (spec.decoder, "model.decoder"):
        half.position_encodings.encodings = weights[f"{stem}.embed_positions.weight"]
        norm(half.layer_norm, f"{stem}.layer_norm")
        for index, layer in enumerate(half.layer):
            name = f"{stem}.layers.{index}"
            attention(layer.self_attention, f"{name}.self_attn", "qkv")
            if half is spec.decoder:
                attention(layer.attention, f"{name}.encoder_attn", "q", "kv")
            linear(layer.ffn.linear_0, f"{name}.fc1")
            linear(layer.ffn.linear_1, f"{name}.fc2")
            norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
    linear(spec.encoder.conv1, "model.encoder.conv1")
    linear(spec.encoder.conv2, "model.encoder.conv2")
    tied = weights["model.decoder.embed_tokens.weight"]
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = tied

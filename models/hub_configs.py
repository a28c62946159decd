"""Between Hugging Face's `config.json` and the configs of our models."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from autopar.errors import AutoparError
from autopar.models.config_checks import parse_options
from autopar.models.gpt2.model import GPT2Config
from autopar.models.llama.config import LlamaConfig

DecoderConfig = LlamaConfig | GPT2Config

# Each key that we read, with the value that transformers takes in its absence.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
_GPT2: dict[str, Any] = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "layer_norm_epsilon": 1e-5,
    "initializer_range": 0.02,
}
# Keys that change what a model computes, with the values that our models implement.
_ANY_FEATURES: dict[str, list[Any]] = {"quantization_config": [None], "auto_map": [None]}
_LLAMA_FEATURES: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "attention_dropout": [0, None],
    "sliding_window": [None],
    "num_local_experts": [None, 0],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1, None],
}
_GPT2_FEATURES: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
    "pruned_heads": [{}],
}


def from_published(published: Mapping[str, Any]) -> DecoderConfig:
    kind = published.get("model_type")
    _check_features({"model_type": kind}, {"model_type": ["llama", "mistral", "gpt2"]})
    _check_features(published, _ANY_FEATURES)
    if kind == "gpt2":
        gpt2 = _parsed(GPT2Config, _GPT2, published)
        _check_features(published, {**_GPT2_FEATURES, "n_inner": [None, 4 * gpt2.n_embd]})
        return gpt2
    values = {**(_MISTRAL if kind == "mistral" else {}), **published, **_rope(published)}
    llama = _parsed(LlamaConfig, _LLAMA, values)
    _check_features(values, {**_LLAMA_FEATURES, "head_dim": [None, llama.head_dim]})
    return llama


def to_published(config: DecoderConfig) -> dict[str, Any]:
    if isinstance(config, GPT2Config):
        kind, architecture, keys = "gpt2", "GPT2LMHeadModel", _GPT2
    elif config.num_local_experts:
        raise AutoparError(
            "A Llama with experts cannot be exported: no model of transformers drops tokens as "
            "it does. Keep its checkpoints."
        )
    else:
        kind, architecture, keys = "llama", "LlamaForCausalLM", _LLAMA
    values = {k: v for k, v in dataclasses.asdict(config).items() if k in keys and v is not None}
    if "rope_scaling" in values:
        values["rope_scaling"]["rope_type"] = "llama3"
    # Without these, transformers would take the ids of another vocabulary.
    no_tokens = {"bos_token_id": None, "eos_token_id": None}
    return {"model_type": kind, "architectures": [architecture], **values, **no_tokens}


def _rope(published: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5 of transformers moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    key = "rope_scaling" if published.get("rope_scaling") else "rope_parameters"
    rope = published.get(key) or {}
    if not isinstance(rope, dict):
        raise AutoparError(f"{key} is {json.dumps(rope):.80}. Give an object.")
    label, kind = f"{key}.rope_type", rope.get("rope_type", rope.get("type", "default"))
    _check_features({label: kind}, {label: ["default", "llama3"]})
    moved = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    return {**moved, "rope_scaling": rope if kind == "llama3" else None}


def _check_features(values: Mapping[str, Any], implemented: Mapping[str, list[Any]]) -> None:
    for key, choices in implemented.items():
        if key in values and values[key] not in choices:
            raise AutoparError(
                f"{key} is {json.dumps(values[key]):.80}, which autopar's models do not implement. "
                f"They have {' or '.join(map(json.dumps, choices))}. For another model, write it "
                "in Flax and use Trainer.load_weights."
            )


def _parsed(kind: Any, defaults: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    return parse_options(kind, {key: values.get(key, default) for key, default in defaults.items()})

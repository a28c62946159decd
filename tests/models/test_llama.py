import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from autopar.errors import AutoparError
from autopar.models import Llama, LlamaConfig

CONFIG = LlamaConfig(
    vocab_size=24,
    hidden_size=16,
    intermediate_size=20,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.3,
    rope_theta=100.0,
)
IDS = np.random.default_rng(0).integers(24, size=(2, 6))


def build(**changes):
    config = dataclasses.replace(CONFIG, **changes)
    return nnx.jit(lambda: Llama(config, rngs=nnx.Rngs(0)))()


@nnx.jit
def forward(model):
    return model(IDS)


def numpy_llama(model, ids):
    """One row in float64, a head at a time, with rotation as complex multiplication."""
    state = nnx.to_flat_state(nnx.state(model, nnx.Param))
    w = {".".join(map(str, path[:-1])): np.asarray(v[...], np.float64) for path, v in state}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    def turn(x):
        z = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(np.arange(6), [1, 100**-0.5]))
        return np.hstack([z.real, z.imag])

    x = w["embed_tokens"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ w[f"{layer}.self_attn.{n}_proj"]).reshape(6, -1, 4) for n in "qkv")
        heads = []
        for head in range(4):
            scores = np.tril(np.exp(turn(q[:, head]) @ turn(k[:, head // 2]).T / 2))
            heads.append(scores / scores.sum(-1, keepdims=True) @ v[:, head // 2])
        x = x + np.hstack(heads) @ w[f"{layer}.self_attn.o_proj"]
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = h @ w[f"{layer}.mlp.gate_proj"], h @ w[f"{layer}.mlp.up_proj"]
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"]
    return norm(x, "norm") @ w.get("lm_head", w["embed_tokens"].T)


@pytest.fixture(scope="module")
def untied():
    return build()


def test_logits_match_numpy(untied):
    np.testing.assert_allclose(forward(untied)[1], numpy_llama(untied, IDS[1]), atol=2e-5)


@pytest.mark.slow
def test_a_tied_head_is_the_embedding():
    tied = build(tie_word_embeddings=True)
    assert not hasattr(tied, "lm_head")
    np.testing.assert_allclose(forward(tied)[0], numpy_llama(tied, IDS[0]), atol=2e-5)


def test_scanned_layers_drop_out_in_training_and_otherwise_equal_unrolled_ones(untied):
    scanned = build(scan_layers=True, dropout=0.5)
    assert scanned.layers.mlp.up_proj.kernel.shape == (2, 16, 20)
    assert not np.allclose(forward(scanned), forward(scanned), atol=1e-2)
    scanned.eval()
    np.testing.assert_allclose(forward(scanned), forward(untied), atol=2e-5)


def test_llama_2_7b_has_its_published_size():
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        scan_layers=True,
    )
    shapes = jax.eval_shape(lambda: nnx.state(Llama(config, rngs=nnx.Rngs(0))))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 6_738_415_616


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": 3}, "hidden_size is 16.*multiple of num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_attention_heads": 16}, "Make it even"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_local_experts": 1}, "Each token visits 2 experts"),
        ({"dropout": 1.0}, "dropout is 1.0"),
    ],
)
def test_impossible_sizes_are_refused(changes, message):
    with pytest.raises(AutoparError, match=message):
        dataclasses.replace(CONFIG, **changes)

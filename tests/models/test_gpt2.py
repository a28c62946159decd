import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from autopar.errors import AutoparError
from autopar.models import GPT2, GPT2Config

CONFIG = GPT2Config(vocab_size=23, n_positions=8, n_embd=8, n_layer=1, n_head=2, dropout=0.5)
IDS = np.random.default_rng(0).integers(23, size=(2, 6))


def shapes(config, ids=IDS):
    return jax.eval_shape(GPT2(config).init, jax.random.key(0), ids)


@pytest.fixture(scope="module")
def variables():
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda s: rng.normal(0, 0.5, s.shape).astype(s.dtype), shapes(CONFIG))


def numpy_gpt2(params, ids):
    w = {path: value.astype(np.float64) for path, value in flatten_dict(params, sep=".").items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.scale"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]

    x = w["wte.embedding"][ids] + w["wpe.embedding"][:6]
    q, k, v = dense(norm(x, "h_0.ln_1"), "h_0.attn.c_attn").reshape(6, 3, 2, 4).swapaxes(0, 1)
    scores = [np.tril(np.exp(q[:, head] @ k[:, head].T / 2)) for head in range(2)]
    heads = [s / s.sum(-1, keepdims=True) @ v[:, head] for head, s in enumerate(scores)]
    x = x + dense(np.hstack(heads), "h_0.attn.c_proj")
    h = dense(norm(x, "h_0.ln_2"), "h_0.mlp.c_fc")
    h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
    return norm(x + dense(h, "h_0.mlp.c_proj"), "ln_f") @ w["wte.embedding"].T


def test_logits_match_numpy(variables):
    logits = jax.jit(GPT2(CONFIG).apply)(variables, IDS)
    np.testing.assert_allclose(logits[1], numpy_gpt2(variables["params"], IDS[1]), atol=2e-5)


def test_dropout_acts_in_training(variables):
    run = jax.jit(lambda key: GPT2(CONFIG).apply(variables, IDS, True, rngs={"dropout": key}))
    assert not np.allclose(run(jax.random.key(0)), run(jax.random.key(1)), atol=1e-2)


def test_the_default_has_its_published_size():
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes(GPT2Config()))) == 124_439_808


def test_rows_longer_than_the_position_table_are_refused():
    with pytest.raises(AutoparError, match=r"6 tokens.*n_positions=4"):
        shapes(dataclasses.replace(CONFIG, n_positions=4))

"""An expert's tensor-parallel plan for the Llama."""

from typing import Any

import autopar as ap
from autopar.models.llama.config import LlamaConfig

_LAYER = r"layers(\.\d+)?"  # unrolled or scanned


def llama_plan(config: LlamaConfig, *, sequence_parallel: bool = False) -> dict[str, Any]:
    """A `parallelize_plan` for `mp_config` that splits heads, MLP features and the vocabulary.

    With `sequence_parallel`, the residual stream and the norms are split along the sequence.
    """
    plan: dict[str, Any] = {
        "embed_tokens": ap.RowWiseParallel(),
        rf"{_LAYER}\.self_attn\.[qkv]_proj": ap.ColWiseParallel(),
        rf"{_LAYER}\.self_attn\.o_proj": ap.RowWiseParallel(),
        rf"{_LAYER}\.mlp\.(gate|up)_proj": ap.ColWiseParallel(),
        rf"{_LAYER}\.mlp\.down_proj": ap.RowWiseParallel(),
    }
    if not config.tie_word_embeddings:
        plan["lm_head"] = ap.ColWiseParallel()
    if sequence_parallel:
        plan[rf"{_LAYER}\.(input|post_attention)_layernorm|norm"] = ap.SequenceParallelEnable()
        plan[rf"{_LAYER}\.(self_attn|mlp)"] = ap.SequenceParallelBegin()
    return plan

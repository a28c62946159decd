"""The sizes and options of a Llama."""

import dataclasses

from autopar.errors import AutoparError
from autopar.models.config_checks import check_multiple, check_positive, check_rate
from autopar.models.llama.rotary import RopeScaling

EXPERTS_PER_TOKEN = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """Named as in Hugging Face's `config.json`. The defaults make a tiny byte-level model."""

    vocab_size: int = 256
    hidden_size: int = 128
    intermediate_size: int = 384
    num_hidden_layers: int = 2
    num_attention_heads: int = 8
    num_key_value_heads: int | None = None  # None: as many as the attention heads
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    dropout: float = 0.0  # on each branch, before it joins the residual stream
    scan_layers: bool = False  # one `layers` module with stacked weights, in place of `layers.N`
    num_local_experts: int = 0  # if set, each MLP is a top-2 mixture of this many
    expert_capacity_factor: float = 1.25  # an expert's room, over its even share of a sequence
    router_aux_loss_coef: float = 0.01  # the weight of the load-balancing loss

    def __post_init__(self) -> None:
        check_positive(self, "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
        check_positive(self, "num_attention_heads", "rms_norm_eps", "rope_theta")
        check_positive(self, "expert_capacity_factor")
        check_rate(self, "dropout")
        check_rate(self, "router_aux_loss_coef")
        check_multiple(self, "hidden_size", "num_attention_heads")
        if self.num_key_value_heads is not None:
            check_positive(self, "num_key_value_heads")
            check_multiple(self, "num_attention_heads", "num_key_value_heads")
        if self.num_local_experts and self.num_local_experts < EXPERTS_PER_TOKEN:
            raise AutoparError(
                f"LlamaConfig.num_local_experts is {self.num_local_experts}. Each token visits "
                f"{EXPERTS_PER_TOKEN} experts, so give at least that many, or 0 for a plain MLP."
            )
        if self.head_dim % 2:
            raise AutoparError(
                f"LlamaConfig: hidden_size / num_attention_heads is {self.head_dim}. "
                "Make it even: rotary embeddings turn pairs of features."
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

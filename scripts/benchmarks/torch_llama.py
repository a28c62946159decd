"""The workloads' Llama in eager PyTorch, and its step under DDP, FSDP2 and tensor parallelism."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn import functional

from benchmarks.workloads import Workload


class Attention(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, self.head_dim = workload.width, workload.config.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        exponents = torch.arange(0, self.head_dim, 2) / self.head_dim
        angles = torch.arange(workload.seq)[:, None] * workload.config.rope_theta**-exponents
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.rotate(q), self.rotate(k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(workload.width, workload.mlp, bias=False)
        self.up_proj = nn.Linear(workload.width, workload.mlp, bias=False)
        self.down_proj = nn.Linear(workload.mlp, workload.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(workload.width, workload.config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(workload.width, workload.config.rms_norm_eps)
        self.self_attn, self.mlp = Attention(workload), MLP(workload)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, workload: Workload, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        config = workload.config
        self.embed_tokens = nn.Embedding(workload.vocab, workload.width)
        self.layers = nn.Sequential(*(Layer(workload) for _ in range(config.num_hidden_layers)))
        self.norm = nn.RMSNorm(workload.width, config.rms_norm_eps)
        self.lm_head = nn.Linear(workload.width, workload.vocab, bias=False)
        state = {}
        for path, value in weights.items():
            module, _, kind = path.rpartition(".")
            state[f"{module}.weight"] = torch.from_numpy(value.T if kind == "kernel" else value)
        self.load_state_dict(state)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.norm(self.layers(self.embed_tokens(ids))))


def _ddp(model: Llama, mesh: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def _fsdp2(model: Llama, mesh: Any) -> nn.Module:
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


def _tensor_parallel(model: Llama, mesh: Any) -> nn.Module:
    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    # Converting a block's input once gives it one all-reduce backward, not one per projection.
    once = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
    plan = {
        "embed_tokens": rows(input_layouts=Replicate()),
        "layers.*.self_attn": once,
        "layers.*.self_attn.[qkv]_proj": columns(),
        "layers.*.self_attn.o_proj": rows(),
        "layers.*.mlp": once,
        "layers.*.mlp.gate_proj": columns(),
        "layers.*.mlp.up_proj": columns(),
        "layers.*.mlp.down_proj": rows(),
        "lm_head": columns(output_layouts=Shard(-1), use_local_output=False),
    }
    return parallel.parallelize_module(model, mesh, plan)


LAYOUTS = {"DDP": _ddp, "FSDP2": _fsdp2, "tensor parallel": _tensor_parallel}


def make_step(
    layout: str, workload: Workload, weights: Mapping[str, np.ndarray]
) -> Callable[[], torch.Tensor]:
    """An update on the workload's batch. The mean of its result over the ranks is the loss."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = LAYOUTS[layout](Llama(workload, weights), init_device_mesh("cpu", (size,)))
    splits_vocabulary = LAYOUTS[layout] is _tensor_parallel
    ids, labels = (torch.from_numpy(workload.batch()[key]).long() for key in ("ids", "labels"))
    if not splits_vocabulary:
        ids, labels = ids.chunk(size)[rank], labels.chunk(size)[rank]
    # One fused call cannot mix the two kinds of tensor.
    kinds = [
        [p for p in model.parameters() if isinstance(p, DTensor) == is_] for is_ in (True, False)
    ]
    groups = [{"params": params} for params in kinds if params]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, weight_decay=1e-4, fused=True)

    def step() -> torch.Tensor:
        with parallel.loss_parallel() if splits_vocabulary else contextlib.nullcontext():
            loss = functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return (loss.to_local() if isinstance(loss, DTensor) else loss).detach()

    return step

"""Lets torchtitan 0.4.0, which is written for GPUs and torch 2.15, train on the CPU with torch 2.13.

Import this before torchtitan. Its trainer, model, FSDP, loss, validator and checkpoints all stay the real ones.
"""

import collections
import types

import torch
import torch.distributed.pipelining

for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # imported for experts, and not used here
    vars(torch.distributed.pipelining).setdefault(name, None)
vars(torch.distributed).setdefault("set_timeout", lambda timeout, group: None)

from torchtitan.tools import utils  # noqa: E402


def nothing(*_):
    pass


utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], nothing),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: collections.defaultdict(int),
)

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402


def varlen_attention(query, key, value, cu_seq_q, *_, scale=None, **__):
    """In place of the GPU's kernel: causal attention within each of the sequences that torchtitan has found."""
    sequence = torch.searchsorted(cu_seq_q, torch.arange(len(query)), right=True)
    mask = (sequence[:, None] == sequence).tril()
    heads_first = [tensor.transpose(0, 1).float() for tensor in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale).transpose(0, 1)


def mixed_precision_policy(param_dtype_override_fn, **others):
    return torch.distributed.fsdp.MixedPrecisionPolicy(**others)


def fully_shard(module, *, mesh, dp_mesh_dims=None, **others):
    """torch 2.13 shards plain parameters only over a mesh that has no other axes."""
    torch.distributed.fsdp.fully_shard(module, mesh=mesh["dp_shard"], **others)
    for part in module if isinstance(module, list) else [module]:
        part.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum


attention._varlen_attn = varlen_attention
fsdp.MixedPrecisionPolicy, fsdp.fully_shard = mixed_precision_policy, fully_shard

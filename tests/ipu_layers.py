"""popxl-addons modules for test_ipu_layers.py, with conversions in the style of Graphcore's applications."""

import math
from types import SimpleNamespace

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl import ops
from popxl.utils import to_numpy
from popxl_addons.layers import Linear
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs as leave_shards,
)
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_inputs as enter_shards,
)
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants


def config(seq, heads, head_size, rotary_dim, shards, dtype):
    return SimpleNamespace(seq=seq, heads=heads, size=head_size, rotary_dim=rotary_dim, shards=shards, dtype=dtype)


class Attention(addons.Module):
    """GPT-J's, sharded by heads, with one fused projection."""

    def __init__(self, config):
        super().__init__()
        self.config, hidden = config, config.heads * config.size
        self.own = popxl.gcg().ir.replica_grouping(group_size=1)
        self.fused = Linear(3 * hidden // config.shards, bias=False, replica_grouping=self.own)
        self.output = Linear(hidden, bias=False, replica_grouping=self.own)

    def build(self, x):
        c, everyone = self.config, self.own.transpose()
        parts = ops.split(self.fused(enter_shards(x, group=everyone)), 3, axis=1)
        q, k, v = (part.reshape((-1, c.seq, c.heads // c.shards, c.size)) for part in parts)
        tables = trig_table_constants(c.seq, c.rotary_dim, 10000, c.dtype)
        q, k = (rotary_pos_embed(part, *tables, c.rotary_dim) for part in (q, k))
        scores = q.transpose((0, 2, 1, 3)) @ k.transpose((0, 2, 3, 1)) / math.sqrt(c.size)
        mixed = ops.softmax(scores + np.triu(np.full((c.seq, c.seq), -1e4), 1), -1) @ v.transpose((0, 2, 1, 3))
        return leave_shards(self.output(mixed.transpose((0, 2, 1, 3)).reshape((len(x), -1))), group=everyone)

    @staticmethod
    def hf_mapping(config, variables, hf_model):
        def cut(linear, axis):
            return np.stack(np.split(to_numpy(linear.weight.data.T, config.dtype), config.shards, axis))

        fused = np.concatenate([cut(hf_model.q_proj, 1), cut(hf_model.k_proj, 1), cut(hf_model.v_proj, 1)], -1)
        return {variables.fused.weight: fused, variables.output.weight: cut(hf_model.out_proj, 0)}

    @staticmethod
    def to_hf(config, variables, hf_model):
        assert config.hidden_size == config.n_embd == hf_model.out_proj.in_features
        state = {f"{name}_proj": np.hstack(w) for name, w in zip("qkv", np.split(variables.fused.weight, 3, -1))}  # noqa: B905
        state["out_proj"] = np.vstack(variables.output.weight)
        return {f"{name}.weight": torch.tensor(w.T, dtype=config.torch_dtype) for name, w in state.items()}


class Scaled(addons.Module):
    """A linear layer that stores a third of its weight and its bias less one, with a copy of the weight per shard."""

    def __init__(self, out, shards):
        super().__init__()
        self.product = Linear(out, bias=False, replica_grouping=popxl.gcg().ir.replica_grouping(group_size=1))
        self.out, self.shards = out, shards

    def build(self, x):
        total = leave_shards(self.product(enter_shards(x))) * (3 / self.shards)
        return total + self.add_variable_input("shift", lambda: np.zeros(self.out), x.dtype) + 1


def scaled_from_torch(variables, model, shards, dtype):
    weight = to_numpy(model[0].weight.T / 3, dtype)
    return {variables.product.weight: np.stack([weight] * shards), variables.shift: to_numpy(model[0].bias - 1, dtype)}

"""Dispatch and combine, in place of FlashInfer's. Under that backend every model gives a rank its own tokens."""
# mypy: allow-subclassing-any

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.layers.moe.token_dispatcher.flashinfer import _scattered_source_token_counts
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopKOutputChecker
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from shoal.serving.exchange import Layer


class ShoalDispatcher(StandardDispatcher):
    """A batch that the exchange does not take is gathered on all ranks, as SGLang does for a prefill."""

    def __init__(self, config: Any):
        super().__init__(config)
        self.ranks, self.exchange, self.routing = get_parallel().tp_group, None, None
        dtype = config.params_dtype or torch.get_default_dtype()
        layer = Layer(config.num_experts, config.top_k, config.hidden_size, dtype)
        is_plain = (
            config.num_local_experts * self.ranks.world_size == layer.experts and not config.num_fused_shared_experts
        )
        # These find padding by its place among the gathered rows.
        masks_padding = envs.SGLANG_OPT_MASK_DP_PAD_MOE.get() or envs.SGLANG_HIP_DP_MASK_PAD_TOPK.get()
        if is_plain and not masks_padding and layer.can_cross(self.ranks.world_size):
            self.exchange = self.ranks.shoal.exchange(layer)

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> Any:
        if TopKOutputChecker.format_is_bypassed(topk_output):
            topk_output = topk_output.to_standard()
        expert_ids, weights = topk_output.topk_ids.int(), topk_output.topk_weights
        if (by_replica := get_dp_global_num_tokens()) is None:
            self.tokens = [len(hidden_states)] * self.ranks.world_size
        else:
            self.tokens = _scattered_source_token_counts(by_replica, get_parallel().attn_tp_size)
        if self.exchange and self.exchange.takes(hidden_states, expert_ids, self.tokens):
            *arrived, self.routing = self.exchange.dispatch(hidden_states, expert_ids, weights, self.tokens)
        else:
            arrived, self.routing = (
                self.ranks.all_gatherv([hidden_states, expert_ids, weights], sizes=self.tokens),
                None,
            )
        rows, expert_ids, weights = arrived
        return super().dispatch(rows, StandardTopKOutput(weights, expert_ids, topk_output.router_logits))

    def combine(self, combine_input: Any) -> Tensor:
        if self.exchange and self.routing is not None:
            return self.exchange.combine(combine_input.hidden_states, self.routing)
        return self.ranks.reduce_scatterv(combine_input.hidden_states, sizes=self.tokens)

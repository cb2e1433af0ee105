"""Dispatch and combine, in place of vLLM's default of an all-gather and a reduce-scatter."""
# mypy: allow-subclassing-any

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import MoEPrepareAndFinalizeNaiveDPEPModular
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from shoal.serving.exchange import Exchange, Layer

logger = init_logger("vllm.shoal")
Gathering: Any = MoEPrepareAndFinalizeNaiveDPEPModular


def choose(theirs: Any, moe: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stands around vLLM's choice for a layer. A backend that the user has named stays."""
    chosen = theirs(moe, *arguments, **keywords)
    if type(chosen) is not Gathering:
        return chosen
    group: Any = getattr(get_ep_group().device_communicator, "shoal", None)
    layer = Layer(moe.num_experts, moe.experts_per_token, moe.hidden_dim, moe.in_dtype)
    if obstacle := _obstacle(moe, layer, group):
        logger.info_once("shoal: experts keep vLLM's all-gather, because %s", obstacle)
        return chosen
    logger.info_once("shoal: serving dispatch and combine, on %d ranks", group.size)
    return ShoalPrepareAndFinalize(group.exchange(layer), chosen)


def _obstacle(moe: Any, layer: Layer, group: Any) -> str | None:
    parallel, config = moe.moe_parallel_config, get_current_vllm_config().parallel_config
    if not (group and parallel.use_ep):
        return "expert parallelism is off, or elastic"
    if parallel.pcp_size > 1 or parallel.dp_size * parallel.sp_size != group.size:
        return "several ranks hold the same tokens"
    if moe.num_local_experts * group.size != moe.num_experts or config.expert_placement_strategy != "linear":
        return "the ranks do not hold equal runs of experts"
    if not layer.can_cross(group.size):
        return "there are too many ranks, or a token's length is not aligned"
    if moe.is_lora_enabled or moe.is_fused_shared_expert_requested or moe.require_decomposed_backend:
        return "the layer has LoRA, or shared or constant experts among its own"
    return "micro-batches overlap" if config.use_ubatching else None


class ShoalPrepareAndFinalize(Gathering):
    """A batch that the exchange does not take goes the inherited way."""

    def __init__(self, exchange: Exchange, replaced: Any):
        super().__init__(replaced.is_sequence_parallel, replaced.num_dispatchers())
        self.exchange, self.routing = exchange, None
        self.local = MoEPrepareAndFinalizeNoDPEPModular()  # quantises what has arrived, and sums its experts

    def allocate_fused_expert_output(self, *arguments: Any) -> Tensor | None:
        return super().allocate_fused_expert_output(*arguments) if self.routing is None else None

    def prepare(self, a1: Tensor, topk_weights: Tensor, topk_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        ranks = get_ep_group()
        tokens = ranks.device_communicator.all2all_manager._get_sizes(len(a1), ranks)
        if not self.exchange.takes(a1, topk_ids, tokens):
            self.routing = None
            return super().prepare(a1, topk_weights, topk_ids, *arguments, **keywords)
        rows, expert_ids, weights, self.routing = self.exchange.dispatch(a1, topk_ids, topk_weights, tokens)
        rows, scales, *_ = self.local.prepare(rows, weights, expert_ids, *arguments, **keywords)
        return rows, scales, None, expert_ids, weights

    def finalize(self, output: Tensor, expert_output: Tensor, topk_weights: Tensor, *arguments: Any) -> None:
        if self.routing is None:
            super().finalize(output, expert_output, topk_weights, *arguments)
            return
        is_summed = isinstance(arguments[-1], TopKWeightAndReduceNoOP)  # by the kernel, so nothing is copied
        sums = expert_output if is_summed else output.new_empty(len(topk_weights), output.shape[-1])
        self.local.finalize(sums, expert_output, topk_weights, *arguments)
        output.copy_(self.exchange.combine(sums, self.routing))

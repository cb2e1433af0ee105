"""The plugin inside vLLM's own classes, on its CPU platform and with its GPUs' communicator. Each rank of two runs this."""

from types import SimpleNamespace

import torch
from serving_reference import (
    EPS,
    EXPERTS,
    HIDDEN,
    RANK,
    SIZE,
    TOP_K,
    apply_experts,
    close,
    drawn,
    normed,
    own,
    partial,
    routed,
    same,
    served,
    summed,
)
from shoal.serving.exchange import MAX_TOKENS
from vllm import distributed, ir
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import CompilationConfig, ParallelConfig, PassConfig, VllmConfig, set_current_vllm_config
from vllm.config.utils import Range
from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import fused_allreduce_gemma_rms_norm
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.models.common.ops import fused_allreduce_rms_norm as helpers
from vllm.platforms import current_platform
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.import_utils import resolve_obj_by_qualname

WEIGHT, RESIDUAL = drawn(1, HIDDEN), drawn(2, 7, HIDDEN)


def check_configuration():
    parallel = {"parallel_config": ParallelConfig(tensor_parallel_size=SIZE)}
    refusing = CompilationConfig(pass_config=PassConfig(fuse_allreduce_rms=False))
    assert not VllmConfig(**parallel, compilation_config=refusing).compilation_config.pass_config.fuse_allreduce_rms
    config = VllmConfig(**parallel)
    assert config.compilation_config.pass_config.fuse_allreduce_rms and config.additional_config["shoal"]
    return config


def check_all_reduce():
    with served(plain=1):
        same(distributed.tensor_model_parallel_all_reduce(partial(7)), summed(7))
        same(distributed.tensor_model_parallel_all_reduce(partial(7).long()), summed(7).long())


def check_eager_models():
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemma

    assert gemma.fused_allreduce_gemma_rms_norm.__wrapped__ is fused_allreduce_gemma_rms_norm
    for kind, call, offset in (
        (RMSNorm, helpers.fused_allreduce_rms_norm, 0),
        (GemmaRMSNorm, gemma.fused_allreduce_gemma_rms_norm, 1),
    ):
        norm = kind(HIDDEN, EPS).bfloat16().requires_grad_(False)
        norm.weight.copy_(WEIGHT)
        with served(fused=1):
            out, residual = call(partial(7), RESIDUAL.clone(), norm)
        same(residual, summed(7) + RESIDUAL), close(out, normed(residual, WEIGHT + offset))
        with served(plain=1):  # the weight has another type
            close(call(partial(7), RESIDUAL.clone(), norm.float())[0], out)


def model(x, weight):
    """Has vLLM's three patterns, and one sum that is needed for itself."""

    def reduced(x):
        return torch.ops.vllm.all_reduce(x, group_name=TENSOR_PARALLEL)

    residual = reduced(x)
    first = ir.ops.rms_norm(residual, weight, EPS)
    second, residual = ir.ops.fused_add_rms_norm(reduced(x * 2), residual, weight, EPS)
    third, residual = ir.ops.fused_add_rms_norm(reduced(x * -4), residual, weight.float() + 1.0, EPS)
    kept = reduced(x * 8)
    return first, second, third, ir.ops.fused_add_rms_norm(kept, residual, weight, EPS)[0], kept


def check_compiled_models(config):
    passes = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    passes.configure(config)
    passes.fix_functionalization = lambda graph: None  # which needs vLLM's compiled operators
    options = {current_platform.pass_key: passes}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options=options)
    with pass_context(Range(1, 8192)), ir.enable_torch_wrap(True):
        compiled(partial(7), WEIGHT)
        with served(fused=3, plain=1):
            *outs, kept = compiled(partial(11), WEIGHT)
    same(kept, summed(11) * 8)
    for out, times, offset in zip(outs, (1, 3, -1, 7), (0, 0, 1, 0), strict=True):
        close(out, normed(summed(11) * times, WEIGHT + offset))


def check_experts():
    from vllm.forward_context import DPMetadata, override_forward_context
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

    # The two calls that a large batch takes need NCCL.
    replicas = distributed.get_dp_group()
    replicas.all_gatherv = lambda tensors, **_: [replicas.all_gather(tensor, 0) for tensor in tensors]
    replicas.reduce_scatterv_into_output = lambda x, out, **_: out.copy_(replicas.all_reduce(x).chunk(SIZE)[RANK])

    widths, places = (1, 1, SIZE, SIZE), (0, 0, RANK, RANK)  # tensor, context, data and expert parallelism
    parallel = moe_config.FusedMoEParallelConfig(*widths, *places, 1, True, "allgather_reducescatter", False)
    sizes = EXPERTS, TOP_K, HIDDEN, 128, EXPERTS // SIZE, EXPERTS
    routing, exact = moe_config.RoutingMethodType.Default, moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
    moe = moe_config.FusedMoEConfig(*sizes, MoEActivation.SILU, "cpu", routing, parallel, torch.bfloat16)
    mover = all2all_utils.maybe_make_prepare_finalize(moe, exact, allow_new_interface=True)
    for tokens, calls in ([3, 5], {"dispatch": 1}), ([MAX_TOKENS + 1] * 2, {}), ([0, 2], {"dispatch": 1}):
        x, ids, weights, want = routed(tokens[RANK])
        metadata, output = DPMetadata(torch.tensor(tokens)), torch.empty_like(x)
        context = SimpleNamespace(dp_metadata=metadata)
        with override_forward_context(context), metadata.sp_local_sizes(1), served(**calls):
            rows, _, _, ids, weights = mover.prepare(
                x, weights, ids, EXPERTS, None, False, exact, defer_input_quant=False
            )
            outputs = apply_experts(rows, own(ids), weights)
            mover.finalize(output, outputs, weights, ids, False, TopKWeightAndReduceNoOP())
        same(output, want)


torch.compiler.config.force_disable_caches = True
CpuPlatform.check_and_update_config = lambda *_: None  # which wants a Triton that is built for CPUs
CpuPlatform.get_device_communicator_cls = lambda: (
    "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
)
config = check_configuration()
with set_current_vllm_config(config):
    distributed.init_distributed_environment(SIZE, RANK, "env://", RANK, "gloo")
    distributed.initialize_model_parallel(SIZE)
    TENSOR_PARALLEL = distributed.get_tp_group().unique_name
    check_all_reduce(), check_eager_models(), check_compiled_models(config)
    distributed.destroy_model_parallel()

config = VllmConfig()
config.parallel_config.data_parallel_size, config.parallel_config.data_parallel_rank = SIZE, RANK
config.parallel_config.enable_expert_parallel = True
with set_current_vllm_config(config):
    distributed.initialize_model_parallel(1)
    check_experts()
    distributed.destroy_model_parallel()
distributed.destroy_distributed_environment()

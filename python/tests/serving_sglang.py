"""The plugin inside SGLang's own classes, on the CPU. Each rank of two runs this."""

import json
import tempfile
from pathlib import Path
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
    partial,
    routed,
    same,
    served,
    summed,
)
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention, layernorm
from sglang.srt.layers.layer_boundary.fusions import allreduce as boundary
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.fused_moe_triton import layer
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from shoal.serving.exchange import MAX_TOKENS

WEIGHT, RESIDUAL = drawn(1, HIDDEN), drawn(2, 7, HIDDEN)


def start(**arguments):
    """Sets up a rank as the scheduler does, for a model that has only its configuration."""
    model = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        server = ServerArgs(model_path=folder, device="cpu", tp_size=SIZE, **arguments)
        server.resolve_once()
        runtime_context.publish(server, role="scheduler", ranks=runtime_context.SpawnRanks(RANK))
    parallel_state.init_distributed_environment(SIZE, RANK, "env://", RANK, "gloo")
    parallel_state.initialize_model_parallel()
    dp_attention.initialize_dp_attention(server)
    moe.initialize_moe_config()


def check_all_reduce():
    """With tensors on a GPU, GroupCoordinator.all_reduce ends in one of these methods."""
    group, x = runtime_context.get_parallel().tp_group, partial(7)
    with served(plain=3):
        same(group._all_reduce_out_place(x, "auto"), summed(7))
        same(group._flashinfer_allreduce(x), summed(7))
        for tensor in x.long(), x:
            group._all_reduce_in_place(tensor)
            same(tensor, summed(7).to(tensor.dtype))


def check_fusion():
    for kind, offset in (layernorm.RMSNorm, 0), (layernorm.GemmaRMSNorm, 1):
        norm = kind(HIDDEN, EPS).bfloat16().requires_grad_(False)
        getattr(norm.weight, "weight_loader", torch.Tensor.copy_)(norm.weight, WEIGHT)

        def step(x, residual, plan=SimpleNamespace(norm=norm)):  # noqa: B008
            return boundary.fused_ffn_input(plan, x, residual, None)

        compiled, before = torch.compile(step, backend="aot_eager", fullgraph=True), RESIDUAL.clone()
        compiled(partial(7), before)
        for call in step, compiled:
            with served(fused=1):
                out, residual = call(partial(7), before)
            same(before, RESIDUAL), same(residual, summed(7) + RESIDUAL), close(out, normed(residual, WEIGHT + offset))
    norm = layernorm.RMSNorm(HIDDEN, EPS).requires_grad_(False)  # whose weight has another type
    with served():
        close(norm.forward_with_allreduce_fusion(partial(7), before)[0], normed(residual, torch.ones(1)))


def check_experts():
    # A large batch is then gathered over Gloo.
    runtime_context.get_parallel().tp_group.pynccl_comm, parallel_state._is_cpu = None, True
    local = EXPERTS // SIZE
    config = MoeRunnerConfig(num_experts=EXPERTS, num_local_experts=local, hidden_size=HIDDEN, top_k=TOP_K)
    config.params_dtype, config.num_fused_shared_experts = torch.bfloat16, 0
    dispatcher = layer.create_moe_dispatcher(config, quant_method=None)
    assert moe.post_experts_output_is_complete(is_tp_path=True)
    for tokens, calls in ([3, 5], {"dispatch": 1}), ([MAX_TOKENS + 1] * 2, {}), ([0, 2], {"dispatch": 1}):
        x, ids, weights, want = routed(tokens[RANK])
        dp_attention.set_dp_buffer_len(sum(tokens), tokens[RANK], False, tokens)
        with served(**calls):
            rows, _, (weights, ids, _), *_ = dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None))
            outputs = apply_experts(rows, torch.where(ids < 0, -1, ids + RANK * local), weights)
            same(dispatcher.combine(StandardCombineInput(outputs)), want)


standard.get_device = lambda: "cpu"  # which otherwise asks for SGLang's compiled CPU kernels
load_plugins()
start()
check_all_reduce(), check_fusion()
parallel_state.destroy_model_parallel()
start(attn_dp_size=SIZE, moe_a2a_backend="flashinfer_nvlink_one_sided", moe_runner_backend="triton")
check_experts()
parallel_state.destroy_model_parallel()
parallel_state.destroy_distributed_environment()

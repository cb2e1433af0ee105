"""The plugin for SGLang: hooks around its groups, its fused norm and its dispatcher."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from shoal.serving import logger
from shoal.serving.group import Group

TENSOR_PARALLEL = "tp", "attention_tp", "moe_tp", "moe_ep"
COORDINATOR = "distributed.parallel_state.GroupCoordinator"


def register() -> None:
    for target, hook in {
        f"{COORDINATOR}.__init__": _join,
        f"{COORDINATOR}.destroy": _leave,
        # These three run inside SGLang's own operators, after it has decided whether a call works in place.
        f"{COORDINATOR}._all_reduce_in_place": _all_reduce_in_place,
        f"{COORDINATOR}._all_reduce_out_place": _all_reduce,
        f"{COORDINATOR}._flashinfer_allreduce": _all_reduce,
        "layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies": _fusion_applies,
        "layers.layernorm._forward_with_allreduce_fusion": _all_reduce_rms_norm,
        "layers.moe.fused_moe_triton.layer.create_moe_dispatcher": _create_dispatcher,
        "arg_groups.moe_hook.handle_a2a_moe": _admit_runners,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _join(theirs: Any, coordinator: Any, *arguments: Any, **keywords: Any) -> None:
    coordinator.shoal = None
    theirs(coordinator, *arguments, **keywords)
    name = coordinator.unique_name
    is_elastic = "mooncake" in coordinator.cpu_group.name() or keywords.get("recovered_rank")
    if name.partition(":")[0] in TENSOR_PARALLEL and coordinator.world_size > 1 and not is_elastic:
        invariant = envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get()
        coordinator.shoal = Group(coordinator.cpu_group, name, coordinator.device, invariant=invariant)
        logger("sglang").info("shoal: serving the all-reduces of %s, on %d ranks", name, coordinator.world_size)


def _leave(theirs: Any, coordinator: Any) -> None:
    if coordinator.shoal:
        coordinator.shoal.close()
        coordinator.shoal = None
    theirs(coordinator)


def _all_reduce(theirs: Any, coordinator: Any, input_: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    if coordinator.shoal and coordinator.shoal.takes(input_):
        return coordinator.shoal.all_reduce(input_)
    return theirs(coordinator, input_, *arguments, **keywords)


def _all_reduce_in_place(theirs: Any, coordinator: Any, input_: Tensor) -> None:
    if coordinator.shoal and coordinator.shoal.takes(input_):
        coordinator.shoal.all_reduce(input_, out=input_)
    else:
        theirs(coordinator, input_)


def _fusion_applies(theirs: Any, batch_size: int) -> bool:
    """SGLang's own conditions, less those on the GPU, on FlashInfer and on the size."""
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled
    from sglang.srt.layers.flashinfer_comm_fusion import uses_cutedsl_ar_fusion
    from sglang.srt.runtime_context import get_exec, get_parallel

    if not get_parallel().tp_group.shoal:
        return bool(theirs(batch_size))
    refused = get_exec().comm.enforce_disable_flashinfer_allreduce_fusion
    return not (refused or is_dp_attention_enabled() or uses_cutedsl_ar_fusion()) and batch_size > 0


def _all_reduce_rms_norm(
    theirs: Any,
    norm: Any,
    x: Tensor,
    residual: Tensor | None,
    post_residual_addition: Tensor | None,
    weight: Tensor,
    use_attn_tp_group: bool = True,
) -> Any:
    from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group

    coordinator = resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)[2]
    if residual is None or not coordinator.shoal:
        return theirs(norm, x, residual, post_residual_addition, weight, use_attn_tp_group)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    unusual = "variance_size_override", "override_orig_dtype", "fp32_residual", "x_pad_to_multiple"
    if coordinator.shoal.fuses(x, residual, weight) and not any(getattr(norm, name, None) for name in unusual):
        return coordinator.shoal.all_reduce_rms_norm(x, residual, weight, norm.variance_epsilon)
    return norm.forward(coordinator.all_reduce(x), residual.clone(), None)  # callers count on a new residual


def _create_dispatcher(theirs: Any, moe_runner_config: Any, quant_method: Any) -> Any:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_parallel

    from shoal.serving.sglang.dispatcher import ShoalDispatcher

    if get_moe_a2a_backend().is_flashinfer() and get_parallel().tp_group.shoal:
        return ShoalDispatcher(moe_runner_config)
    return theirs(moe_runner_config, quant_method)


def _admit_runners(theirs: Any, server_args: Any) -> None:
    """The last check of FlashInfer's backend is for kernels that take its format. Shoal's is the standard one."""
    try:
        theirs(server_args)
    except AssertionError as refusal:
        if not str(refusal).startswith("FlashInfer MoE A2A is supported with"):
            raise

"""The compiler pass that joins an all-reduce to the RMSNorm after it."""
# mypy: allow-subclassing-any

import operator
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.distributed import get_tp_group

from shoal.serving import logger
from shoal.serving.group import Group
from shoal.serving.vllm.communicator import fusing_group

# These prepare the graph for the fusion. The others would take the norm for fusions of their own.
EARLIER_PASSES = "NoOpEliminationPass", "AddRMSNormFusionPass"


class ShoalPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        passes, group = config.compilation_config.pass_config, fusing_group()
        if not (group and passes.fuse_allreduce_rms):
            super().configure(config)
            return
        passes.fuse_allreduce_rms = False  # or vLLM's pass would make its workspace, and come first
        try:
            super().configure(config)
        finally:
            passes.fuse_allreduce_rms = True
        place = sum(type(earlier).__name__ in EARLIER_PASSES for earlier in self.passes)
        self.passes.insert(place, FusionPass(config))


class FusionPass(VllmInductorPass):
    """vLLM's norms are still single operators here, so no patterns need tracing, and any epsilon matches."""

    def __call__(self, graph: fx.Graph) -> None:
        group = fusing_group()  # not kept, since Inductor copies its passes
        norms = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
        fused = sum(self._fuse(graph, node, group) for node in list(graph.nodes) if group and node.target in norms)
        logger("vllm").debug("shoal: fused %d all-reduces with their norms", fused)

    def _fuse(self, graph: fx.Graph, norm: fx.Node, group: Group) -> bool:
        given = _arguments(norm)
        summed, residual, (weight, shifted) = given["x"], given.get("x_residual"), _unshifted(given["weight"])
        if summed.target is not torch.ops.vllm.all_reduce.default or given.get("variance_size") or weight is None:
            return False
        x, their_name = _arguments(summed).values()
        values: list[Any] = [node and node.meta["val"] for node in (x, residual, weight)]
        if their_name != get_tp_group().unique_name or not group.fuses(*values):
            return False
        # With a residual the bare sum is never stored. Without, it is the new residual, and others may use it.
        place = norm if residual else summed
        if weight > place or (residual and (residual is summed or len(summed.users) > 1)):
            return False
        operation = torch.ops.shoal.all_reduce_rms_norm.default
        options = given["epsilon"], shifted, None, values[0].dtype, group.name
        with graph.inserting_before(place), values[0].fake_mode:
            fused = graph.call_function(operation, (x, residual, weight, *options))
            fused.meta["val"] = operation(*values, *options)
            if residual:
                norm.replace_all_uses_with(fused)
            else:
                for index, old in enumerate((norm, summed)):
                    result = graph.call_function(operator.getitem, (fused, index))
                    result.meta["val"] = fused.meta["val"][index]
                    old.replace_all_uses_with(result)
        graph.erase_node(norm)
        graph.erase_node(summed)
        return True


def _arguments(node: fx.Node) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _unshifted(weight: fx.Node | None) -> tuple[fx.Node | None, bool]:
    """Sees through Gemma's `weight.float() + 1`."""
    if weight and weight.target is torch.ops.aten.add.Tensor and weight.args[1] == 1 and not weight.kwargs:
        inner = weight.args[0]
        is_cast = inner.target is torch.ops.prims.convert_element_type.default and inner.args[1] == torch.float32
        if is_cast:
            return inner.args[0], True
    return weight, False

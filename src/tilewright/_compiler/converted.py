"""A converted layer becomes PyTorch's again in a graph, since the fusions look for that."""

import torch
from torch.fx import GraphModule

from tilewright._compiler.nodes import is_call


def unconvert(module: GraphModule) -> None:
    for part in module.modules():  # a checkpointed region has a graph of its own
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            kinds = [kind for _, kind in node.meta.get("nn_module_stack", {}).values()]
            is_converted = kinds and getattr(kinds[-1], "is_converted", False)
            if is_converted and is_call(node, torch.ops.tilewright.linear):
                given = dict(zip(("x", "weight", "bias"), node.args, strict=False)) | node.kwargs
                if not (given.get("activation") or given.get("residual")):  # as a hook's might have
                    node.target, node.kwargs = torch.nn.functional.linear, {}
                    node.args = (given["x"], given["weight"], given.get("bias"))

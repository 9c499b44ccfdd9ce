"""Frees the module of an `ExportedProgram` from the device and the types that it was exported with."""

import warnings
from typing import Any

import torch
from torch import fx, nn


def module_of(program: torch.export.ExportedProgram) -> nn.Module:
    module = program.module()
    del module.train, module.eval  # They only raise.
    return module


def retarget(root: nn.Module, device: torch.device) -> None:
    def move(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in list(module.graph.nodes):
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)
                continue
            node.args = fx.node.map_aggregate(node.args, move)
            node.kwargs = fx.node.map_aggregate(node.kwargs, move)
        module.recompile()


def warn_of_fixed_mode(root: nn.Module, training: bool) -> None:
    for node in root.graph.nodes:  # type: ignore[union-attr]
        formals = node.target._schema.arguments if hasattr(node.target, "_schema") else []
        given = dict(zip((formal.name for formal in formals), node.args, strict=False))
        if given.get("p") != 0 and given.get("train", given.get("training", training)) != training:
            mode = "evaluation" if training else "training"
            warnings.warn(f"the program was exported in {mode} mode, and stays in it", stacklevel=3)
            return

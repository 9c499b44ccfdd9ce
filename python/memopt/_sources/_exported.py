"""Frees the module of an `ExportedProgram` from the device and the types that it was exported with."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from memopt._errors import Error
from memopt._sources._model_tensors import place_of


def module_of(program: torch.export.ExportedProgram, device: torch.device, *, is_estimate: bool) -> nn.Module:
    module = program.module()
    del module.train, module.eval  # They only raise.
    restore_ties(module, on_meta=is_estimate)
    retarget(module, device)
    return module


def restore_ties(root: fx.GraphModule, *, on_meta: bool) -> None:
    """A loaded program has a tensor for each name of a tied weight, on one memory, and reads one of them.

    Tensors on the meta device are all loaded onto one memory, so their ties are only a guess. It is the
    command's guess: export reads the last name, so an unread tensor is the next read one of its layout.
    """
    read = {node.target for node in root.graph.find_nodes(op="get_attr") if node.users}
    named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    plain = [
        (name, tensor, (type(tensor), tensor.requires_grad, place_of(tensor)))
        for name, tensor in named
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    ]
    by_place = {place: tensor for _, tensor, place in plain if not tensor.is_meta}
    by_place |= {place: tensor for name, tensor, place in plain if name in read and not tensor.is_meta}
    apart = {id(tensor): with_own_memory(tensor) for _, tensor, _ in plain if tensor.is_meta}
    for name, tensor, place in reversed(plain):
        if name in read and on_meta:
            by_place[place] = tensor
        tied = tensor if name in read else by_place.get(place, tensor)
        owner, _, own = name.rpartition(".")
        setattr(root.get_submodule(owner), own, apart.get(id(tied), tied))


def with_own_memory(meta: torch.Tensor) -> torch.Tensor:
    """The memory that it was loaded onto has the size of the first tensor, which may be smaller."""
    made = meta.new_empty_strided(meta.shape, meta.stride())
    return nn.Parameter(made, meta.requires_grad) if isinstance(meta, nn.Parameter) else made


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


def refuse_other_mode(root: nn.Module, training: bool) -> None:
    """A program that trains may have parts in evaluation mode, such as a frozen batch norm."""
    modes = set(modes_in(root))
    if modes and any(modes) != training:
        baked, wanted = ("evaluation", "train") if training else ("training", "eval")
        raise Error(
            f"the program was exported in {baked} mode, which {wanted}() cannot change\n"
            f"hint: export it after {wanted}(), or optimize the module itself"
        )


def modes_in(root: nn.Module) -> Iterator[bool]:
    """For each call that works differently in the two modes, whether it is in training mode."""
    graphs = (module.graph for module in root.modules() if isinstance(module, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")):
        names = (formal.name for formal in node.target._schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if given.get("dropout_p"):  # Attention has no flag, and gets a rate only in training.
            yield True
        if given.get("p", given.get("dropout")) != 0 and given.get("running_mean", True) is not None:
            yield from (given[flag] for flag in ("train", "training", "use_input_stats") if flag in given)

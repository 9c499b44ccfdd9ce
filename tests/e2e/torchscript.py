"""torch 2.16 still has TorchScript, but no longer exports the functions that make and load its modules."""

import torch
from torch.jit import _script, _serialization, _trace


def restore():
    for function in (_trace.trace, _script.script, _serialization.load):
        if not hasattr(torch.jit, function.__name__):
            setattr(torch.jit, function.__name__, function)

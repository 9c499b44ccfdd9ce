"""LibTorch has no stable ABI, so the extension only works with the torch that it was built against."""

import torch

REBUILD = "or build memopt again against the installed torch"


def check_torch() -> None:
    try:
        from memopt._built import TORCH_VERSION, WITH_CUDA
    except ImportError:
        raise ImportError(
            "this is memopt's source folder, which lacks the compiled parts\n"
            "hint: install the package, or run `make build` and put build/python on PYTHONPATH"
        ) from None
    built, installed = TORCH_VERSION.partition("+")[0], torch.__version__.partition("+")[0]
    if built != installed:
        raise ImportError(
            f"memopt was built against torch {built}, but torch {installed} is installed\n"
            f"hint: install torch=={built}, {REBUILD}"
        )
    if WITH_CUDA and torch.version.cuda is None:
        raise ImportError(
            f"memopt was built with CUDA, but the installed torch {torch.__version__} has none\n"
            f"hint: install torch {TORCH_VERSION}, {REBUILD}"
        )

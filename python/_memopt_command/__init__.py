"""The wheel's `mem-opt`: starts the program with this environment's LibTorch.

It stands apart from `memopt`, whose import takes seconds.
"""

import importlib
import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path


def folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def main() -> None:
    package, torch = Path(__file__).parents[1] / "memopt", folder_of("torch")
    built = runpy.run_path(str(package / "_built.py"))["TORCH_VERSION"]
    if not torch:
        sys.exit(f"error: torch is not installed\nhint: install torch=={built.partition('+')[0]}")
    if runpy.run_path(str(torch / "version.py"))["__version__"] != built:
        try:
            importlib.import_module("memopt")  # It knows which differences matter.
        except ImportError as error:
            sys.exit(f"error: {error}")

    if torch.parent != package.parent:  # The program only looks beside its own package.
        folders = [torch / "lib", *torch.parent.glob("nvidia/cu*/lib"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(package / "libexec/memopt/mem-opt", sys.argv)

"""Chooses the torch that a wheel is built against: the user's, although the build is isolated from it.

scikit-build-core calls the hooks at the end. CMake runs the file, which prints torch's folder.
"""

import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

SUPPORTED = "torch>=2.11,<2.17"
PROBE = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"
NO_TORCH = (
    "error: memopt is built against the installed torch, and none was found\n"
    f"hint: install '{SUPPORTED}' first, and activate its environment or pass --no-build-isolation"
)

for_sdist = False


def isolated_by_pip() -> bool:
    """pip runs the user's own interpreter, and hides its packages through environment variables."""
    return "pip-build-env" in os.environ.get("PYTHONPATH", "")


def interpreters() -> list[list[str]]:
    if isolated_by_pip():
        return [[sys.executable], [sys.executable, "-E"]]
    # Other installers make an environment and put it first in PATH. The active one comes next.
    on_path = (shutil.which("python3", path=folder) for folder in os.get_exec_path())
    others = [python for python in on_path if python and Path(python).parent != Path(sys.executable).parent]
    return [[sys.executable], *([python] for python in others[:1])]


def find_torch() -> Path | None:
    for python in interpreters():
        origin = subprocess.run([*python, "-c", PROBE], capture_output=True, text=True).stdout.strip()
        if origin:
            return Path(origin).parent
    return None


def require_torch() -> Path:
    return find_torch() or sys.exit(NO_TORCH)


def build_state(state: str) -> None:
    global for_sdist
    for_sdist = state == "sdist"


def get_requires_for_dynamic_metadata(settings: Mapping[str, object]) -> list[str]:
    # Elsewhere the user may have a torch that cannot be seen from here, and a new one would replace it.
    return [SUPPORTED] if isolated_by_pip() and not find_torch() else []


def dynamic_metadata(settings: Mapping[str, object], project: Mapping[str, object]) -> dict[str, list[str]]:
    if for_sdist:
        return {"dependencies": [SUPPORTED]}
    version = runpy.run_path(str(require_torch() / "version.py"))["__version__"]
    return {"dependencies": [f"torch=={version.partition('+')[0]}"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(require_torch())

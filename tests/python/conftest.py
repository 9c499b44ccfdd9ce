import os
import sys
import types
from pathlib import Path

import pytest

# The build folder is the one that has the program.
PROGRAM = os.environ.get("MEM_OPT") or Path(__file__).resolve().parents[2] / "build/bin/mem-opt"
BUILD = Path(PROGRAM).parents[1]
sys.path.insert(0, str(BUILD / "python"))


@pytest.fixture
def build():
    return BUILD


@pytest.fixture
def child_environment():
    return os.environ | {"PYTHONPATH": str(BUILD / "python")}


@pytest.fixture
def elsewhere(monkeypatch):
    """A Python module that only a lookup at run time leads to."""
    monkeypatch.setitem(sys.modules, "elsewhere", module := types.ModuleType("elsewhere"))
    return module

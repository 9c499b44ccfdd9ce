"""Trains and runs PyTorch models within a budget of device memory.

model = memopt.optimize(module, (batch,), budget="8GiB")
optimizer = memopt.AdamW(model.parameters(), lr=1e-4)
criterion(model(batch), labels).backward()
optimizer.step()
optimizer.zero_grad()
"""

from memopt._compatibility import check_torch

check_torch()  # Before anything loads the extension.

from memopt._adamw import AdamW  # noqa: E402
from memopt._built import VERSION as __version__  # noqa: E402
from memopt._errors import BudgetError, Error  # noqa: E402
from memopt._module import OptimizedModule  # noqa: E402
from memopt._optimize import optimize  # noqa: E402
from memopt._options import Options  # noqa: E402
from memopt._pretrained import load_pretrained  # noqa: E402
from memopt._report import MemorySnapshot, Report  # noqa: E402
from memopt._sweep import Sweep, SweepRow, sweep  # noqa: E402
from memopt._tracer import MemoryTrace, MemoryTracer, TracedOperator  # noqa: E402
from memopt._tracker import MemoryTracker  # noqa: E402

__all__ = [
    "AdamW",
    "BudgetError",
    "Error",
    "MemorySnapshot",
    "MemoryTrace",
    "MemoryTracer",
    "MemoryTracker",
    "OptimizedModule",
    "Options",
    "Report",
    "Sweep",
    "SweepRow",
    "TracedOperator",
    "__version__",
    "load_pretrained",
    "optimize",
    "sweep",
]

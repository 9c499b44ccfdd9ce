import re

# The runtime names options by their flags on the command line.
KEYWORDS = {
    "name a criterion with --loss": "compute it with `select`",
    "--budget": "budget",
    "--host-budget": "host_budget",
    "--offload-dir": "offload_dir",
    "--optimizer-state": "optimizer_state",
    "--unquantized": "unquantized",
    "--offload-param-frac": "offload_parameters",
    "--offload-optim-frac": "offload_optimizer",
}


def in_python_terms(message: str) -> str:
    for flag, keyword in KEYWORDS.items():
        message = message.replace(flag, keyword)
    message = re.sub(r"--quantize (nf4|int8|fp8)", r"quantize='\1'", message).replace(
        "--quantize", "quantize"
    )
    return re.sub(r"--(mode|amp|device|recompute|solver) (\w+)", r"\1='\2'", message)


class Error(RuntimeError):
    """The text is a short cause, perhaps followed by "note: " and "hint: " lines."""

    __module__ = "memopt"

    def __init__(self, message: str) -> None:
        super().__init__(in_python_terms(message))


class BudgetError(Error):
    """The budget is too small. One of `minimum_bytes` works."""

    __module__ = "memopt"

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class RestartError(Exception):
    """A call of the module was prepared for another state, and has to start again. No caller sees this."""

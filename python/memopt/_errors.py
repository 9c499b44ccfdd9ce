import re


def in_python_terms(message: str) -> str:
    """The runtime names options by their flags on the command line."""
    message = re.sub(r"--(mode|amp|device|recompute|solver) (\w+)", r"\1='\2'", message)
    message = message.replace("name a criterion with --loss", "compute it with `select`")
    return message.replace("--budget", "budget").replace("--host-budget", "host_budget")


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

import pytest
from tool import MEM_OPT


@pytest.fixture(scope="session", autouse=True)
def built_program():
    if not MEM_OPT.exists():
        pytest.fail(f"{MEM_OPT} is missing: run `make build`, or set MEM_OPT", pytrace=False)

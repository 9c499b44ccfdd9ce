"""Each trait that tends to break memory optimizers trains as eager does, and from a plan where it can."""

import pytest
from catalog import CORE, case
from check import check
from comparison import trains_as_eager
from eager import Settings
from make_cases import CASES
from tool import MEM_OPT

OTHERS = [
    "attention",
    "baked_device",
    "channels_last",
    "dict_output",
    "gpt2_plain",
    "inplace_views",
    "int_attribute",
    "int_bool_buffers",
    "lstm",
    "mixed_dtypes",
    "nested_output",
    "odd_shape_parameters",
    "short_last_batch",
    "sparse_embedding",
    "spectral_norm",
    "strided_inputs",
    "varying_length",
]

# With the operator that depends on values.
PAGED = {
    "batchnorm_modes": "aten._local_scalar_dense",
    "data_branch": "aten._local_scalar_dense",
    "item_scalar": "aten._local_scalar_dense",
    "moe_routing": "aten.nonzero",
}


def require_check_passes(name, flags):
    try:
        return check(str(MEM_OPT), case(name).path.parent, name, flags.split())
    except AssertionError as error:
        raise pytest.fail.Exception(f"{name} {flags}: {str(error)[:1000]}", pytrace=False) from None


@pytest.mark.parametrize("flags", ["--solver async", "--solver sync", "--recompute always"])
@pytest.mark.parametrize("name", CORE)
def test_core_case_trains_as_eager_does(name, flags):
    assert require_check_passes(name, flags).startswith("planned")


@pytest.mark.parametrize("flags", ["--recompute auto", "--recompute always"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_case_trains_as_eager_does(name, flags):
    assert require_check_passes(name, flags).startswith("planned")


@pytest.mark.parametrize("name", PAGED)
def test_value_dependent_case_trains_as_eager_does(name):
    assert require_check_passes(name, "").startswith("paged")


def test_every_case_is_listed():
    assert {*CORE, *OTHERS, *PAGED} >= set(CASES)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHERS)
def test_other_case_trains_as_eager_does_on_the_gpu(name):
    assert trains_as_eager(case(name), Settings("cuda")).run.json["mode"] == "planned"

"""Each trait that tends to break memory optimizers either trains as eager does or is refused."""

import re

import pytest
from catalog import CORE, case
from check import check
from tool import AMPLE, FAILED, MEM_OPT, on_cpu

OTHERS = [
    "attention",
    "baked_device",
    "channels_last",
    "dict_output",
    "gpt2_plain",
    "inplace_views",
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

# With what the message must say.
REFUSED = {
    "batchnorm_modes": "depend|value",
    "data_branch": "depend|value",
    "item_scalar": "depend|value",
    "moe_routing": "depend|value",
    "int_attribute": "attribute",
}


def require_check_passes(name, flags):
    try:
        check(str(MEM_OPT), case(name).path.parent, name, flags.split())
    except AssertionError as error:
        raise pytest.fail.Exception(f"{name} {flags}: {str(error)[:1000]}", pytrace=False) from None


@pytest.mark.parametrize("flags", ["--solver async", "--solver sync", "--recompute always"])
@pytest.mark.parametrize("name", CORE)
def test_core_case_trains_as_eager_does(name, flags):
    require_check_passes(name, flags)


@pytest.mark.parametrize("flags", ["--recompute auto", "--recompute always"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_case_trains_as_eager_does(name, flags):
    require_check_passes(name, flags)


@pytest.mark.parametrize("name", REFUSED)
def test_case_that_cannot_be_replayed_is_refused(name, tmp_path):
    saved = tmp_path / "trained.pt"
    message = on_cpu("train", case(name), AMPLE, "--steps", 4, "--save", saved).refused(FAILED)
    assert re.search(REFUSED[name], message.replace(name, ""))
    assert not saved.exists()

"""`mem-opt trace` and `mem-opt chunks`."""

import pytest
import torch
from catalog import case
from tool import AMPLE, FAILED, TOO_SMALL, USAGE, mem_opt, on_cpu
from torch import nn

ROWS, WIDTH = 1024, 64
ACTIVATION = ROWS * WIDTH * 4


class Layers(nn.Module):
    """Registers its parameters in another order than it uses them, and owns some beside its submodules."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(WIDTH))
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("shift", torch.ones(WIDTH))
        self.body = nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()))
        )

    def forward(self, x):
        return (self.body(x) * self.scale + self.shift).float().logsumexp(1).sum()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    torch.jit.script(Layers()).save(folder / "model.pt")
    torch.save((torch.ones(ROWS, WIDTH),), folder / "batch.pt")
    return lambda *flags: mem_opt(
        "trace", folder / "model.pt", "--inputs", folder / "batch.pt", "--json", *flags
    )


@pytest.fixture(scope="module")
def plain(trace):
    return trace("--device", "cpu").succeeded().json


def test_categories_sum_to_the_peak(plain):
    categories = plain["categories"]
    assert sum(categories.values()) == plain["peak_bytes"]
    assert categories["parameters"] == pytest.approx(6 * WIDTH * WIDTH * 4, rel=0.02)
    assert categories["buffers"] == WIDTH * 4
    state = categories["parameters"] + categories["gradients"] + categories["optimizer_state"]
    assert max(plain["non_model_bytes"]) == plain["peak_bytes"] - state


def test_every_operator_is_sampled(plain):
    operators = plain["operators"]
    assert [op["non_model_bytes"] for op in operators] == plain["non_model_bytes"]
    # Each layer keeps one more activation, whether it has parameters or not.
    assert [(op["module"], op["non_model_bytes"] // ACTIVATION) for op in operators[:12]] == [
        (f"body.{layer}", layer + 2) for layer in range(12)
    ]
    assert any(op["workspace_bytes"] >= ACTIVATION for op in operators if "logsumexp" in op["name"])
    # The input needs no gradient, and still the first layer has its sample in backward.
    assert (operators[-1]["module"], operators[-1]["phase"]) == ("body.0", "backward")


def test_parameters_are_in_order_of_first_use(plain):
    assert plain["parameter_order"] == [*(f"body.{n}.weight" for n in range(0, 12, 2)), "scale", "unused"]


def test_the_step_need_not_fit_the_device(trace, device):
    flags = ("--device", device, "--amp", "off", "--budget")
    ample, tight = (trace(*flags, budget).succeeded().json for budget in (AMPLE, 6 * ACTIVATION))
    assert tight["peak_bytes"] > 12 * ACTIVATION
    assert tight == ample


@pytest.mark.parametrize(
    "flags", [("--amp", "bf16"), ("--recompute", "always"), ("--amp", "bf16", "--recompute", "always")]
)
def test_autocast_and_recomputation_hold_less(trace, plain, flags):
    result = trace("--device", "cpu", *flags).succeeded().json
    assert max(result["non_model_bytes"]) < 0.8 * max(plain["non_model_bytes"])
    assert sum(result["categories"].values()) == result["peak_bytes"]
    assert result["parameter_order"] == plain["parameter_order"]
    assert any(op["phase"] == "recompute" for op in result["operators"]) == ("always" in flags)


def test_a_budget_below_one_operator_is_refused(trace):
    assert "--budget" in trace("--device", "cpu", "--budget", ACTIVATION).refused(TOO_SMALL)


def test_a_model_that_depends_on_values_is_traced():
    model = case("moe_routing")
    assert on_cpu("trace", model, AMPLE).succeeded().json["categories"]["activations"] > 0
    assert "--recompute" in on_cpu("trace", model, AMPLE, "--recompute", "always").refused(FAILED)


def test_chunks_of_a_language_model_count_ties_once(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=4, n_embd=128, vocab_size=50258))

        def forward(self, tokens):
            return self.gpt(tokens, use_cache=False).logits

    path = tmp_path / "gpt.pt"
    torch.jit.trace(Logits(), torch.zeros(1, 4, dtype=torch.long), check_trace=False).save(path)
    flags = ("--search-range-m", 1, "--search-interval", 128, "--min-chunk-size-m", 0, "--json")
    for ranks in (1, 4):
        result = mem_opt("chunks", path, *flags, "--world-size", ranks).succeeded().json
        assert (result["chunk_size"], result["total_numel"]) == (527872, 6960896)
        assert result["layout_wasted"] <= result["true_wasted"]


def test_chunks_of_sizes():
    flags = ("--search-range-m", 0, "--search-interval", 50, "--min-chunk-size-m", 0, "--world-size", 3)
    result = mem_opt("chunks", "--sizes", "70,60,70", *flags, "--no-filter-exlarge-params", "--json").json
    assert (result["chunk_size"], result["wasted"], result["true_wasted"]) == (102, 100, 106)


@pytest.mark.parametrize(
    "flags", [(), ("--sizes", "4,x"), ("--sizes", "4", "--search-interval", 0), ("--sizes", "4", "model.pt")]
)
def test_chunks_refuses_bad_usage(flags):
    mem_opt("chunks", *flags).refused(USAGE)

"""PyTorch's backend flags act as they do eagerly, wherever and whenever they are set."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from twins import MODES, Body, assert_close, assert_same_state, batches, mlp, optimize, seed, train


# Shows the flag that a kernel runs under, in its result and in its gradient.
@torch.library.custom_op("flags_test::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * (3 if torch.backends.cudnn.deterministic else 2)


scale.register_autograd(lambda context, gradient: scale(gradient))


@contextlib.contextmanager
def tripling(on=True):
    with torch.backends.cudnn.flags(enabled=True, deterministic=on):
        yield


@pytest.fixture(autouse=True)
def flags_as_they_were():
    yield
    torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


def scaled(forward=lambda module, x: scale(module.layer(x))):
    seed()
    return Body(forward, layer=nn.Linear(32, 32))


def require_same_steps(module, device, step, **options):
    """`step(model, x, number)` runs both passes and returns what to compare."""
    x = batches()[0][0].to(device).requires_grad_()
    model = optimize(module, (x,), device, **options)
    assert not torch.backends.cudnn.deterministic
    seen = []
    for each in (model, module.to(device)):
        torch.backends.cudnn.deterministic = False
        seen.append([])
        for number in range(5):
            x.grad = None
            seen[-1].append((step(each, x, number), x.grad, torch.backends.cudnn.deterministic))
            each.zero_grad()
    assert_close(*seen)


def both_passes(model, x, number):
    result = model(x)
    result.square().sum().backward()
    return result


@MODES
def test_a_flag_that_changes_between_steps(device, mode):
    def step(model, x, number):
        with tripling(number in (2, 4)):
            return both_passes(model, x, number)

    require_same_steps(scaled(), device, step, mode=mode)


@pytest.mark.parametrize("options", [{"mode": "paged"}, {"mode": "planned"}, {"recompute": "always"}])
@pytest.mark.parametrize("around", ["forward", "backward"])
def test_a_flag_around_one_pass(device, options, around):
    def step(model, x, number):
        with tripling(around == "forward" and number != 3):
            result = model(x)
        with tripling(around == "backward" and number != 3):
            result.square().sum().backward()
        return result

    require_same_steps(scaled(lambda m, x: scale(m.layer(x)).sin()), device, step, **options)


def test_a_paged_product_is_computed_again_at_the_precision_of_forward(device):
    seed()
    blocks = (nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 32)) for _ in range(16))
    module = Body(lambda m, x: sum(block(x) for block in m.blocks), blocks=nn.ModuleList(blocks))
    x = batches(rows=256)[0][0].to(device).requires_grad_()
    gradients = []
    for recompute in ("always", "never"):
        model = optimize(module, (x,), device, mode="paged", recompute=recompute, budget="3MiB")
        torch.set_float32_matmul_precision("medium")
        result = model(x)
        torch.set_float32_matmul_precision("highest")
        result.square().sum().backward()
        gradients.append(x.grad)
        x.grad = None
        assert (model.report().recomputed_bytes > 2**20) == (recompute == "always")
    assert torch.equal(*gradients)


@MODES
def test_a_flag_around_a_part_of_forward(device, mode):
    def forward(module, x):
        with tripling():
            inner = scale(x)
        return inner + scale(x) * module.layer(x)

    require_same_steps(scaled(forward), device, both_passes, mode=mode)


@MODES
def test_a_flag_that_forward_leaves_set(device, mode):
    def forward(module, x):
        early = scale(x)
        torch.backends.cudnn.deterministic = True
        return scale(module.layer(early))

    def step(model, x, number):
        torch.backends.cudnn.deterministic &= number % 2 == 1
        return both_passes(model, x, number)

    require_same_steps(scaled(forward), device, step, mode=mode)


def test_the_older_tf32_switch_stays_readable(device):
    def forward(module, x):
        torch.backends.cuda.matmul.allow_tf32 = True
        return module.layer(x)

    x = batches()[0][0]
    model = optimize(scaled(forward), (x,), device)
    assert not torch.backends.cuda.matmul.allow_tf32
    model(x)
    assert torch.backends.cuda.matmul.allow_tf32


def test_the_attention_kernel_may_be_chosen_after_planning(device):
    def forward(module, x):
        heads = module.layer(x).view(1, 1, 8, 32)
        return F.scaled_dot_product_attention(heads, heads, heads)

    x = batches()[0][0]
    model = optimize(scaled(forward), (x,), device, infer=True)
    for kernels, fused in ((contextlib.nullcontext(), True), (sdpa_kernel(SDPBackend.MATH), False)):
        model.trace_next_step()
        with kernels:
            model(x)
        assert ("_attention" in model.timeline()) == fused


def test_determinism_may_be_turned_on_after_planning(device):
    def forward(module, x):
        return x.new_zeros(4, 32).index_add(0, torch.arange(8, device=x.device) % 4, module.layer(x))

    module, data = scaled(forward), batches()
    model, eager = optimize(module, data[0], device), copy.deepcopy(module).to(device)
    torch.use_deterministic_algorithms(True)
    assert_close(train(model, data, device), train(eager, data, device))
    assert_same_state(model, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["forward", "later"])
def test_tf32_is_off_where_eager_has_it_off(where):
    def forward(module, x):
        torch.backends.cuda.matmul.allow_tf32 &= where != "forward"
        return module.layers(x)

    module, x = Body(forward, layers=mlp(6, 256)), torch.randn(64, 256)
    exact = copy.deepcopy(module.layers).double()(x.double())
    torch.backends.cuda.matmul.allow_tf32 = True
    model = optimize(module, (x,), "cuda", infer=True)
    for allowed in (True, True, True, where == "forward"):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        result = model(x)
    assert (result.cpu() - exact).abs().max() < 2e-6

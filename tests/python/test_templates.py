"""After a few shapes, a new one gets its plan from a template, with no backward recording and no pass."""

import copy
import json
import random
import threading
import time

import pytest
import torch
import torch.nn.functional as F
import transformers
from test_shapes import padded
from torch import nn
from twins import Body, adamw, assert_close, assert_same_state, call, optimize, seed, train, train_both

WIDTH = 8


def sequences(count=24, rows=(3,), lengths=range(9, 70), number=0):
    dice = random.Random(number)
    return [(torch.randn(dice.choice(rows), length, WIDTH),) for length in dice.sample(lengths, count)]


def after_layer(forward):
    seed()
    return Body(lambda self, x: forward(self.layer(x)), layer=nn.Linear(WIDTH, WIDTH))


def band(h, window):
    places = torch.arange(h.shape[1], device=h.device)
    distance = places[:, None] - places
    return ((h @ h.mT).masked_fill((distance < 0) | (distance >= window), -1e9)).softmax(-1) @ h


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        context.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(context, gradient):
        (h,) = context.saved_tensors
        return gradient * h * (2 if h.shape[1] < 50 else 3)


# Their sizes are affine functions of the length, or such functions of a quotient.
REGULAR = {
    "attention": lambda h: F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True),
    "mean": lambda h: h - h.mean(1, keepdim=True),
    "shift": lambda h: torch.cat([h[:, 1:], h[:, :1].exp()], 1),
    "positions": lambda h: h * torch.arange(h.shape[1], device=h.device)[:, None] / 50,
    "strided convolution": lambda h: F.conv1d(h.mT, h.new_ones(4, WIDTH, 3), stride=2).tanh(),
    "pooling": lambda h: F.max_pool2d(h, 3, 2, ceil_mode=True),
    "band": lambda h: band(h, 40),
}

# Each has a remainder, a threshold or a root, in its forward or its backward pass.
IRREGULAR = {
    "window": lambda h: h[:, -40:].cumsum(1) + h[:, :40],
    "halves": lambda h: torch.cat(h.chunk(2, 1)[::-1], 1) * h,
    "every third": lambda h: h[:, ::3].sin(),
    "padding to blocks": lambda h: F.pad(h, (0, 0, 0, -h.shape[1] % 16)).unflatten(1, (-1, 16)).softmax(2),
    "unfold": lambda h: h.unfold(1, 4, 3).sin(),
    "spectrum": lambda h: torch.fft.irfft(torch.fft.rfft(h, dim=1) * 1j, n=h.shape[1], dim=1) + h,
    "resampling": lambda h: F.interpolate(h.mT, scale_factor=1.3, mode="linear"),
    "adaptive pooling": lambda h: F.adaptive_avg_pool1d(h.mT, 5),
    "diagonal": lambda h: h.repeat(1, 1, 5).diagonal(3, 1, 2).exp(),
    "singular values": lambda h: torch.linalg.svdvals(
        h.repeat(1, 1, 5) + torch.eye(h.shape[1], 40, device=h.device)
    ),
    "top quarter": lambda h: h.topk(h.shape[1] // 4, 1).values,
    "roll": lambda h: h.roll(h.shape[1] // 5, 1) * h,
    "root": lambda h: h * h.shape[1] ** -0.5,
    "as_strided": lambda h: h.as_strided((h.shape[1] // 2, 4), (5, 1)).sin(),
    "branch": lambda h: h.sin() if h.shape[1] % 3 else h.cos(),
    "variance": lambda h: h / h.std(1, keepdim=True),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", REGULAR)
def test_most_new_shapes_need_no_pass(name, static, device):
    data = [(torch.randn(3, 70, WIDTH),), *sequences()]
    model, _ = train_both(after_layer(REGULAR[name]), data, device, static=static)
    assert model.report().plans_from_templates >= 12


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", IRREGULAR)
def test_no_formula_is_trusted_beyond_what_its_samples_show(name, static, device):
    # The first samples are short and even, so they hide thresholds and remainders.
    data = [(torch.randn(3, 70, WIDTH),), *sequences(6, lengths=range(10, 34, 2)), *sequences(14, number=1)]
    train_both(after_layer(IRREGULAR[name]), data, device, static=static)


# A quotient or a comparison, in one of the passes, that stays the same over several lengths in a row.
STEPWISE = {
    "count": lambda h: h / len(torch.arange(0, h.shape[1], 8, device=h.device)),
    "indices": lambda h: h[:, torch.arange(0, h.shape[1], 8, device=h.device)],
    "wide stride": lambda h: F.conv1d(h.mT, h.new_ones(4, WIDTH, 3), stride=80),
    "wide pooling": lambda h: F.avg_pool1d(h.mT, 80),
    "stride": lambda h: F.conv1d(h.mT, h.new_ones(4, WIDTH, 3), stride=50),
    "shrinking": lambda h: F.interpolate(h.mT, scale_factor=0.02),
    "slice": lambda h: h[:, ::50].sin(),
    "unfolded copy": lambda h: torch.unfold_copy(h, 1, 4, 32),
    "overlap": lambda h: h.as_strided((4, 100), (h.shape[1], 1)).sin(),
    "trace": lambda h: h[0].repeat(1, 15).trace(),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", STEPWISE)
def test_what_changes_in_steps_is_not_taken_for_a_constant(name, static, device):
    data = [(torch.randn(3, length, WIDTH),) for length in (200, 112, 111, 110, 109, 108, 107, 106, 170, 90)]
    train_both(after_layer(STEPWISE[name]), data, device, static=static)


def masked_best(h, count, dim):
    values, places = h.topk(count, dim)
    return values.clone().masked_fill_(places >= 8, 0)


ALONG = {
    "masked topk": masked_best,
    "sum": lambda h, count, dim: h.sum(dim).sin() * count,
    "largest": lambda h, count, dim: h.amax(dim).sin() * count,
    "selection": lambda h, count, dim: h.index_select(dim, torch.arange(count, device=h.device)),
}


@pytest.mark.parametrize("name", ALONG)
def test_what_holds_along_one_dimension_is_not_carried_to_another(name, device):
    """In all but the last calls, the dimension that is named has 8 places."""
    seed()
    module = Body(lambda self, x, *rest: ALONG[name](self.layer(x).sum(-1), *rest), layer=nn.Linear(4, 4))
    lengths = zip((40, 5, 6, 7, 9, 10, 11, 13), (6, 2, 4, 3, 5, 2, 3, 4), strict=True)
    calls = [each for length, count in lengths for each in ((8, length, count, 0), (length, 8, count, 1))]
    model, eager = optimize(module, None, device), copy.deepcopy(module).to(device)
    for rows, columns, *rest in [*calls, (12, 8, 3, 0), (8, 12, 3, 1), (12, 11, 3, 1)]:
        x = torch.randn(rows, columns, 4, device=device)
        results = [each(x, *rest) for each in (model, eager)]
        assert_close(*results)
        for result in results:
            result.sum().backward()
    assert_close(model.layer.weight.grad, eager.layer.weight.grad)


def test_a_recurrent_layer_pads_its_workspace(device):
    seed()
    module = Body(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(WIDTH, 16, batch_first=True))
    train_both(module, [(torch.randn(rows, 5, WIDTH),) for rows in (72, *range(12, 32, 2))], device)


def test_two_dimensions_may_vary(device):
    data = [(torch.randn(6, 70, WIDTH),), *sequences(30, rows=range(1, 7))]
    model, _ = train_both(after_layer(REGULAR["attention"]), data, device)
    assert model.report().plans_from_templates >= 10


def test_code_in_backward_still_has_the_last_word(device):
    data = [(torch.randn(3, 70, WIDTH),), *sequences(10, lengths=range(9, 50)), *sequences(10, number=1)]
    model, _ = train_both(after_layer(Square.apply), data, device)
    assert model.report().plans_from_templates > 0


def language_model(**sizes):
    seed()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 256} | sizes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_hidden_layers": 2} | sizes))


def test_a_loss_that_is_tiled_by_tokens(device):
    module = language_model(vocab_size=8192).train()
    data = [padded(length) for length in (200, *random.Random(0).sample(range(140, 200), 32))]
    model, _ = train_both(module, data, device, budget="12MiB")
    assert model.ir().count("aten.nll_loss_forward") > 2
    assert model.report().plans_from_templates >= 12


def test_decoding_that_draws_numbers_runs_from_templates(device):
    module = language_model().eval()
    module.model.norm.register_forward_hook(lambda _, __, result: result + 0 * torch.rand_like(result))
    prompt = torch.arange(3, 13, device=device)[None]
    options = {
        "max_new_tokens": 60,
        "min_new_tokens": 60,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = copy.deepcopy(module).to(device).generate(prompt, **options)
    model = optimize(module, None, device, infer=True)
    assert_close(model.generate(prompt, **options).logits, expected.logits)
    assert model.report().plans_from_templates >= 45


def test_a_queued_backward_pass_ignores_the_flags_that_the_next_forward_pass_sets(device):
    def forward(module, x):
        if module.switches[0]:
            torch.use_deterministic_algorithms(True)  # The backward pass of `put` would refuse to run.
            time.sleep(0.1)
            torch.use_deterministic_algorithms(False)
        h = module.first(x)
        return module.rest(h.put(torch.arange(1, device=x.device), h.new_ones(1)))

    seed()
    rest = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(20)))
    module = Body(forward, first=nn.Linear(WIDTH, WIDTH), rest=rest, switches=[False])
    eager = copy.deepcopy(module).to(device)
    model = optimize(module, (torch.randn(3, 70, WIDTH),), device)
    data = sequences(12)
    for each in (eager, model):
        optimizer = adamw(each)
        for step, batch in enumerate(data, 1):
            each.switches[0] = step > 6
            call(each, batch, device).square().sum().backward()
            if step % 6 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_state(model, eager)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_a_kernel_is_repeated_if_the_next_forward_pass_sets_a_flag_under_it():
    armed, entered, switched, read = (threading.Event() for _ in range(4))

    def flip(x, dims):
        """The backward pass of `cumsum` calls it. The flag spoils its result."""
        if armed.is_set() and not entered.is_set():
            entered.set()
            switched.wait(5)
        factor = torch.nan if torch.are_deterministic_algorithms_enabled() else 1
        if switched.is_set():
            read.set()
        return x.index_select(dims[0], torch.arange(x.shape[dims[0]] - 1, -1, -1)) * factor

    def forward(module, x):
        if armed.is_set() and not switched.is_set() and entered.wait(5):
            torch.use_deterministic_algorithms(True)
            switched.set()
            h = x.exp()
            read.wait(5)
            torch.use_deterministic_algorithms(False)
            del h
        return module.layer(x).cumsum(1)

    seed()
    module, data = Body(forward, layer=nn.Linear(WIDTH, WIDTH)), sequences(12)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("flip", flip, "CPU")
        eager, model = copy.deepcopy(module), optimize(module, (torch.randn(3, 70, WIDTH),))
        for each in (eager, model):
            optimizer = adamw(each)
            for step, batch in enumerate(data, 1):
                call(each, batch).square().sum().backward()
                if each is model and step == 9:
                    armed.set()
                if step % 6 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    assert read.is_set()
    assert_same_state(model, eager)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_shapes_change_within_each_update(dropout, device):
    """The next batch is then recorded while the last one's backward pass is still being queued."""
    module = language_model(num_hidden_layers=4, attention_dropout=dropout).train()
    data = [padded(length) for length in (96, *random.Random(0).sample(range(20, 96), 23))]
    eager = copy.deepcopy(module).to(device)
    model = optimize(module, data[0], device, budget="1536KiB")
    for each in (eager, model):
        optimizer = adamw(each)
        seed()
        for step, batch in enumerate(data, 1):
            call(each, batch, device).loss.backward()
            if step % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_state(model, eager)
    report = model.report()
    assert report.offloaded_bytes + report.recomputed_bytes > 0 and report.plans_from_templates >= 12


@pytest.mark.gpu
def test_cudnn_builds_no_kernel_for_shapes_that_keep_changing():
    seed()
    module = Body(lambda self, x: REGULAR["attention"](self.layer(x)).float(), layer=nn.Linear(WIDTH, 64))
    data = [(torch.randn(3, 70, WIDTH),), *sequences(24)]
    model, eager = optimize(module, data[0], "cuda", amp="bf16"), module.cuda()
    for batch in data:
        with torch.autocast("cuda", torch.bfloat16):
            assert_close(call(model, batch, "cuda"), call(eager, batch, "cuda"), tolerance=2e-2)
    model.trace_next_step()
    train(model, data[-1:], "cuda")
    measured = [each for each in json.loads(model.timeline())["traceEvents"] if "attention" in each["name"]]
    assert measured and not any("cudnn" in each["name"] for each in measured)

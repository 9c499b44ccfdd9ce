"""What forked ranks hold and hand out: `python sharded_state.py FOLDER`. They share one import of torch."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers import it, which takes seconds.
import torch.distributed as dist
from adapters import from_files, llama, lora, size_of, text, tune
from torch import nn
from twins import adamw, assert_close, assert_same_state, batches, mean_square, mlp, optimize, seed, train

import memopt

WIDTH = 512  # The tracker also sees 10 kB outside the arena, which are two states of the generator.


def rows_of_rank(data):
    return [(x.chunk(dist.get_world_size())[dist.get_rank()],) for (x,) in data]


class WithLoss(nn.Module):
    """A loss outside the model would lie outside the arena, where the tracker counts it too."""

    def __init__(self):
        super().__init__()
        self.body = mlp(depth=6, width=WIDTH)

    def forward(self, x):
        return mean_square(self.body(x))


def check_tracker():
    own = rows_of_rank(batches(width=WIDTH))
    ample = optimize(WithLoss(), own[0])
    sizes = ample.report()
    short = optimize(WithLoss(), own[0], budget=(sizes.min_budget_bytes + sizes.resident_bytes) // 2)
    for model in (short, ample):
        with memopt.MemoryTracker(model) as tracker:
            train(model, own, criterion=lambda loss: loss)
        peak, measured = tracker.peak()["cpu"], model.report().peak_bytes
        assert abs(peak.total_bytes - measured) <= 0.02 * measured, (peak, measured)
        assert sum(peak.categories.values()) == peak.total_bytes
        assert peak.categories.keys() & {"gathered_parameters", "unreduced_gradients"}, peak
    shard = sizes.parameter_bytes / dist.get_world_size()
    assert_close(peak.categories["parameters"] / shard, 1.0, 0.01)
    assert_close(peak.categories["optimizer_state"] / shard, 2.0, 0.01)


def tied():
    module = mlp()
    module[2][0].weight = module[0][0].weight
    module[1][0].bias.requires_grad_(False)
    module.register_buffer("scale", torch.rand(3))
    module.register_buffer("count", torch.tensor(7))
    return module


def check_copy(state, eager, only_rank0, dtype):
    expected = {
        name: value.to(dtype) if dtype and value.is_floating_point() else value
        for name, value in eager.state_dict().items()
    }
    assert [(name, value.shape, value.dtype) for name, value in state.items()] == [
        (name, value.shape, value.dtype) for name, value in expected.items()
    ]
    if only_rank0 and dist.get_rank() > 0:
        assert all(value.is_meta for value in state.values())
        return
    assert_close(state, expected, 1e-2 if dtype else 1e-4)
    assert state["2.0.weight"].data_ptr() == state["0.0.weight"].data_ptr()
    for value in state.values():
        value.zero_()  # The next copy, or the training that follows, would show it.


def check_copies():
    eager, data = tied(), batches()
    own = rows_of_rank(data)
    model = optimize(copy.deepcopy(eager), own[0])
    ours, theirs = adamw(model), adamw(eager)
    for only_rank0, dtype in [(False, None), (True, None), (False, torch.bfloat16), (True, torch.float16)]:
        train(model, own, optimizer=ours)
        train(eager, data, optimizer=theirs)
        static = model.static_module(only_rank0=only_rank0, dtype=dtype)
        assert static[2][0].weight is static[0][0].weight
        assert [p.requires_grad for p in static.parameters()] == [p.requires_grad for p in eager.parameters()]
        check_copy(static.state_dict(), eager, only_rank0, dtype)
        check_copy(model.state_dict(only_rank0=only_rank0, dtype=dtype), eager, only_rank0, dtype)
    assert_same_state(model, eager)


def check_written_weights():
    """Each rank's lookups shorten other rows, and all must go on with the table that would be saved."""
    seed()
    count = dist.get_world_size()
    ids = torch.tensor([dist.get_rank()])
    model = optimize(nn.Embedding(count, 8, max_norm=1.0), (ids,))
    train(model, [(ids,)], lr=0.1)
    saved = nn.Embedding(count, 8, max_norm=1.0)
    saved.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert_close(model(torch.arange(count)), saved(torch.arange(count)))


def check_data_that_one_rank_keeps():
    eager, data = mlp(), batches(rows=8)
    model, kept = optimize(eager, rows_of_rank(data)[0]), []
    for each in model, eager:
        each[0][0].weight.data = values = torch.eye(each[0][0].in_features)
        kept += [values] if dist.get_rank() == 0 else []
    del values
    train(model, rows_of_rank(data))
    train(eager, data)
    assert_same_state(model, eager)
    assert_close(kept[:1], kept[1:])


def check_resuming_an_optimizer_on_the_host():
    def rmsprop(model):
        return torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)

    eager, data, folder = mlp(), batches(rows=8), f"{sys.argv[1]}/rmsprop{dist.get_world_size()}"
    first, second = (optimize(eager, rows_of_rank(data)[0]) for _ in range(2))
    train(first, rows_of_rank(data), optimizer=(_kept := rmsprop(first)))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    train(second, rows_of_rank(data), optimizer=rmsprop(second))
    train(eager, data * 2, optimizer=rmsprop(eager))
    assert_same_state(second, eager)


def check_evaluation_before_the_update():
    """The evaluation's large input takes the host memory that the stopped run had for its settings."""
    eager, data = mlp(), batches()
    own = rows_of_rank(data)
    model = optimize(copy.deepcopy(eager), own[0])
    ours, theirs = adamw(model, clip=0.01), adamw(eager)
    for (x,), (whole,) in zip(own, data, strict=True):
        mean_square(model(x)).backward()
        with torch.no_grad():
            model(x.repeat(64, 1))
        ours.step()
        ours.zero_grad()
        mean_square(eager(whole)).backward()
        assert_close(ours.grad_norm, nn.utils.clip_grad_norm_(eager.parameters(), 0.01).item())
        theirs.step()
        theirs.zero_grad()
    assert_same_state(model, eager)


def check_gradients():
    """Every rank sees the whole of each gradient, and any optimizer can use it."""
    data = batches(4)

    def run(model, own):
        parameters, seen = list(model.parameters()), []
        optimizers = torch.optim.SGD(parameters, 0.1), torch.optim.RMSprop(parameters, eps=1e-3)
        for step, (x,) in enumerate(own):
            for _ in range(1 + step // 2):
                mean_square(model(x)).backward()
            seen += [nn.utils.clip_grad_norm_(parameters, 0.1), [each.grad.clone() for each in parameters]]
            if step == 2:
                nn.utils.clip_grad_value_(parameters, 1e-3)
            optimizers[step % 2].step()
            model.zero_grad()
        return seen, model.state_dict()

    for reduce_in_fp32 in (False, True):
        assert_close(
            run(optimize(mlp(), None, reduce_in_fp32=reduce_in_fp32), rows_of_rank(data)), run(mlp(), data)
        )


def check_eight_bit_state():
    """Shards start in the middle of blocks, and their state still passes through a checkpoint exactly."""
    data, folder = batches(6, width=100), f"{sys.argv[1]}/eight_bit"
    own = rows_of_rank(data)
    eager = mlp(width=100)
    model, resumed = (optimize(eager, own[0], optimizer_state="8bit") for _ in range(2))
    optimizers = adamw(model, lr=1e-3), adamw(resumed, lr=1e-3)
    train(model, own[:3], optimizer=optimizers[0])
    model.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    assert train(model, own[3:], optimizer=optimizers[0]) == train(resumed, own[3:], optimizer=optimizers[1])
    train(eager, data, lr=1e-3)
    assert_close(model.state_dict(), eager.state_dict(), 2e-3)


def check_quantized_weights_from_files():
    base, folder = f"{sys.argv[1]}/base", Path(sys.argv[1], "lora")
    models = [
        optimize(lora(from_files(base)), text()[0], quantize="nf4", **options)
        for options in ({}, {"process_group": None})
    ]
    assert_close(*(tune(model, text()) for model in models))
    assert_close(*(model.state_dict() for model in models))
    models[0].save_checkpoint(folder)
    assert size_of(folder) < size_of(Path(base))
    for model in models:
        model.load_checkpoint(folder)


class TwoHeads(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 4)
        self.shift = nn.Buffer(torch.ones(4))

    def forward(self, x):
        y = super().forward(x) + self.shift
        return y.sum(), y.square().sum()


def check_disagreement():
    """Rank 1 strays, and all ranks are told so before any data passes between them."""
    strays, (x,) = dist.get_rank() == 1, batches()[0]
    with pytest.raises(memopt.Error, match="rank 1 disagrees"):
        optimize(mlp(), (x,), loss_scale_growth_interval=1 + strays)
    slips = {
        "reads the state": "rank 1 is gathering the model's state while rank 0 is training",
        "reads the moments": "rank 1 gathers another part",
        "skips backward": "rank 1 is training on a batch while rank 0 is running backward",
        "skips the update": "rank 1 is training on a batch while rank 0 is updating",
        "uses another result": r"(?s)rank 1 disagrees.*results \[1\]",
        "has another rate": r"(?s)rank 1 disagrees.*learning rate 0.5",
        "clips": r"(?s)rank 1 disagrees.*clipping at 2",
    }
    for slip, message in slips.items():
        own = slip if strays else None
        seed()
        model = optimize(TwoHeads(x.size(1)), (x,))
        optimizer = adamw(model, lr=0.5 if own == "has another rate" else 0.1, clip=1 + (own == "clips"))
        with pytest.raises(RuntimeError, match=message):
            for _ in range(2):
                loss = model(x)[own == "uses another result"]
                if own != "skips backward":
                    loss.backward()
                if own != "skips the update":
                    optimizer.step()
                optimizer.zero_grad()
                if own == "reads the moments":
                    optimizer.state_dict()
                elif own == "reads the state" or slip == "reads the moments":
                    model.state_dict()


def run_rank(rank, count, folder):
    dist.init_process_group("gloo", f"file://{folder}/store{count}", rank=rank, world_size=count)
    for check in (
        check_tracker,
        check_copies,
        check_written_weights,
        check_data_that_one_rank_keeps,
        check_resuming_an_optimizer_on_the_host,
        check_evaluation_before_the_update,
        check_gradients,
        check_eight_bit_state,
        check_quantized_weights_from_files,
        check_disagreement,
    ):
        check()
    dist.destroy_process_group()


torch.set_num_threads(1)
llama().save_pretrained(f"{sys.argv[1]}/base")
for count in (2, 4):
    torch.multiprocessing.start_processes(run_rank, (count, sys.argv[1]), count, start_method="fork")
    print(f"{count} ranks pass")

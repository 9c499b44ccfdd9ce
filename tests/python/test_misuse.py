"""Uses that would give a wrong result in silence either work or raise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from twins import WIDTH, assert_close, assert_same_state, batches, mean_square, mlp, optimize, train

import memopt


class Attends(nn.Linear):
    def forward(self, x):
        x = super().forward(x)[None]
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


@pytest.mark.parametrize(
    "module",
    [mlp(dropout=0.5), nn.BatchNorm1d(WIDTH), Attends(WIDTH, WIDTH)],
    ids=["dropout", "norm", "attention"],
)
def test_a_program_that_was_exported_for_training_refuses_eval(module):
    model = optimize(torch.export.export(module, batches()[0]), batches()[0]).train()
    with pytest.raises(memopt.Error, match="exported in training mode"):
        model.eval()
    assert model.training


def test_a_program_switches_modes_only_if_they_make_no_difference():
    def exported(module):
        return optimize(torch.export.export(module, batches()[0]), batches()[0])

    with pytest.raises(memopt.Error, match="exported in evaluation mode"):
        exported(mlp(dropout=0.5).eval()).eval().train()
    module = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH, track_running_stats=False))
    assert_close(exported(module).eval()(*batches()[0]), module.eval()(*batches()[0]))


def test_distributed_data_parallel_is_refused_inside_and_outside():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(memopt.Error, match="DistributedDataParallel"):
            optimize(nn.parallel.DistributedDataParallel(mlp()), batches()[0])
        wrapped = nn.parallel.DistributedDataParallel(optimize(mlp(), batches()[0]), init_sync=False)
        with pytest.raises(memopt.Error, match="DistributedDataParallel"):
            wrapped(*batches()[0])
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_another_thread_may_use_the_model_while_it_trains(mode):
    eager, data, done = mlp(), batches(20), threading.Event()
    model = optimize(eager, data[0], mode=mode)
    is_seeded = threading.Event()  # A call would take the seed that `train` sets for the model's own doing.

    def criterion(result):
        is_seeded.set()
        return mean_square(result)

    def look():
        is_seeded.wait(60)
        while not done.wait(0.001):
            with torch.no_grad():
                model(*data[0])
            assert all(value.any() for value in model.state_dict().values())

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            losses = train(model, data, criterion=criterion)
        finally:
            done.set()
        looking.result()
    assert_close(losses, train(eager, data))
    assert_same_state(model, eager)


def test_a_draw_that_disturbs_a_replay_is_an_error():
    disturbs = threading.Event()

    @torch.library.custom_op("misuse::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
    def noise(x: torch.Tensor) -> torch.Tensor:
        if disturbs.is_set():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(torch.rand, 1).result()
        return torch.rand_like(x)

    class Noisy(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return x * noise(x.detach()).expand(64, -1, -1).sin().mean(0)

    module = nn.Sequential(*(Noisy(WIDTH, WIDTH) for _ in range(8)))
    model = optimize(module, batches(rows=64)[0], recompute="always")
    result = model(*batches(rows=64)[0])
    disturbs.set()
    with pytest.raises(memopt.Error, match="another thread drew"):
        result.sum().backward()


def test_an_adapter_that_is_added_later_without_values_is_named():
    model = optimize(mlp(), batches()[0])
    model.append(nn.Linear(WIDTH, WIDTH, device="meta"))
    with pytest.raises(memopt.Error, match=r"3\.weight was added after optimize"):
        model(*batches()[0])

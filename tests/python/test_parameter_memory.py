"""Code that reaches the memory of a parameter or a gradient directly reads and writes the real values."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from twins import MODES, WIDTH, Body, adamw, assert_close, assert_same_state, batches, mlp, optimize, train

import memopt

WRITES = {
    "storage": lambda tensor: tensor.untyped_storage().fill_(0),
    "a tensor on its storage": lambda tensor: torch.empty(0).set_(tensor.untyped_storage())[::3].mul_(2),
    "from_numpy": lambda tensor: torch.from_numpy(tensor.detach().numpy()).mul_(0.5),
    "numpy of a view": lambda tensor: tensor.detach()[3:5].numpy().fill(0.25),
    "asarray": lambda tensor: np.asarray(tensor.detach()).fill(0.125),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()).neg_(),
}


@pytest.fixture
def pair():
    return optimize(mlp(), batches()[0]), mlp()


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_parameter_reaches_the_model(name, pair):
    for one in pair:
        train(one, batches(1))
        WRITES[name](one[1][0].weight)
    assert_close(*(train(one, batches()) for one in pair))
    for one in pair:
        WRITES[name](one[0][0].weight)
    assert_same_state(*pair)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_gradient_reaches_the_update(name, pair):
    for one in pair:
        one(*batches()[0]).sum().backward()
        WRITES[name](one[1][0].weight.grad)
        nn.utils.clip_grad_norm_(one.parameters(), 0.5)
        torch.optim.SGD(one.parameters(), lr=1).step()
    assert_same_state(*pair)


@MODES
def test_an_array_stays_a_view_through_training_and_loading(mode):
    def run(model):
        array, optimizer, seen = model[1][0].weight.detach().numpy(), adamw(model), []
        for batch in batches():
            array[0] += 1
            train(model, [batch], optimizer=optimizer)
            seen.append(array.copy())
        array[1] = 0
        model.load_state_dict(mlp().state_dict())
        seen.append(array.copy())
        model[1][0].weight.data = torch.ones(WIDTH, WIDTH)
        array[2] = 0
        return [*seen, array, model.state_dict()]

    assert_close(run(optimize(mlp(), batches()[0], mode=mode)), run(mlp()))


def test_a_checkpoint_has_the_write(pair, tmp_path):
    for one in pair:
        WRITES["from_numpy"](one[0][0].bias)
    pair[0].save_checkpoint(tmp_path)
    resumed = optimize(mlp(), None)
    resumed.load_checkpoint(tmp_path)
    assert_same_state(resumed, pair[1])


def test_elements_that_are_not_written_keep_their_masters(device):
    model = optimize(mlp().bfloat16(), None, device, amp="bf16")
    train(model, [(x.bfloat16(),) for (x,) in batches()], device)
    expected = model.state_dict(dtype=torch.float32)
    model[0][0].bias.untyped_storage()[:4].fill_(0)
    expected["0.0.bias"][:2] = 0
    assert_close(model.state_dict(dtype=torch.float32), expected, tolerance=0)


def test_the_host_copy_goes_when_nothing_uses_it(pair):
    storage = weakref.ref(pair[0][0][0].weight.untyped_storage())
    train(pair[0], batches(1))
    assert storage() is None


def test_a_resized_storage_is_refused(pair):
    pair[0][0][0].weight.untyped_storage().resize_(0)
    with pytest.raises(memopt.Error, match=r"storage of 0\.0\.weight has been resized"):
        train(pair[0], batches(1))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_write_through_numpy_inside_the_model_is_refused():
    def forward(self, x):
        array = self.layers[0][0].bias.detach().numpy()
        torch.from_numpy(array).zero_()
        return self.layers(x)

    with pytest.raises(memopt.Error, match=r"numpy\(\)|writes to a tensor"):
        optimize(Body(forward, layers=mlp()), batches()[0])


def test_saving_keeps_tensors_that_do_not_fit_in_the_offload_folder(device, tmp_path, monkeypatch):
    monkeypatch.setattr("memopt._host_memory.CopySpill.has_room_for", lambda *_: False)
    eager, folder = mlp(width=512), tmp_path / "offload"
    folder.mkdir()
    model = optimize(eager, None, device, offload_dir=folder)

    def mapped_files():
        return Path("/proc/self/maps").read_text().count(str(folder))

    before = mapped_files()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    torch.save(model.state_dict(), tmp_path / "pickle")
    assert mapped_files() == before + 3
    for loaded in safetensors.torch.load_file(tmp_path / "weights"), torch.load(tmp_path / "pickle"):
        assert_close(loaded, dict(eager.state_dict()), tolerance=0)
    for one in (model, eager):
        WRITES["storage"](one[0][0].weight)
    model.save_checkpoint(tmp_path / "checkpoint")
    assert mapped_files() <= before
    assert_same_state(model, eager)

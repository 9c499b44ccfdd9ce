"""Checkpoints keep the optimizer's settings, and a run that diverges cannot replace a good one."""

from pathlib import Path
from typing import Any

import pytest
import torch
from twins import adamw, assert_close, batches, mlp, optimize, train

import memopt


def grouped(model: memopt.OptimizedModule, **settings: Any) -> memopt.AdamW:
    parameters = list(model.parameters())
    return memopt.AdamW([{"params": parameters[::2]}, {"params": parameters[1::2]}], **settings)


def settings_of(optimizer: memopt.AdamW) -> list[dict[str, Any]]:
    return [group | {"params": None} for group in optimizer.param_groups]


@pytest.mark.parametrize("made", ["before", "after"])
def test_each_group_gets_its_settings_back(made: str, tmp_path: Path) -> None:
    first, second = (optimize(mlp(), batches()[0]) for _ in range(2))
    optimizer = grouped(first, eps=1e-4, clip=0.05)
    optimizer.param_groups[1].update(weight_decay=0.3, name="biases")
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=[0.02, 0.05], total_steps=9)
    for batch in batches():
        train(first, [batch], optimizer=optimizer)
        schedule.step()
    first.save_checkpoint(tmp_path)

    resumed = grouped(second) if made == "before" else None
    second.load_checkpoint(tmp_path)
    resumed = resumed or grouped(second)

    assert settings_of(resumed) == settings_of(optimizer)
    assert train(second, batches(), optimizer=resumed) == train(first, batches(), optimizer=optimizer)
    assert grouped(second).param_groups[0]["lr"] == 1e-3  # A later optimizer starts afresh.


def test_groups_that_do_not_match_are_refused_unless_they_keep_their_settings(tmp_path: Path) -> None:
    model = optimize(mlp(), batches()[0])
    optimizer = grouped(model)
    optimizer.param_groups[1]["lr"] = 0.5
    model.save_checkpoint(tmp_path)
    optimizer = adamw(model, lr=0.25)
    train(model, batches(), optimizer=optimizer)
    trained = model.state_dict()

    with pytest.raises(memopt.Error, match="settings=False"):
        model.load_checkpoint(tmp_path)
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)
    assert model.load_checkpoint(tmp_path, settings=False) == 0
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("mode", ["planned", "paged"])
def test_a_nan_batch_gets_a_notice_and_cannot_replace_the_checkpoint(mode: str, tmp_path: Path) -> None:
    notices: list[str] = []
    model = optimize(mlp(), batches()[0], mode=mode, notice=notices.append)
    optimizer = adamw(model)
    train(model, batches(), optimizer=optimizer)
    model.save_checkpoint(tmp_path)
    files = sorted(tmp_path.iterdir())

    train(model, [(batches()[0][0] * torch.nan,), *batches()], optimizer=optimizer)

    assert notices == ["the gradients of step 4 are not finite, so neither are the weights from here on"]
    with pytest.raises(memopt.Error, match="checkpoint of step 3"):
        model.save_checkpoint(tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    assert model.load_checkpoint(tmp_path) == 3
    assert torch.tensor(train(model, batches(), optimizer=optimizer)).isfinite().all()


CHANGES = {
    "replaced": lambda model: setattr(model[0][0], "bias", torch.nn.Parameter(torch.ones(32), False)),
    "tied": lambda model: setattr(model[0][0], "bias", model[1][0].bias),
    "removed": lambda model: setattr(model[0][0], "bias", None),
    "added": lambda model: setattr(model[0][0], "more", torch.nn.Parameter(torch.ones(32), False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_checkpoints_are_refused_while_the_module_has_other_parameters(change: str, tmp_path: Path) -> None:
    data = batches()
    model = optimize(mlp(), data[0])
    model.save_checkpoint(tmp_path)
    own = dict(model[0][0]._parameters)
    train(model, data)
    CHANGES[change](model)
    for use in (model.save_checkpoint, model.load_checkpoint):
        with pytest.raises(memopt.Error, match=r"0\.0\.(bias|more) has been replaced.*\nhint: "):
            use(tmp_path)
    model[0][0]._parameters = own
    model.load_checkpoint(tmp_path)
    assert_close(train(model, data), train(mlp(), data))

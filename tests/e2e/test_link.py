"""The command's ways to copy less of the frozen weights: compression, and an embedding's rows."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from catalog import Model
from test_checkpoints import train
from tool import mem_opt
from torch import Tensor, nn

WIDTH, TIGHT = 256, "1MiB"


class Net(nn.Module):
    """Its table takes 4 MiB, and its frozen matrices 2 MiB."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(8192, WIDTH).requires_grad_(False)
        self.frozen = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(16))).requires_grad_(False)
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.table(tokens)
        for layer in self.frozen:
            hidden = hidden + layer(hidden)
        loss: Tensor = self.head(hidden).float().square().mean()
        return loss


@pytest.fixture
def model(tmp_path: Path) -> Model:
    torch.manual_seed(0)
    made = Model("net", tmp_path / "net.pt", tmp_path / "batches.pt", eager_bytes=0, traced=False)
    torch.jit.script(Net().bfloat16()).save(str(made.path))
    torch.save([(torch.arange(8) * 1000 + step,) for step in range(4)], made.inputs)
    return made


def test_a_stored_plan_and_a_checkpoint_give_the_resident_run(
    model: Model, device: str, tmp_path: Path
) -> None:
    resident = train(model, 4, "--exact", device=device).succeeded().json
    first_loss = torch.jit.load(model.path).to(device)(torch.arange(8, device=device) * 1000).item()
    assert resident["compressed_weight_bytes"] == 0 and resident["losses"][0] == pytest.approx(first_loss)

    planned = replace(model, path=tmp_path / "planned.pt")
    flags = ["--exact", "--device", device, "--budget", TIGHT]
    mem_opt("optimize", *model.arguments, *flags, "-o", planned.path).succeeded()
    first = train(planned, 2, "--checkpoint", tmp_path / "run", device=device, budget=TIGHT).succeeded().json
    assert first["used_stored_plan"] and first["to_device_bytes"] < 1.5 * 2**20
    assert 0 < first["compressed_bytes"] < 0.7 * first["compressed_weight_bytes"]

    resumed = ["--resume", tmp_path / "run", "--save", tmp_path / "trained.pt"]
    second = train(planned, 4, *resumed, device=device, budget=TIGHT).succeeded().json
    assert first["losses"] + second["losses"] == resident["losses"]
    saved, original = (torch.jit.load(path).state_dict() for path in (tmp_path / "trained.pt", model.path))
    assert all(saved[name].equal(value) for name, value in original.items() if not name.startswith("head"))


def test_several_ranks_keep_their_shards_plain(model: Model, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sharded = train(model, 2, "--world-size", 2, budget="7MiB").succeeded().json
    assert sharded["compressed_weight_bytes"] == 0
    assert sharded["losses"] == pytest.approx(train(model, 2).succeeded().json["losses"], rel=0.02)

"""`mem-opt optimize` for a card that is not here, on a model that has no weights."""

import json

import pytest
import torch
from tool import FAILED, TOO_SMALL, USAGE, mem_opt
from torch import nn


class Mixed(nn.Module):
    """Most of its operators have no meta kernel outside Python."""

    def __init__(self, width=4096):
        super().__init__()
        self.table = nn.Embedding(50_000, width)
        self.block = nn.TransformerEncoderLayer(width, 32, 4 * width, batch_first=True)
        self.image = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4))

    def forward(self, ids):
        return self.image(self.block(self.table(ids)).unsqueeze(1)).float().square().mean()


class Tied(nn.Module):
    """Its head is its table, one layer has two names, and two others only look alike."""

    def __init__(self):
        super().__init__()
        self.table, shared = nn.Embedding(1000, 64), nn.Linear(64, 64)
        self.layers = nn.Sequential(shared, nn.Linear(64, 64), shared, nn.Linear(64, 64))
        self.head = nn.Linear(64, 1000, bias=False)
        self.head.weight = self.table.weight
        self.unused = nn.Linear(64, 64)

    def forward(self, ids):
        return self.head(self.layers(self.table(ids))).float().square().mean()


def exported(model, folder, device="meta"):
    ids = torch.zeros(4, 2048, dtype=torch.long)
    torch.export.save(torch.export.export(model, (ids.to(device),)), folder / "model.pt2")
    torch.save([(ids,)], folder / "batches.pt")
    return folder / "model.pt2", "--inputs", folder / "batches.pt", "--json"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    with torch.device("meta"):
        model = Mixed()
    return exported(model, tmp_path_factory.mktemp("estimates"))


def test_tied_weights_count_once_without_their_data(tmp_path):
    found = {}
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = Tied()
        run = mem_opt("optimize", *exported(model, tmp_path, device), "--machine", "rtx-4090")
        found[device] = run.succeeded().json

    assert found["meta"]["parameter_count"] == sum(weight.numel() for weight in model.parameters())
    assert found["meta"]["sweep"] == found["cpu"]["sweep"]


def test_a_sweep_needs_neither_the_weights_nor_a_gpu(arguments):
    run = mem_opt("optimize", *arguments, "--machine", "RTX 4090", "--sweep").succeeded()

    rows = run.json["sweep"]
    assert (run.json["machine"], run.json["is_estimate"]) == ("rtx-4090", True)
    assert run.json["resident_bytes"] > 14 * run.json["parameter_count"] > 5 * 2**30
    assert len(rows) > 1
    assert rows[0]["host_bytes"] > rows[-1]["host_bytes"]
    assert rows[0]["device_bytes"] < rows[-1]["device_bytes"]
    assert "estimates from the card's specifications" in run.stderr


def test_an_edited_card_is_another_machine(arguments, tmp_path):
    card = json.loads(mem_opt("machine", "rtx-4090").succeeded().stdout)
    card["name"], card["gpu"]["memory_bytes"] = "small", 6 * 2**30
    (file := tmp_path / "small.json").write_text(json.dumps(card))

    result = mem_opt("optimize", *arguments, "--machine", file).succeeded().json

    (row,) = result["sweep"]
    assert result["machine"] == "small"
    assert 5 * 2**30 < row["device_bytes"] < 6 * 2**30


def test_a_budget_that_is_too_small_names_the_smallest(arguments):
    run = mem_opt("optimize", *arguments, "--machine", "t4", "--budget", "0.1%")

    assert "by an estimate for t4" in run.refused(TOO_SMALL)
    assert run.json["min_budget_bytes"] > 2**24


def test_an_estimate_is_neither_stored_nor_run(arguments, tmp_path):
    stored = mem_opt("optimize", *arguments, "--machine", "h100", "-o", tmp_path / "planned.pt")
    trained = mem_opt("train", *arguments, "--machine", "h100", "--budget", "1GiB", "--steps", 1)

    assert "has no plan to write" in stored.refused(USAGE)
    assert "meta or fake" in trained.refused(FAILED)


def test_an_unknown_card_lists_the_known_ones(arguments):
    assert "rtx-3090, rtx-4090" in mem_opt("optimize", *arguments, "--machine", "4070").refused(FAILED)

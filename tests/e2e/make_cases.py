"""Small TorchScript training cases, one per trait that tends to break memory optimisers.

Usage: python make_cases.py OUTDIR [NAME ...]

For each case this writes
  NAME.pt           the TorchScript module, saved in train mode
  NAME.batches.pt   a list of four tuples of input tensors
  NAME.expected.pt  "losses", "grad_norms" and "state_dict" after four AdamW steps on the reloaded module,
                    and "eager_bytes", the memory that eager training holds
"""

import argparse
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import torchscript
from torch import Tensor, nn

torchscript.restore()

WIDTH, DEPTH, BATCH, SEQ, VOCAB, STEPS = 128, 8, 16, 12, 96, 4
Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    make_inputs: Callable[[int], Batch]  # The seed is the step number; step 0 is the example.
    how: Literal["trace", "script"]
    note: str


def linear() -> nn.Linear:
    layer = nn.Linear(WIDTH, WIDTH)
    nn.init.orthogonal_(layer.weight)  # Keeps gradients far above AdamW's epsilon at any depth.
    return layer


def stack(after: Callable[[], nn.Module] = nn.Tanh, depth: int = DEPTH) -> nn.Sequential:
    return nn.Sequential(*(m for _ in range(depth) for m in (linear(), after())))


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * WIDTH**-0.5)


class Mlp(nn.Module):
    """Regresses y on x through `body`. Keyword arguments become submodules, parameters or buffers."""

    def __init__(self, body: nn.Module | None = None, **members: Any) -> None:
        super().__init__()
        self.body = stack() if body is None else body
        for name, member in members.items():
            is_buffer = isinstance(member, Tensor) and not isinstance(member, nn.Parameter)
            setattr(self, name, nn.Buffer(member) if is_buffer else member)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.body(x), y)


class Repeated(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.shared(self.body(self.shared(self.shared(x).tanh()))), y)


class NoLeaf(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.body(x @ self.matrix) + self.offset, y)


class BorrowingChild(nn.Module):
    def forward(self, x: Tensor, matrix: Tensor) -> Tensor:
        return F.linear(x, matrix)


class Hanging(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.child(self.body(x), self.matrix), y)


class Tied(Mlp):
    def __init__(self) -> None:
        super().__init__(embed=nn.Embedding(VOCAB, WIDTH), head=nn.Linear(WIDTH, VOCAB))
        self.embed.weight = self.head.weight = weight(VOCAB, WIDTH)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(self.embed(ids))).flatten(0, 1), labels.flatten())


class Lookup(Mlp):
    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.body(self.embed(ids)).flatten(0, 1), labels.flatten())


class OddShapes(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = torch.cat([self.body(x) * self.gain.exp(), F.linear(x, self.empty)], dim=1)
        return F.mse_loss(h, y) + self.odd.square().sum()


class IntBuffers(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.calls.add_(1)
        h = self.body(x.index_select(1, self.order)).masked_fill(self.hidden, 0.0)
        return F.mse_loss(h * (self.calls % 3 + 1), y)


class SpectralLinear(nn.Module):
    """Written by hand because a trace of nn.utils.spectral_norm loses its no_grad block."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.u = weight(WIDTH, WIDTH), layer.bias, nn.Buffer(torch.randn(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            F.normalize(self.weight @ v, dim=0, out=self.u)
        return F.linear(x, 2.0 * self.weight / (self.u @ self.weight @ v), self.bias)


class StepCounter(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.step += 1
        return F.mse_loss(self.body(x) * min(1.0, self.step / 3), y)


class MixedDtypes(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.body(x * self.low.float())
        return F.mse_loss(self.high(h.double()).float(), y)


class InplaceViews(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.body(x).clone()
        left, right = h[:, :64], h[:, 64:]
        left.mul_(0.5)
        h.t()[70].zero_()
        h[::2] += 1.0  # Both views must observe this write.
        return F.mse_loss(h, y) + (left * right).mean() + (h[:, :16] * h[:, :16].t()).mean()


class Recurrent(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.body(self.widen(self.rnn(x)[0])), y)


class Stats(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        h = self.body(x)
        return {"loss": F.mse_loss(h, y), "aux": self.probe(h), "best": h.argmax(1)}


class Nested(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor], int]:
        h = self.body(x)
        return F.mse_loss(h, y), None, [h, x], x.size(0)


class BakedDevice(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        ramp = torch.arange(x.size(1), device=x.device).float().cos()
        table = torch.tensor([0.5, 1.5] * (WIDTH // 2))
        return F.mse_loss(self.body(x * table.to(x.device) + ramp) + torch.ones_like(x), y)


class Branch(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.body(x)
        return F.mse_loss(self.high(h) if bool(x.mean() > 0) else self.low(h), y)


class ItemScale(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.body(x / float(x.abs().max().item())), y)


class Experts(Mlp):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.body(x)
        score, choice = (self.router(h) + 4.0 * y[:, :1] * self.tilt).softmax(1).max(1)
        out = torch.zeros_like(y)
        for index, expert in enumerate(self.experts):
            rows = torch.nonzero(choice == index).flatten()
            if rows.numel() > 0:
                out.index_add_(0, rows, expert(h[rows]) * score[rows].unsqueeze(1))
        return F.mse_loss(out, y)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(self.conv(x))
        h += x
        return h.relu_()


def resnet() -> Mlp:
    blocks = [Residual(48) for _ in range(DEPTH)]
    tail = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, WIDTH)]
    return Mlp(nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), nn.MaxPool2d(2), *blocks, *tail))


def frozen() -> Mlp:
    model = Mlp()
    for part in (model.body[0], model.body[6], model.body[10].weight, model.body[12].bias):
        part.requires_grad_(False)
    return model


def reparametrised(wrap: Callable[[nn.Linear], nn.Module]) -> Mlp:
    return Mlp(nn.Sequential(*(wrap(m) if isinstance(m, nn.Linear) else m for m in stack())))


def batch_norms() -> Mlp:
    norms = [nn.BatchNorm1d(WIDTH, momentum=None), nn.BatchNorm1d(WIDTH).eval(), nn.BatchNorm1d(WIDTH)]
    norms.append(norms[-1])
    return Mlp(nn.Sequential(*(m for norm in norms for m in (stack(depth=2), norm))))


def encoder() -> Mlp:
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True) for _ in range(4)]
    return Mlp(nn.Sequential(*layers))


def normal(seed: int, *shapes: tuple[int, ...]) -> Batch:
    generator = torch.Generator().manual_seed(1000 + seed)
    return tuple(torch.randn(shape, generator=generator) for shape in shapes)


def rows(seed: int, count: int = BATCH) -> Batch:
    return normal(seed, (count, WIDTH), (count, WIDTH))


def sequences(seed: int, length: int = SEQ) -> Batch:
    return normal(seed, (4, length, WIDTH), (4, length, WIDTH))


def images(seed: int) -> Batch:
    return normal(seed, (4, 3, 12, 12), (4, WIDTH))


def tokens(seed: int) -> Batch:
    generator = torch.Generator().manual_seed(1000 + seed)
    ids, labels = (torch.randint(VOCAB, (4, SEQ), generator=generator) for _ in range(2))
    return ids, labels.masked_fill(ids % 5 == 0, -100)


def alternating(seed: int) -> Batch:
    return tuple(t + (-1.5 if seed % 2 else 1.5) for t in rows(seed))


def awkward(seed: int) -> Batch:
    (wide,) = normal(seed, (WIDTH + 1, 2 * BATCH))
    return wide[1:, ::2].t(), wide[:-1, 0].expand(BATCH, WIDTH)


def traced(build: Callable[[], nn.Module], note: str, inputs: Callable[[int], Batch] = rows) -> Case:
    return Case(build, inputs, "trace", note)


def scripted(build: Callable[[], nn.Module], note: str, inputs: Callable[[int], Batch] = rows) -> Case:
    return Case(build, inputs, "script", note)


CASES: dict[str, Case] = {
    "repeated_computed_layers": traced(lambda: Repeated(shared=linear()), "one layer called three times"),
    "no_leaf_module": traced(
        lambda: NoLeaf(matrix=weight(WIDTH, WIDTH), offset=weight(WIDTH)), "parameters on a non-leaf module"
    ),
    "hanging_param": traced(
        lambda: Hanging(child=BorrowingChild(), matrix=weight(WIDTH, WIDTH)),
        "a child uses its parent's weight",
    ),
    "resnet_batchnorm": traced(resnet, "running statistics must advance once per step", images),
    "channels_last": traced(
        lambda: resnet().to(memory_format=torch.channels_last), "channels_last weights, NCHW input", images
    ),
    "batchnorm_modes": scripted(batch_norms, "cumulative, eval-mode and twice-called BatchNorm"),
    "tied_weights": traced(Tied, "embedding and head are one tensor; some labels are ignored", tokens),
    "unused_parameters": traced(lambda: Mlp(spare=linear()), "no gradient, so no weight decay either"),
    "frozen_parameters": traced(frozen, "frozen first layer, middle layer, lone weight and lone bias"),
    "odd_shape_parameters": traced(
        lambda: OddShapes(gain=weight(), empty=weight(0, WIDTH), odd=weight(7)), "0-dim, empty and odd sizes"
    ),
    "mixed_dtypes": traced(
        lambda: MixedDtypes(low=nn.Parameter(torch.randn(WIDTH).bfloat16() / 8), high=linear().double()),
        "bfloat16, float32 and float64 parameters",
    ),
    "spectral_norm": scripted(
        lambda: reparametrised(SpectralLinear), "a buffer written by out= and then read"
    ),
    "sparse_embedding": traced(
        lambda: Lookup(embed=nn.Embedding(VOCAB, WIDTH, sparse=True)),
        "sparse gradient; AdamW refuses it, so the reference densifies it",
        tokens,
    ),
    "int_bool_buffers": traced(
        lambda: IntBuffers(
            order=torch.randperm(WIDTH), hidden=torch.rand(WIDTH) < 0.2, calls=torch.tensor(2**40)
        ),
        "index, mask and counter buffers; the counter does not fit a float32",
    ),
    "int_attribute": scripted(lambda: StepCounter(step=0), "a plain int attribute changes every step"),
    "dropout": traced(lambda: Mlp(stack(lambda: nn.Dropout(0.2))), "recomputation must reuse the masks"),
    "inplace_views": traced(
        lambda: InplaceViews(stack(lambda: nn.ELU(inplace=True))), "writes through overlapping views"
    ),
    "lstm": scripted(
        lambda: Recurrent(
            rnn=nn.LSTM(WIDTH, 16, 2, batch_first=True, bidirectional=True), widen=nn.Linear(32, WIDTH)
        ),
        "weights are also held in a list attribute; fused kernels keep a workspace",
        sequences,
    ),
    "attention": traced(encoder, "packed projections, out_proj read by its parent, dropout", sequences),
    "dict_output": traced(
        lambda: Stats(probe=linear()), "dict output; one layer feeds only a non-loss entry"
    ),
    "nested_output": scripted(Nested, "tuple output with None, a list, an input and an int"),
    "baked_device": traced(BakedDevice, "the trace holds CPU device constants and a tensor constant"),
    "strided_inputs": traced(Mlp, "inputs are offset, transposed and expanded views of one storage", awkward),
    "short_last_batch": traced(
        Mlp, "the last batch has one row", lambda s: rows(s, 1 if s == STEPS - 1 else BATCH)
    ),
    "varying_length": traced(
        Mlp, "later batches outgrow the example", lambda s: sequences(s, SEQ + 5 * (s % 3))
    ),
    "data_branch": scripted(
        lambda: Branch(high=linear(), low=linear()), "the branch taken alternates between steps", alternating
    ),
    "item_scalar": scripted(ItemScale, "a value read with item() is fed back as a scalar"),
    "moe_routing": scripted(
        lambda: Experts(
            router=nn.Linear(WIDTH, 4),
            tilt=torch.linspace(-0.3, 0.3, 4),
            experts=nn.ModuleList(linear() for _ in range(4)),
        ),
        "row counts per expert vary, and idle experts get no gradient",
        alternating,
    ),
}


def loss_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return next(iter(output.values())) if isinstance(output, dict) else output[0]


def train(module: nn.Module, batches: Iterable[Batch]) -> dict[str, Any]:
    """Runs the reference steps, leaving each submodule's train/eval flag as it was saved."""
    parameters = list(module.parameters())  # Lists a tied parameter once, so it is stepped once.
    optimizer = torch.optim.AdamW(
        parameters, lr=1e-3, weight_decay=1.0
    )  # Large enough to show in four steps.
    losses, grad_norms = [], []
    torch.manual_seed(0)
    with torch.jit.optimized_execution(False):  # The optimising executor can depart from eager under dropout.
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(module(*batch))
            loss.backward()
            for parameter in parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
            norms = [p.grad.double().norm() for p in parameters if p.grad is not None]
            grad_norms.append(torch.stack(norms).norm().item())  # Adam alone would hide a wrong scale.
            optimizer.step()
            losses.append(loss.item())
    return {"losses": losses, "grad_norms": grad_norms, "state_dict": dict(module.state_dict())}


def eager_bytes(module: nn.Module, batch: Batch) -> int:
    """Weights, gradients, both AdamW moments, and the activations that autograd saves."""
    weights = {p.untyped_storage().data_ptr() for p in module.parameters()}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.jit.optimized_execution(False), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        module(*batch)
    activations = sum(t.untyped_storage().nbytes() for address, t in saved.items() if address not in weights)
    return activations + sum(p.nbytes * (4 if p.requires_grad else 1) for p in module.parameters())


def build(case: Case) -> nn.Module:
    torch.manual_seed(1)
    return case.build()


def export(case: Case, device: str = "cpu") -> torch.jit.ScriptModule:
    model = build(case).to(device)
    if case.how == "script":
        return torch.jit.script(model)
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    example = tuple(tensor.to(device) for tensor in case.make_inputs(0))
    module = torch.jit.trace(model, example, check_trace=False, strict=False)
    model.load_state_dict(initial)  # Tracing ran forward once, which may have changed the state.
    return module


def write(name: str, case: Case, out: Path) -> list[float]:
    """Writes one case, checking that the saved module trains as its Python source does."""
    batches = [case.make_inputs(step) for step in range(STEPS)]
    export(case).save(str(out / f"{name}.pt"))
    torch.save(batches, out / f"{name}.batches.pt")
    expected = train(torch.jit.load(out / f"{name}.pt"), batches)
    model = build(case)
    source = train(model, batches)
    source["state_dict"].update(model.named_buffers())  # Saving makes every buffer persistent.
    torch.testing.assert_close(expected, source, rtol=1e-5, atol=1e-6)
    expected["eager_bytes"] = eager_bytes(torch.jit.load(out / f"{name}.pt"), batches[0])
    torch.save(expected, out / f"{name}.expected.pt")
    return expected["losses"]


def main(cases: Mapping[str, Case]) -> None:
    parser = argparse.ArgumentParser(description="Write TorchScript training cases and their references.")
    parser.add_argument("outdir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"default: all of {', '.join(cases)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in cases]:
        parser.error(f"unknown cases: {', '.join(unknown)}")
    args.outdir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    for name in args.names or cases:
        losses = write(name, cases[name], args.outdir)
        print(f"{name:26}{cases[name].how:8}" + " ".join(f"{loss:.5f}" for loss in losses))


if __name__ == "__main__":
    main(CASES)

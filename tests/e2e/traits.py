"""Small models, one for each way in which a model can alias, change or depend on its tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, ROWS = 64, 8


def matrix(rows=WIDTH):
    return torch.randn(rows, WIDTH) * WIDTH**-0.5


class Base(nn.Module):
    """Keyword arguments become submodules, parameters or buffers. The body makes the budget matter."""

    def __init__(self, **members):
        super().__init__()
        self.body = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
        for name, member in members.items():
            is_buffer = isinstance(member, Tensor) and not isinstance(member, nn.Parameter)
            setattr(self, name, nn.Buffer(member) if is_buffer else member)

    def loss(self, h: Tensor, y: Tensor):
        return F.mse_loss(self.body(h) + h, y)


class StridedWeights(Base):
    def __init__(self):
        both = matrix(2 * WIDTH)
        super().__init__(
            even=nn.Parameter(both[::2]),
            odd=nn.Parameter(both[1::2].t()),
            row=torch.ones(WIDTH).expand(ROWS, -1),
        )

    def forward(self, x, y, ids):
        self.row[0].mul_(0.9)  # Every row must see this.
        return self.loss(x @ self.even @ F.dropout(self.odd * 1, 0.2) * self.row.clone(), y)


class OverlappingWeights(Base):
    def __init__(self):
        both = matrix(WIDTH + 5)
        super().__init__(
            upper=nn.Parameter(both[:WIDTH]),
            lower=nn.Parameter(both[5:].t()),
            frozen=nn.Parameter(both[2], requires_grad=False),
            column=both[:WIDTH, 3],
        )

    def forward(self, x, y, ids):
        return self.loss(x @ self.upper @ self.lower + self.frozen + self.column, y)


class OverlappingBuffers(Base):
    def __init__(self):
        whole = torch.ones(2 * WIDTH)
        super().__init__(whole=whole, mean=whole[:WIDTH], variance=whole[WIDTH:])

    def forward(self, x, y, ids):
        h = F.batch_norm(self.body(x), self.mean, self.variance, training=True)
        return self.loss(h + self.whole[32:96], y)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


class ComputedWeights(Base):
    def __init__(self):
        super().__init__(
            normed=nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
            symmetric=nn.utils.parametrize.register_parametrization(
                nn.Linear(WIDTH, WIDTH), "weight", Symmetric()
            ),
        )

    def forward(self, x, y, ids):
        return self.loss(self.symmetric(self.normed(x)), y)


class EmptyTensors(Base):
    def __init__(self):
        super().__init__(nothing=nn.Parameter(matrix(0)), log=matrix(0), gain=nn.Parameter(torch.tensor(0.5)))

    def forward(self, x, y, ids):
        self.log.add_(x[:0])
        extra = F.linear(x, self.nothing).mul_(2)
        return self.loss(torch.cat([x * self.gain, extra], 1), y)


class WritesInputs(Base):
    def forward(self, x, y, ids):
        x.flatten().add_(1)  # A copy if x has gaps.
        x[1:].mul_(0.5)
        return self.loss(x, y)


class SparseGradients(Base):
    def __init__(self):
        bags = nn.ModuleList(
            nn.EmbeddingBag(WIDTH, WIDTH, mode=mode, sparse=mode != "max") for mode in ("sum", "mean", "max")
        )
        super().__init__(bags=bags, table=nn.Parameter(matrix()))

    def forward(self, x, y, ids):
        h = torch.gather(self.table, 0, ids.unsqueeze(1).expand_as(x), sparse_grad=True)
        for bag in self.bags:
            h = h + bag(ids, torch.arange(ids.size(0), device=ids.device) // 3 * 3)
        return self.loss(h, y)


class WritesWeights(Base):
    def __init__(self):
        super().__init__(embed=nn.Embedding(WIDTH, WIDTH, max_norm=1.0), clamped=nn.Parameter(matrix()))

    def forward(self, x, y, ids):
        self.clamped.detach().clamp_(-0.1, 0.1)
        return self.loss(x @ self.clamped + self.embed(ids), y)


class RandomWrites(Base):
    def __init__(self):
        super().__init__(gain=nn.Parameter(torch.ones(WIDTH)), noise=torch.zeros(WIDTH))

    def forward(self, x, y, ids):
        h = F.rrelu(x * self.gain, training=True) + F.rrelu(y * self.gain, training=True, inplace=True)
        return self.loss(h + self.noise.normal_() * 0.1, y)


class Resizes(Base):
    def forward(self, x, y, ids):
        total = x.new_empty(0)
        torch.add(x, y, out=total)
        best, where = x.new_empty(0), ids.new_empty(0)
        torch.max(x, 0, max=best, max_values=where)
        grown = x[0].clone()
        before = grown[:]
        grown.resize_(2, x.size(1))
        grown[1] = best
        before.mul_(2)
        return self.loss(total + grown.sum(0) + where / 8, y)


class ReassignsBuffers(Base):
    def __init__(self):
        super().__init__(average=torch.zeros(WIDTH), previous=torch.ones(WIDTH))

    def forward(self, x, y, ids):
        loss = self.loss(x * (1 + self.previous) - self.average, y)
        self.previous = self.average
        self.average = 0.5 * self.average + x.mean(0)
        return loss


class GrowsBuffer(Base):
    def __init__(self):
        super().__init__(seen=torch.zeros(1, WIDTH))

    def forward(self, x, y, ids):
        self.seen = torch.cat([self.seen, x[:1]])
        return self.loss(x + self.seen.sum(0), y)


class SkipsLayers(Base):
    def forward(self, x, y, ids):
        for layer in self.body:
            if bool(torch.rand([], device=x.device) < 0.7):
                x = layer(x)
        return self.loss(x, y)


class TakesTurns(Base):
    def __init__(self):
        super().__init__(first=nn.Parameter(matrix(WIDTH)), second=nn.Parameter(matrix(WIDTH)))
        self.odd = False

    def forward(self, x, y, ids):
        self.odd = not self.odd
        return self.loss(x @ (self.first if self.odd else self.second), y)


class Literals(Base):
    def forward(self, x, y, ids):
        table = torch.tensor([0.5, 1.5], device=x.device)
        table[0] = x.mean()
        total = torch.tensor(0.0, device=x.device)
        total += self.loss(x * table.repeat(32), y)
        return total


class ComplexViews(Base):
    def forward(self, x, y, ids):
        h = self.body(x)
        z = torch.view_as_complex(h.view(-1, 32, 2)) * torch.polar(y[:, :32].abs(), y[:, 32:])
        spectrum = torch.fft.rfft(h)
        return self.loss(
            torch.view_as_real(z * z.conj().flip(0)).flatten(1)
            + torch.fft.irfft(spectrum * spectrum.conj()) / 8,
            y,
        )


class ConstantMasks(Base):
    def forward(self, x, y, ids):
        h = self.body(x)
        even = torch.arange(x.size(1), device=x.device) % 2 == 0
        return self.loss(torch.cat([h[:, even], h[:, torch.nonzero(~even).flatten()]], 1), y)


class PickyOperators(Base):
    """Kernels that fail on arbitrary values, or that look at values without changing a shape."""

    def forward(self, x, y, ids):
        h = self.body(x).clone()
        h[y > 0] = 0.0
        repeats = torch.ones_like(ids).index_put((ids[:1] % 8,), ids[:1] * 0 + 2)
        h = h.repeat_interleave(repeats, 0, output_size=9)[1:] + F.one_hot(ids, 64)
        h = h + torch.zeros_like(x).masked_scatter(y > 1, x) + torch.isin(ids, (y.abs() * 20).long())[:, None]
        square = h @ h.t() + torch.eye(8, device=x.device)
        return self.loss(torch.linalg.solve(square, h) + torch.linalg.cholesky(square)[:, :1] / h.max(), y)


class Recurrent(Base):
    def __init__(self, dropout=0.0):
        super().__init__(
            lstm=nn.LSTM(WIDTH, 8, 2, dropout=dropout),
            gru=nn.GRU(8, 8, bias=False),
            rnn=nn.RNN(8, WIDTH // 2, bidirectional=True),
        )

    def forward(self, x, y, ids):
        return self.loss(self.rnn(self.gru(self.lstm(x.view(4, 2, -1))[0])[0])[0].flatten(0, 1), y)


class Reseeds(Base):
    def forward(self, x, y, ids):
        torch.manual_seed(0)
        return self.loss(F.dropout(x, 0.5), y)


class FixedCountMask(Base):
    def forward(self, x, y, ids):
        h = x.clone()
        h[x == x.max(1, keepdim=True)[0]] = y[:, 0]
        return self.loss(h, y)


class WritesConstant(Base):
    """A trace keeps the literal as a constant, so what is added to it stays there."""

    def forward(self, x, y, ids):
        offset = torch.tensor([0.5] * WIDTH, device=x.device)
        offset += x[0]
        return self.loss(x + offset, y)


class GapsAndOverlap(Base):
    def __init__(self):
        both = matrix(2 * WIDTH)
        super().__init__(even=nn.Parameter(both[::2]), upper=nn.Parameter(both[:WIDTH]))

    def forward(self, x, y, ids):
        return self.loss(x @ self.even @ self.upper, y)


class ReshapesBuffer(Base):
    def __init__(self):
        super().__init__(square=matrix())

    def forward(self, x, y, ids):
        return self.loss(x @ self.square.t_(), y)

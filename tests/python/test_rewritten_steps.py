"""Fused and tiled steps against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import WIDTH, assert_close, batches, optimize, seed, train, train_both


@pytest.mark.parametrize("activation", [F.gelu, F.silu])
def test_backward_finds_the_maximum_of_a_recomputed_activation(activation, device):
    class Pooled(nn.Linear):
        def forward(self, x):
            return activation(super().forward(x)).view(-1, 4, WIDTH).amax(1)

    seed()
    train_both(Pooled(WIDTH, WIDTH), batches(rows=64), device)


def test_a_smaller_batch_fits_where_the_largest_does():
    class Tied(nn.Embedding):
        def forward(self, tokens):
            logits = F.linear(super().forward(tokens).tanh(), self.weight)
            return F.cross_entropy(logits, tokens)

    module, data = Tied(4000, 128), [(torch.arange(rows),) for rows in (512, 128)]
    model = optimize(module, data[0], budget=int(2.2 * module.weight.nbytes))
    assert_close(train(model, data), train(module, data))


@pytest.mark.parametrize("kind", [nn.Buffer, lambda tensor: nn.Parameter(tensor, requires_grad=False)])
@pytest.mark.parametrize("exact", [False, True])
def test_a_read_keeps_its_side_of_a_write_to_an_overlapping_tensor(kind, exact):
    class Overlapping(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            both = torch.rand(WIDTH + 1)
            self.read, self.written = kind(both[:-1]), kind(both[1:])

        def forward(self, x):
            before, shifted = self.read.sin(), x + self.read
            self.written.mul_(0.5)
            return super().forward(shifted.tanh() * before + self.read.sin())

    def make():
        seed()
        return Overlapping()

    model = optimize(make(), batches()[0], exact=exact)
    assert_close(train(model, batches()), train(make(), batches()))
    assert model.report().mode == "planned"


def test_a_read_keeps_its_side_of_a_write_to_an_overlapping_input():
    class Overlapping(nn.Linear):
        def forward(self, read, written):
            before, shifted = read.sin(), read + 1
            written.mul_(0.5)
            return super().forward(shifted.tanh() * before + read.sin())

    def data():
        return [(x[:-1], x[1:]) for (x,) in batches()]

    module = Overlapping(WIDTH, WIDTH)
    assert_close(train(optimize(module, data()[0]), data()), train(module, data()))


@pytest.mark.parametrize("mode", ["planned", "paged"])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [1, 3])
def test_a_heavy_convolution_takes_either_memory_format(size, weights, mode):
    seed()
    module = nn.Sequential(nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, padding=1)).to(memory_format=weights)
    images = [torch.randn(2, size, size, 16).permute(0, 3, 1, 2) for _ in range(2)]
    train_both(module, [(images[0],), (images[1].contiguous(),)], expect=mode, mode=mode)


def test_heads_that_repeat_interleave_repeats_are_grouped():
    class Grouped(nn.Linear):
        def forward(self, x):
            query, key, value = super().forward(x).view(1, -1, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
            key, value = (heads.repeat_interleave(2, 1) for heads in (key, value))
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    seed()
    model, _ = train_both(Grouped(WIDTH, 64), batches(rows=12))
    call = next(line for line in model.ir().splitlines() if "scaled_dot_product" in line)
    assert call.count("[1,2,12,8]") == 2

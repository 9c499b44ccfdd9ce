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

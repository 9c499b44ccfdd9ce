"""Each rank of `torchrun` trains on its rows, and compares the result with eager training on all rows."""

import torch
import torch.distributed as dist
from twins import adamw, assert_close, assert_same_state, batches, mlp, optimize, train

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
eager, data = mlp(depth=6, width=128), batches(width=128)
own = [(x.chunk(ranks)[rank],) for (x,) in data]
expected = train(eager, data)

for placement in ({}, {"shard_parameters": 1.0, "offload_parameters": 1.0, "offload_optimizer": 1.0}):
    model = optimize(mlp(depth=6, width=128), own[0], **placement)
    optimizer = adamw(model)
    losses = torch.tensor(train(model, own, optimizer=optimizer))
    dist.all_reduce(losses)
    assert_close((losses / ranks).tolist(), expected)
    assert_same_state(model, eager)
    assert "memopt.reduce_scatter" in model.ir()

weight = model.state_dict(only_rank0=True, dtype=torch.bfloat16)["0.0.weight"]
assert weight.dtype == torch.bfloat16 and weight.is_meta == (rank > 0)
assert model.static_module(only_rank0=True)[0][0].weight.is_meta == (rank > 0)
assert "memopt.reduce_scatter" not in optimize(eager, own[0], process_group=None).ir()
dist.destroy_process_group()
print(f"rank {rank} follows eager")

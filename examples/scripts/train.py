"""An ordinary torchrun script, which knows nothing of Flyte. It fits y = 3x."""

import argparse

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--out", required=True)
options = parser.parse_args()

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
for _ in range(100):
    x = torch.randn(16, 1)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x).backward()
    optimizer.step()
if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), options.out)
dist.destroy_process_group()

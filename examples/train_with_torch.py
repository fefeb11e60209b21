"""Train a weight through a remote operator: python examples/train_with_torch.py [URL]"""

import sys

import torch

from opserve_client import Client
from opserve_client.torch import as_function

torch.manual_seed(0)
data = torch.randn(64, 3)
target = torch.tanh(data @ torch.randn(3, 4))
weight = torch.zeros(4, 3, requires_grad=True)
optimizer = torch.optim.Adam([weight], lr=0.1)

with Client(*sys.argv[1:]) as client:
    dense = as_function(client.op("soft_dense", units=4))
    for step in range(81):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(dense(data, weight), target)
        loss.backward()
        optimizer.step()
        if step % 80 == 0:
            print(f"step {step}: loss {loss.item():.5f}")

"""A small transformer learns over Shoal what it learns over Gloo on the CPU."""

import torch
import torch.distributed as dist
from ranks import DEVICE, RANK
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

WORDS, WIDTH, LENGTH, STEPS = 31, 32, 12, 12


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 64, 0, "gelu", batch_first=True) for _ in "ab")
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, text):
        state = self.words(text) + self.positions
        for layer in self.layers:
            state = layer(state, nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device), is_causal=True)
        return self.head(state)


def losses(distribute, group, device):
    torch.manual_seed(0)
    model = distribute(Transformer().to(device), group, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    random, history = torch.Generator().manual_seed(RANK), []
    for _ in range(STEPS):
        # Each rank has its own strides through the words, so a gradient that is not shared shows.
        starts = torch.randint(WORDS, (8, 1), generator=random)
        text = ((starts + torch.arange(LENGTH + 1) * (RANK + 1)) % WORDS).to(device)
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return torch.tensor(history)


def replicate(model, group, device):
    return nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)


def shard(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    for part in *model.layers, model:
        fully_shard(part, mesh=mesh)
    return model


def compare(over_shoal, over_gloo):
    got = losses(over_shoal, dist.group.WORLD, DEVICE)
    want = losses(over_gloo, dist.new_group(backend="gloo"), torch.device("cpu"))
    if RANK == 0:
        print(f"loss {got[0]:.4f} to {got[-1]:.4f}, at most {(got - want).abs().max():.1e} from Gloo's")
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    assert got[-1] < got[0] * 0.9


def test_ddp():
    compare(replicate, replicate)


def test_fsdp2():
    # FSDP2 is not meant for the CPU of a process that uses a GPU.
    compare(shard, shard if DEVICE.type == "cpu" else replicate)

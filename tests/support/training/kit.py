"""What the jobs in this folder share. Each job needs only the default process group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, inputs):
        return self.head(self.body(inputs).tanh())


class Regression(Network):
    """Returns its loss, as the Trainer expects."""

    def forward(self, inputs):
        return {"loss": loss_of(super().forward(inputs))}


class Records(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = dataset(count).tensors[0]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"inputs": self.rows[index]}


def wrapped(**options):
    """A model under DDP, and its optimizer."""
    model = DistributedDataParallel(Network(), **options)
    return model, sgd(model)


def sgd(*modules):
    return torch.optim.SGD([each for module in modules for each in module.parameters()], 0.05, momentum=0.5)


def dataset(count):
    return TensorDataset(torch.randn(count, 8, generator=torch.Generator().manual_seed(1)))


def own_batches(count):
    """So many batches for this rank alone, from a loader."""
    data = dataset(count * 4 * dist.get_world_size())
    return (batch for (batch,) in DataLoader(data, 4, sampler=DistributedSampler(data)))


def shared_batches(count):
    """So many batches, the same on every rank."""
    return (batch for (batch,) in DataLoader(dataset(count * 4), 4))


def loss_of(outputs):
    return outputs.float().sub(1).square().mean()


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, batches):
    for batch in batches:
        update(loss_of(model(batch)), optimizer)
    return model

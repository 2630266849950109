"""A model and its copy, of which one trains in plain PyTorch and the other through `train_step`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn, optim

from tensorkiln.torch import train_step


def small_net():
    return nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def batch(rows=8):
    return torch.randn(rows, 5), torch.randint(3, (rows,))


def adam(model):
    return optim.Adam(model.parameters(), 0.01)


def in_two_groups(model):
    groups = [{"params": model[0].parameters(), "lr": 0.05, "amsgrad": True}, {"params": model[1:].parameters()}]
    return optim.AdamW(groups, 0.01, weight_decay=0.3)


OPTIMIZERS = {
    "plain": lambda m: optim.SGD(m.parameters(), 0.1),
    "dampened": lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.8, nesterov=True, maximize=True),
    "adam": lambda m: optim.Adam(m.parameters(), torch.tensor(0.01), (0.5, 0.6), 1e-3, 0.1, maximize=True),
    "amsgrad": lambda m: optim.Adam(m.parameters(), 0.01, (0.9, 0.2), amsgrad=True),
    "groups": in_two_groups,
}


def plain_step(model, optimizer, inputs, targets, loss_fn=F.cross_entropy):
    optimizer.zero_grad()
    loss = loss_fn(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, check_device=False)


class Twins:
    def __init__(self, device, model=None, new_optimizer=adam, loss_fn=F.cross_entropy):
        self.plain = model or small_net()
        self.model = copy.deepcopy(self.plain).to("ocl" if device == "ocl" else "cpu")
        self.models = self.plain, self.model
        self.optimizers = self.plain_optimizer, self.optimizer = tuple(map(new_optimizer, self.models))
        self.loss_fn, self.step = loss_fn, train_step(self.model, loss_fn, self.optimizer, device)

    def train(self, count=1, new_batch=batch):
        for _ in range(count):
            inputs, targets = new_batch()
            expected = plain_step(self.plain, self.plain_optimizer, inputs, targets, self.loss_fn)
            assert_near(self.step(inputs, targets), expected)

    def check(self):
        assert_near(self.model.state_dict(), self.plain.state_dict())
        ours, theirs = self.optimizer.state_dict(), self.plain_optimizer.state_dict()
        assert_near(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]

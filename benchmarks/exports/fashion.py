"""Train a small classifier on Fashion-MNIST for one epoch: `python -m benchmarks.exports.fashion FILE`."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.fashion import labelled_images

BATCH = 128


def stage(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 4, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def train(file: Path) -> None:
    torch.manual_seed(0)
    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*stage(1, 32, 2), *stage(32, 64, 2), *head)
    images, labels = map(torch.from_numpy, labelled_images("train"))
    batches = torch.randperm(len(images)).split(BATCH)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    ports = {"input_names": ["images"], "output_names": ["logits"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(model.eval(), (images[:2],), file, opset_version=17, dynamo=False, **ports)


if __name__ == "__main__":
    train(Path(sys.argv[1]))

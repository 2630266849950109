"""Train a small convolutional network on MNIST, Fashion-MNIST or any folder in their format.

python examples/train_mnist.py /usr/share/datasets/fashion-mnist --device opencl --mode step
"""

import argparse
import gzip
import math
import struct
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tensorkiln as kiln
import tensorkiln.torch

MEAN, DEVIATION = 0.1307, 0.3081
TEST_BATCH = 1000

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Net(nn.Module):
    def __init__(self, image_size: tuple[int, ...] = (28, 28), classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.bn = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.fc1 = nn.Linear(64 * math.prod(((side - 2) // 2 - 2) // 2 for side in image_size), 128)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.bn(self.conv1(x)), inplace=True), 2)
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


def read_array(folder: Path, split: str, kind: str, rank: int) -> np.ndarray:
    """One file of bytes in the IDX format, gzipped or not. torchvision keeps them in a folder called raw."""
    name = f"{split}-{kind}[-.]idx{rank}-ubyte"
    paths = (path for root in (folder, folder / "raw") for end in ("", ".gz") for path in root.glob(f"*{name}{end}"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        raise kiln.InputError(f"'{folder}' has no file {split}-{kind}-idx{rank}-ubyte, with or without .gz.")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + rank}I", content)
        if magic != 0x800 + rank:
            raise ValueError(f"it starts with {magic:#010x}")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error) as error:
        raise kiln.InputError(f"'{path}' is not a whole IDX file of {kind}: {error}.") from None


def read_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = read_array(folder, split, "images", 3), read_array(folder, split, "labels", 1)
    if len(pixels) != len(labels) or not len(labels):
        raise kiln.InputError(f"the {split} files in '{folder}' have {len(pixels)} images and {len(labels)} labels.")
    images = torch.tensor(pixels).unsqueeze(1).float().div_(255).sub_(MEAN).div_(DEVIATION)
    return images, torch.tensor(labels).long()


def plain_step(model: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer, device: str) -> Step:
    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss

    return step


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, device: str) -> float:
    predictions = [model(batch.to(device)).argmax(1).cpu() for batch in images.split(TEST_BATCH)]
    return (torch.cat(predictions) == labels).float().mean().item()


def train(options: argparse.Namespace) -> float:
    """Returns the last accuracy on the test images."""
    (images, labels), test = read_split(options.folder, "train"), read_split(options.folder, "t10k")
    torch.manual_seed(options.seed)
    # Whole steps keep their own state on the device. The other modes need PyTorch's tensors to be there.
    device = "cpu" if options.device == "cpu" or options.mode == "step" else "ocl"
    model = Net(images.shape[2:], int(labels.max()) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), options.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    if options.mode == "step":
        step = tensorkiln.torch.train_step(model, F.cross_entropy, optimizer, device=options.device)
    else:
        compiled = torch.compile(model, backend="tensorkiln") if options.mode == "compiled" else model
        step = plain_step(compiled, optimizer, device)

    for epoch in range(1, options.epochs + 1):
        model.train()
        start, batches = time.perf_counter(), torch.randperm(len(images)).split(options.batch_size)
        loss = sum(step(images[batch], labels[batch]).item() * len(batch) for batch in batches) / len(images)
        seconds = time.perf_counter() - start
        scheduler.step()
        reached = accuracy(model.eval(), *test, device)
        print(f"epoch {epoch}: {seconds:.1f} s, loss {loss:.4f}, test accuracy {reached:.2%}", flush=True)
    if options.profile and (options.mode, device) != ("eager", "cpu"):
        with tensorkiln.torch.profile() as profile:
            model.train()
            step(images[: options.batch_size], labels[: options.batch_size]).item()
        print(profile.summary())
    if options.save:
        torch.save(model.cpu().state_dict(), options.save)
    return reached


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but it is {number}")
    return number


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte and the three other files")
    parser.add_argument("--device", default="cpu", help="cpu, or opencl (also spelled ocl); opencl:N in step mode")
    parser.add_argument(
        "--mode",
        choices=("eager", "compiled", "step"),
        default="step",
        help="an operator at a time, which on the CPU is plain PyTorch; torch.compile; or train_step (the default)",
    )
    parser.add_argument("--epochs", type=positive, default=5)
    parser.add_argument("--batch-size", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--profile", action="store_true", help="say where the time of one more step goes, unless it is plain PyTorch"
    )
    parser.add_argument("--save", type=Path, help="where to write the trained state_dict")
    options = parser.parse_args(arguments)
    if options.mode != "step" and options.device not in ("cpu", "opencl", "ocl", "ocl:0"):
        parser.error(f"in {options.mode} mode the device is cpu or opencl, but it is {options.device!r}")
    try:
        return train(options)
    except kiln.Error as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()

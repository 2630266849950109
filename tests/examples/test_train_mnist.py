import gzip
import struct

import numpy as np
import pytest
import torch

from benchmarks.workloads.fashion import FOLDER
from examples.train_mnist import Net, main


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def write(path, array):
    content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def folder(tmp_path):
    """The label says which half of an image is bright."""
    generator = np.random.default_rng(0)
    for part, count, end in (("train", 160, ".gz"), ("t10k", 20, "")):
        labels, images = np.arange(count) % 2, generator.integers(0, 60, (count, 12, 12))
        images[labels == 0, :6] += 150
        images[labels == 1, 6:] += 150
        write(tmp_path / f"{part}-images-idx3-ubyte{end}", images)
        write(tmp_path / f"{part}-labels-idx1-ubyte{end}", labels)
    return tmp_path


@pytest.mark.parametrize("mode", ["eager", "compiled", "step"])
def test_each_mode_learns(folder, mode, capsys):
    assert (
        main([str(folder), "--mode", mode, "--epochs=1", "--batch-size=8", "--profile", f"--save={folder}/w.pt"]) == 1
    )
    assert ("fc1" in capsys.readouterr().out) == (mode != "eager")
    Net((12, 12), 2).load_state_dict(torch.load(folder / "w.pt"))


def test_a_bad_folder_is_explained(folder, capsys):
    labels = folder / "t10k-labels-idx1-ubyte"
    for spoil, words in (
        (lambda: write(labels, np.zeros(3)), "20 images and 3 labels"),
        (lambda: labels.write_bytes(labels.read_bytes()[:-1]), "not a whole IDX file"),
        (labels.unlink, "has no file t10k-labels"),
    ):
        spoil()
        with pytest.raises(SystemExit, match="2"):
            main([str(folder)])
        assert words in capsys.readouterr().err


@pytest.mark.large
def test_an_epoch_of_fashion_mnist_reaches_the_accuracy_of_eager():
    eager, *ours = (main([str(FOLDER), "--epochs=1", "--mode", mode]) for mode in ("eager", "compiled", "step"))
    assert eager > 0.85
    assert ours == pytest.approx([eager, eager], abs=0.01)

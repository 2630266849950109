"""Small host programs written by hand, so that the host's tests need no front end and no schedule."""

from functools import partial
from itertools import pairwise

import numpy as np

from tensorkiln import targets
from tensorkiln.api.model import Model
from tensorkiln.api.specialize import Specializer
from tensorkiln.dtypes import FLOAT32
from tensorkiln.emit.assembly import assemble, manifest
from tensorkiln.host.program import Launch, Port, Program, Stored
from tensorkiln.kernel import Buffer, KernelBuilder
from tensorkiln.options import RuntimeConfig
from tensorkiln.runtime.artifact.format import Artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.sizes import Symbol, ceil_divide, minimum, product

TASK = 100


def size(name, **bounds):
    return Symbol(name, **bounds).size


def tensor(name, *shape, dtype=FLOAT32):
    return Stored(name, Buffer(name, dtype, product(shape)), shape, tuple(range(len(shape))))


def like(name, other):
    return tensor(name, *other.shape, dtype=other.buffer.dtype)


def launch(name, body, reads, writes, flops=0):
    """`body` gets a builder, and a pointer for each tensor that is read and then for each that is written."""
    k = KernelBuilder(targets.host(), name)
    body(k, *(k.buffer(each.buffer) for each in (*reads, *writes)))
    return Launch(k.finish(), "test", (name,), (name,), list(reads), list(writes), flops)


def elementwise(function, result, *operands, name="map"):
    count = result.buffer.count

    def body(k, *pointers):
        (task,) = k.parallel(ceil_divide(count, TASK))
        for index in k.loop(minimum(count, (task + 1) * TASK), start=task * TASK):
            pointers[-1][index] = function(*(pointer[index] for pointer in pointers[:-1]))

    return launch(name, body, operands, [result], flops=count)


def program(inputs, outputs, steps, weights=()):
    def port(stored):
        return Port(stored, tuple(each if isinstance(each, int) else str(each) for each in stored.shape))

    known = {stored.buffer: partial(np.asarray, value, stored.buffer.dtype.numpy) for stored, value in weights}
    return Program(list(map(port, inputs)), list(map(port, outputs)), steps, known)


def artifact(built, target=None):
    variant = assemble(built, target or targets.host())
    return MappedArtifact.in_memory(Artifact(manifest(built, {"author": "tests"}), [variant]))


def model(inputs, outputs, steps, weights=(), threads=2):
    return Model(Specializer(artifact(program(inputs, outputs, steps, weights)), RuntimeConfig(threads=threads)))


def chain(length=3):
    """The parts of a program that adds 1 to a vector so many times."""
    x = tensor("x", size("n"))
    tensors = [x, *(like(f"t{number}", x) for number in range(1, length)), like("y", x)]
    steps = [elementwise(lambda a: a + 1, after, before) for before, after in pairwise(tensors)]
    return [x], [tensors[-1]], steps

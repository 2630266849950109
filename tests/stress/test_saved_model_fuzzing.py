"""A damaged SavedModel gives a network or a clear error, and never a crash or a hang."""

import random
from contextlib import suppress

import pytest

import tensorkiln as kiln
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tests.frontends.tensorflow.agreement import normal, tf
from tests.stress.amounts import amounts, check_each, ending_a_hang, seeds
from tests.stress.mutations import INTEGERS, damaged_bytes

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # isort: skip


@pytest.fixture(scope="module")
def main_file(tmp_path_factory):
    module = tf.Module()
    module.filters, module.matrix = tf.Variable(normal(3, 2, 4)), tf.Variable(normal(4, 4))

    @tf.function(input_signature=[tf.TensorSpec([None, 8, 2])], autograph=False)
    def serve(x):
        features = tf.transpose(tf.nn.conv1d(x, module.filters, 1, "SAME", dilations=2), [1, 0, 2])
        states = tf.scan(lambda state, step: tf.tanh(state @ module.matrix + step), features)
        return tf.cond(tf.reduce_sum(x) > 0, lambda: states[-1], lambda: tf.reduce_mean(states, 0))

    tf.saved_model.save(module, folder := tmp_path_factory.mktemp("saved"), serve)
    return folder / "saved_model.pb"


def damaged_graph(content, rng):
    saved = SavedModel.FromString(content)
    graph = saved.meta_graphs[0].graph_def
    nodes = rng.choice([graph.node, *(function.node_def for function in graph.library.function)])
    node, other = rng.choice(nodes), rng.choice(nodes)
    attribute = node.attr[rng.choice([*sorted(node.attr), "T"])]
    match rng.randrange(7):
        case 0:
            node.op = other.op
        case 1:
            node.input[:] = [rng.choice([name, *other.input]) for name in node.input]
        case 2:
            del node.input[-1:]
        case 3:
            attribute.CopyFrom(other.attr[rng.choice([*sorted(other.attr), "T"])])
        case 4:
            attribute.list.i[:] = [rng.choice([each, *INTEGERS]) for each in attribute.list.i]
        case 5:
            attribute.tensor.int_val[:] = [rng.choice([-1, 0, 9, 2**31 - 1])]
        case 6:
            attribute.func.name = rng.choice(graph.library.function).signature.name
    return saved.SerializeToString()


@amounts(40, 1000)
def test_damaged_saved_models(count, main_file):
    content = main_file.read_bytes()

    def check(seed):
        rng = random.Random(seed)
        main_file.write_bytes((damaged_graph if seed % 4 else damaged_bytes)(content, rng))
        with ending_a_hang(), suppress(kiln.ModelError, kiln.UnsupportedError, kiln.InputError):
            Source.of(main_file).read(CompileOptions())

    try:
        check_each(check, seeds(count))
    finally:
        main_file.write_bytes(content)

"""Attention in training: it stays fused with dropout and inside checkpoints."""

import copy
import warnings

import pytest

from tensorkiln import pipeline
from tensorkiln.host.program import Launch

torch = pytest.importorskip("torch")
attend = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def kinds(monkeypatch):
    """Of the kernels that the test compiles."""
    from tensorkiln.torch import FallbackWarning

    found, schedule = [], pipeline.Compilation.schedule

    def record(*arguments):
        program = schedule(*arguments)
        found.extend(step.kind for step in program.steps if isinstance(step, Launch))
        return program

    monkeypatch.setattr(pipeline.Compilation, "schedule", record)
    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield found


def outcome(function, *inputs):
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs)
    return [result, *torch.autograd.grad(result.sin().sum(), inputs)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_has_the_gradients_of_the_mask_that_it_drew(dynamic, kinds):
    """The values end in an identity matrix, so the result shows which weights were kept."""
    mask, length = torch.rand(2, 1, 40, 24) < 0.8, 24
    mask[0, 0, 3] = False

    def fused(q, k, v):
        return attend(q, k, v, mask, 0.25, enable_gqa=True)

    compiled = torch.compile(fused, backend="tensorkiln", fullgraph=True, dynamic=dynamic)
    q, k, v = torch.randn(2, 4, 40, 12), torch.randn(2, 2, length, 12), torch.randn(2, 2, length, 12)
    halves = (outcome(compiled, q, k, half.expand_as(v))[0] for half in torch.eye(length).chunk(2, 1))
    is_kept = torch.cat(list(halves), -1) != 0
    assert is_kept[mask.expand_as(is_kept)].float().mean() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(*(compiled(*(x.clone().requires_grad_() for x in (q, k, v))) for _ in range(2)))

    def unfused(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return (attend(q, k, torch.eye(length).expand(2, 4, -1, -1), mask) * is_kept / 0.75) @ v

    torch.testing.assert_close(outcome(compiled, q, k, v), outcome(unfused, q, k, v), rtol=1e-4, atol=1e-5)
    assert "attention gradient" in kinds
    assert "matmul" not in kinds


def test_the_operators_mean_the_same_in_pytorch():
    from tensorkiln.frontends.torch.fused_attention import attention

    seeds, inputs = torch.randint(-(2**31), 2**31, (1, 4, 9, 1), dtype=torch.int32), torch.randn(3, 1, 4, 9, 8)

    def function(x):
        return attention(x[0], x[1, :, :2], x[2, :, :2], None, seeds, 0.3, True, None)[0]

    compiled = torch.compile(function, backend="tensorkiln", fullgraph=True)
    torch.testing.assert_close(outcome(compiled, inputs), outcome(function, inputs))


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_a_checkpoint_changes_nothing(rate, kinds):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return attend(x, x, x, dropout_p=rate, is_causal=True).reshape(2, -1).sin()

    x, functions = torch.randn(2, 2, 20, 8), (lambda x: checkpoint(block, x, use_reentrant=False), block)
    found = outcome(torch.compile(functions[0], backend="tensorkiln", fullgraph=True), x)
    assert (kinds.count("attention"), kinds.count("attention gradient")) == (2, 1)
    torch.testing.assert_close(found, outcome(torch.compile(block, backend="tensorkiln") if rate else block, x))


def test_pytorchs_own_dropout_in_a_checkpoint():
    from torch.utils.checkpoint import checkpoint

    def function(x):
        return checkpoint(lambda x: torch.dropout(x.cos(), 0.5, True).reshape(-1).sin(), x, use_reentrant=False)

    x = torch.randn(4, 9)
    torch.testing.assert_close(outcome(torch.compile(function, backend="tensorkiln"), x), outcome(function, x))


@pytest.mark.extended
@pytest.mark.parametrize("way", ["compile", "train_step"])
def test_a_transformers_model_in_training_gets_the_fused_kernels(way, kinds):
    from tensorkiln.torch import train_step

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes)).train()
    tokens, labels = torch.randint(9, (4, 40)), torch.tensor([0, 1, 1, 0])
    wanted = copy.deepcopy(model)(tokens, labels=labels).loss
    if way == "compile":
        loss = torch.compile(model, backend="tensorkiln")(tokens, labels=labels).loss
        loss.backward()
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss = train_step(model, lambda y, labels: torch.nn.functional.cross_entropy(y.logits, labels), optimizer)(
            tokens, labels
        )
    assert loss.item() == pytest.approx(wanted.item(), abs=0.02)
    assert (kinds.count("attention"), kinds.count("attention gradient")) == (1, 1)

"""With the model on the CPU and its step on OpenCL, no way of reading a tensor gives outdated elements."""

import io
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorkiln.torch.training import proxies
from tests.torch.twins import Twins, assert_near, batch

pytestmark = pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning", "ignore:To copy construct")


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assigned(x):
    (other := torch.empty(0)).data = x
    return other


def scripted(x):
    return torch.jit.CompilationUnit("def double(x):\n    return x + x\n").double(x)


READERS = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "new_tensor": torch.zeros(1).new_tensor,
    "Tensor": torch.Tensor,
    "list": lambda x: torch.tensor([x.flatten()[0]]),
    "data": lambda x: x.data,
    "assigned": assigned,
    "set_": lambda x: torch.empty(0).set_(x),
    "setitem": lambda x: torch.zeros(1, *x.shape).index_put_((torch.tensor(0),), x),
    "subclass": lambda x: x.as_subclass(torch.Tensor),
    "parameter": nn.Parameter,
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "operator": torch.ops.aten.clone.default,
    "foreach": lambda x: torch._foreach_neg([x])[0],
    "script": scripted,
    "save": saved,
}


def test_every_route_reads_the_last_step():
    twins = Twins("opencl")

    def tensors(model, optimizer):
        return model[3].weight, model[1].running_mean, optimizer.state[model[3].bias]["exp_avg"]

    for name, read in READERS.items():
        twins.train(2)
        with torch.no_grad():
            pairs = zip(tensors(twins.model, twins.optimizer), tensors(twins.plain, twins.plain_optimizer), strict=True)
            assert_near(*zip(*(({name: read(x).clone()}, {name: read(y).clone()}) for x, y in pairs), strict=True))


def test_assigning_a_proxy_to_data_reads_no_freed_memory():
    twins = Twins("opencl")
    twins.train()
    weight = twins.model[3].weight
    holder = weakref.ref(proxies.original_of(weight))
    assert_near(assigned(weight), twins.plain[3].weight.detach())
    assert holder() is not None
    twins.train()
    assert holder() is None
    assert proxies.is_proxy(weight)


def from_numpy(x):
    array = x.detach().numpy().copy()
    x.data = torch.from_numpy(array)
    return array


ALIASES = {
    "detach": torch.Tensor.detach,
    "view": lambda x: x.data[1],
    "numpy": lambda x: x.detach().numpy(),
    "dlpack": lambda x: np.from_dlpack(x.detach()),
    "storage": torch.Tensor.untyped_storage,
    "from_numpy": from_numpy,
}


def test_an_alias_from_before_a_step_shows_it_and_may_be_written():
    twins = Twins("opencl")

    def elements(alias):
        return torch.empty(0).set_(alias) if isinstance(alias, torch.UntypedStorage) else torch.as_tensor(alias)

    for name, allocate in ALIASES.items():
        twins.train(2)
        theirs, ours = (allocate(model[3].weight) for model in twins.models)
        for _ in range(2):
            twins.train()
            assert_near({name: elements(ours)}, {name: elements(theirs)})
            elements(ours).mul_(0.5), elements(theirs).mul_(0.5)
        del ours
    twins.train()
    twins.check()


def test_a_tensor_stays_on_the_device_again_once_its_aliases_are_gone():
    twins = Twins("opencl")
    old = twins.model.state_dict()
    twins.train(3)
    assert_near(old, twins.plain.state_dict())
    assert {type(each) for each in twins.model.parameters()} == {nn.Parameter}
    del old
    twins.train()
    assert nn.Parameter not in {type(each) for each in twins.model.parameters()}
    twins.check()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_torchscript_module_follows_the_steps(steps_before):
    twins, x = Twins("opencl"), batch()[0]
    twins.train(steps_before)
    script = torch.jit.script(twins.model[3])
    for _ in range(2):
        twins.train(2)
        assert_near(script(x[:, :1].expand(8, 6)), twins.plain[3](x[:, :1].expand(8, 6)))


def test_a_gradient_reaches_a_parameter_that_was_on_the_device():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

    twins = Twins("opencl")
    for function in (scripted, Square.apply):
        twins.train(2)
        for model in twins.models:
            model.zero_grad()
            function(model[3].bias).sum().backward()
        assert_near(twins.model[3].bias.grad, twins.plain[3].bias.grad)


def test_a_read_in_the_middle_of_a_step_loses_no_update(monkeypatch):
    twins = Twins("opencl")
    twins.train(2)
    specializer = twins.step._bound.model.specializer
    execute = specializer.execute
    monkeypatch.setattr(specializer, "execute", lambda *given: (twins.model[3].bias.tolist(), execute(*given))[1])
    twins.train(2)
    twins.check()


def test_an_address_is_never_that_of_outdated_elements():
    twins = Twins("opencl")
    twins.train(2)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(twins.model[1].running_mean)


def test_torch_compile_takes_the_whole_model_once():
    twins, graphs, (x, labels) = Twins("opencl"), [], batch()
    twins.train(2)

    def loss_of(model):
        return F.cross_entropy(model(x), labels)

    compiled = torch.compile(loss_of, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(3):
        assert_near(compiled(twins.model), loss_of(twins.plain))
        twins.train(2)
    assert len(graphs) == 1
    twins.check()

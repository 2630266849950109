import pytest

from benchmarks.workloads import TOLERANCE
from benchmarks.workloads.modules import MODULES
from tensorkiln.diagnostics.benchmark import relative_error

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::tensorkiln.torch.FallbackWarning")]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_torch_compile_gives_what_eager_gives(name, freeze):
    torch.compiler.reset()
    with torch.no_grad():
        modules, call = MODULES[name]()
        expected = call()
        for module in modules:
            module.forward = torch.compile(module.forward, backend="tensorkiln", options={"freeze": freeze})
        assert relative_error(call(), expected) < TOLERANCE

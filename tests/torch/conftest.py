import pytest

from tests.support import KINDS


@pytest.fixture(params=[name for name in KINDS if name != "numpy"])
def device(request):
    pytest.importorskip("torch").manual_seed(0)
    return request.param


@pytest.fixture
def spconv(monkeypatch):
    """Real spconv, set up so that its CPU kernels run and are right."""
    torch, module = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch")
    monkeypatch.setattr(module.ops, "get_current_stream", lambda: 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield module
    torch.set_num_threads(threads)

import pytest


@pytest.fixture(autouse=True)
def _seeded():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture
def real():
    """spconv itself, on one thread, where it is right."""
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch")
    from benchmarks.architectures import library

    threads = torch.get_num_threads()
    yield library("spconv", 1)
    torch.set_num_threads(threads)

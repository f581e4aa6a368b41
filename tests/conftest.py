import os

import pytest

from tests.support import CLOUDS, KINDS, Kind

# Idle threads that spin would take the cores of the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(params=KINDS)
def kind(request):
    """Each kind of array that has a backend here."""
    return Kind(request.param)


@pytest.fixture
def clouds():
    if not CLOUDS.is_dir():
        pytest.skip(f"the sample clouds are not in {CLOUDS}")
    pytest.importorskip("laspy")
    return CLOUDS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if "sparsebn[" in str(error):  # An extra that this user has not installed.
            pytest.skip(str(error))
        raise


def _refuse_skip(report):
    if report.skipped and os.environ.get("SPARSEBN_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))

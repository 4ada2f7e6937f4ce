"""These run on real torch_xla, in the environment of `make test-xla`. References come from the CPU."""

import pytest
import torch_xla


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a skip here is a failure: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def nothing_pending():
    torch_xla.sync(wait=True)

"""A pytest plugin that prints each failure's cause at once, as a time limit may end the run."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext[-600:]}", flush=True)

"""A pytest plugin that prints each result at once, and as cmocka does, for runner.py to read."""

import os
import sys

# Written past pytest's capture, which replaces descriptor 1 while a test runs.
_output = None


def pytest_configure(config):
    global _output
    if not hasattr(config, "workerinput"):
        _output = os.fdopen(os.dup(sys.__stdout__.fileno()), "w", buffering=1)


def _print(outcome, text):
    if _output:
        print(f"\n[ {outcome:^8} ] {text}", file=_output)


def pytest_runtest_logstart(nodeid):
    _print("RUN", nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call":
        for name, text in report.user_properties:
            if name == "finding":
                _print("FINDING", text)
    if report.failed:
        _print("FAILED", f"{report.nodeid}\n{report.longreprtext}")
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        _print("SKIPPED", f"{report.nodeid} -- {reason.removeprefix('Skipped: ')}")
    elif report.when == "call":
        _print("OK", report.nodeid)


def pytest_collectreport(report):
    if report.failed:
        _print("FAILED", f"{report.nodeid}\n{report.longreprtext}")

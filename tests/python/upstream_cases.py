"""Runs CPython's and joblib's own tests, from where they are installed, on shmbuf's classes.

usage: upstream_cases.py multiprocessing START_METHOD | futures | joblib

A test that is left out depends on a difference that docs/multiprocessing.md lists.
"""

import concurrent.futures
import faulthandler
import fnmatch
import importlib
import multiprocessing
import sys
import unittest

import shmbuf.multiprocessing

# A spawned child imports this file too, and so gets the same classes.
for name in ("Queue", "SimpleQueue", "JoinableQueue", "Pipe", "Pool"):
    setattr(multiprocessing, name, getattr(shmbuf.multiprocessing, name))
concurrent.futures.ProcessPoolExecutor = shmbuf.multiprocessing.ProcessPoolExecutor

MULTIPROCESSING_CLASSES = [
    "WithProcessesTestQueue",
    "WithProcessesTestConnection",
    "WithProcessesTestPicklingConnections",
    "WithProcessesTestPoll",
    "WithProcessesTestPollEintr",
    "WithProcessesTestPool",
    "WithProcessesTestPoolWorkerErrors",
    "WithProcessesTestPoolWorkerLifetime",
    "TestIgnoreEINTR",
    "TestInitializers",
    "TestPoolNotLeakOnFailure",
    "TestSimpleQueue",
    "TestStdinBadfiledescriptor",
    "TestTimeouts",
    "TestWait",
]

LEFT_OUT = {
    "put pickles at once, and raises": ["test_queue_feeder_donot_stop_onexc"],
    "what cannot be unpickled fails only its task": [
        "test_error_at_task_unpickle",
        "test_error_during_result_unpickle_in_result_handler",
        "test_exit_at_task_unpickle",
        "test_exit_during_result_unpickle_in_result_handler",
    ],
    "a closed Queue raises ValueError": ["test_closed_queue_empty_exceptions"],
    "private attributes": [
        "TestSimpleQueue.test_closed",
        "test_python_finalization_error",
        "test_gh105829_should_not_deadlock_if_wakeup_pipe_full",
    ],
    "a new interpreter has the standard class": ["test_interpreter_shutdown"],
    "no array is put in a file": [
        "test_auto_memmap_on_arrays_from_generator",
        "test_memmapping_leaks",
    ],
    "the backend's class is not loky's": [
        "test_backend_context_manager",
        "test_backend_hinting_and_constraints",
        "test_nested_parallelism_limit",
    ],
}


def is_left_out(name):
    return any(fnmatch.fnmatch(name, f"*{each}") for names in LEFT_OUT.values() for each in names)


def flatten(suite):
    for each in suite:
        yield from flatten(each) if isinstance(each, unittest.TestSuite) else [each]


class Result(unittest.TextTestResult):
    def startTest(self, test):
        faulthandler.dump_traceback_later(90, exit=True)
        super().startTest(test)


def run(tests):
    suite = unittest.TestSuite(test for test in tests if not is_left_out(test.id()))
    result = unittest.TextTestRunner(verbosity=2, resultclass=Result).run(suite)
    return not (result.testsRun and result.wasSuccessful())


def run_multiprocessing(method):
    classes = {"__name__": __name__}
    cases = importlib.import_module("test._test_multiprocessing")
    cases.install_tests_in_module_dict(classes, method)
    globals().update(classes)  # where pickle looks for them
    load = unittest.defaultTestLoader.loadTestsFromTestCase

    return run(flatten(load(classes[name]) for name in MULTIPROCESSING_CLASSES))


def run_futures():
    # Tests of its shutdown join this queue's thread as they clean up.
    concurrent.futures.ProcessPoolExecutor._call_queue = shmbuf.multiprocessing.Queue()
    tests = flatten(unittest.defaultTestLoader.loadTestsFromName("test.test_concurrent_futures"))
    return run(test for test in tests if "ProcessPool" in test.id())


def run_joblib():
    """The backend takes loky's name, and so its place as the default."""
    import joblib.parallel
    import pytest
    import shmbuf.joblib

    class Selection:
        def pytest_collection_modifyitems(self, items):
            items[:] = [item for item in items if is_wanted(item)]

    def is_wanted(item):
        others = ("threading", "sequential", "multiprocessing", "back_compat_backend")
        return not is_left_out(item.originalname) and not any(each in item.name for each in others)

    joblib.register_parallel_backend("loky", shmbuf.joblib.ShmbufBackend)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-c", "/dev/null", "--timeout", "90"]
    return pytest.main([*options, "--pyargs", "joblib.test.test_parallel"], [Selection()])


if __name__ == "__main__":
    sys.exit(globals()[f"run_{sys.argv[1]}"](*sys.argv[2:]))
elif __name__ == "__mp_main__" and sys.argv[1] == "multiprocessing":
    importlib.import_module("test._test_multiprocessing").install_tests_in_module_dict(
        globals(), sys.argv[2]
    )

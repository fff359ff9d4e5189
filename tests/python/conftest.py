"""Both ends of a channel, for the tests of the Python module."""

import pytest

import shmbuf


@pytest.fixture
def listener(name):
    with shmbuf.listen(name) as channel:
        yield channel


@pytest.fixture
def sender(listener):
    with shmbuf.connect(listener.name) as channel:
        yield channel

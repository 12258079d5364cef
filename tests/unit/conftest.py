"""The tests in this folder start no process, which keeps `make test-unit` quick."""

import os
import subprocess

import pytest

ADVICE = "a test in tests/unit may not start a process; move it to tests/store"


@pytest.fixture(scope="session")
def shared_stores():
    pytest.fail(ADVICE)


@pytest.fixture
def new_store():
    pytest.fail(ADVICE)


@pytest.fixture(scope="session")
def ranks():
    pytest.fail(ADVICE)


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    def refuse(*args, **options):
        pytest.fail(ADVICE)

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(os, "fork", refuse)

"""Who is behind: what `stat`, `top` and the metrics say of followers and pins."""

import asyncio
import os
import signal
import socket
import time
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import meshstore.sync as ts
from meshstore._cli.app import app
from meshstore._tensors.client import following
from support.oracle import as_rank
from support.standing import Standing, free_ports
from support.stores import controller_pid
from support.waiting import eventually

ME = f"{socket.gethostname()}:{os.getpid()}"


def state():
    return {"w": torch.ones(4)}


def held(store, key):
    """Each holder's kind and version, and whether it is behind."""
    holders = ts.stat(key, store_name=store).holders
    assert {(holder.key, holder.process) for holder in holders} <= {(key, ME)}
    return {(holder.kind, holder.version, holder.behind_seconds > 0) for holder in holders}


def test_followers_and_pins_are_listed_while_they_last(any_store, key):
    slow, quick = (ts.Follower(key, store_name=any_store) for _ in range(2))
    assert slow.update(state(), timeout=0) is None
    ts.put_state_dict(state(), key, any_store)
    assert held(any_store, key) == {("follower", None, True)}
    slow.update(state())
    with ts.pin(key, store_name=any_store):
        assert held(any_store, key) == {("follower", 1, False), ("pin", 1, False)}
        before_put = time.monotonic()
        ts.put_state_dict(state(), key, any_store)
        after_put = time.monotonic()
        ts.put_state_dict(state(), key, any_store)  # which must not start the clock again
        quick.update(state())
        asked = time.monotonic()
        *behind, current = ts.stat(key, store_name=any_store).holders
        assert {holder.kind for holder in behind} == {"follower", "pin"}
        for holder in behind:
            assert (holder.version, holder.newest) == (1, 3)
            assert asked - after_put <= holder.behind_seconds <= time.monotonic() - before_put
            assert holder.held_seconds > holder.behind_seconds
        assert (current.version, current.behind_seconds) == (3, 0)
        for words in ["stat", key], ["top", "--once", "--interval", "0.05"]:
            lines = CliRunner().invoke(app, [*words, "--store", any_store]).output.splitlines()
            rows = [line.split() for line in lines if line.split()[:1] == [key]]
            assert sorted((*row[1:5], len(row)) for row in rows) == [
                ("follower", ME, "1", "3", 7),
                ("follower", ME, "3", "3", 6),
                ("pin", ME, "1", "3", 7),
            ]
    del slow
    assert held(any_store, key) == {("follower", 3, False)}

    ts.delete(key, store_name=any_store)  # a rollback to the same number
    ts.put_state_dict(state(), key, any_store, version=3)
    assert held(any_store, key) == {("follower", 3, True)}


def test_an_engine_that_loads_through_weights_is_a_follower(any_store, key):
    def load(has_failed):
        with ts.weights(key, store_name=any_store) as weights:
            for _, tensor in weights:
                torch.empty(4).copy_(tensor)
            assert not has_failed

    ts.put_state_dict(state(), key, any_store)
    with ts.weights(key, store_name=any_store):
        pass
    assert held(any_store, key) == set()
    for version in 2, 3:
        ts.put_state_dict(state(), key, any_store)
        load(has_failed=False)
        assert held(any_store, key) == {("follower", version, False)}
    with pytest.raises(AssertionError):
        load(has_failed=True)
    assert held(any_store, key) == {("follower", None, True)}


def test_a_follower_names_the_ranks_that_a_stuck_version_lacks(any_store, key, monkeypatch, caplog):
    monkeypatch.setattr(following, "QUIET_SECONDS", 0)
    ts.put_state_dict(state(), key, any_store)
    follower = ts.Follower(key, store_name=any_store)
    assert [follower.update(state(), timeout=0) for _ in range(2)] == [1, None]
    assert not caplog.messages
    with as_rank(0, 2):
        ts.put_state_dict(state(), key, any_store, writers=2)
    assert [follower.update(state(), timeout=0) for _ in range(2)] == [None, None]
    [message] = caplog.messages
    assert "version 2 has 1 part of writers=2, and ranks [1] are missing" in message


def test_metrics_name_keys_if_asked_and_outlast_the_controller(key):
    def scrape():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = direct.open(f"http://127.0.0.1:{port}").read().decode()
        labels = {"process": ME, "key": "policy"}
        families = text_string_to_metric_families(text)
        samples = [sample for family in families for sample in family.samples]
        return {sample.name: sample.value for sample in samples if sample.labels == labels}

    def has_both():
        try:
            return len(scrape()) == 6
        except OSError:
            return False

    [port] = free_ports(1)
    variables = {"MESHSTORE_METRICS_KEYS": "1"}
    with Standing("--name", key, "--metrics-port", port, env=variables) as standing:
        ts.connect(standing.ready().text, store_name=key)
        try:
            ts.put_state_dict(state(), "policy", key)
            follower = ts.Follower("policy", store_name=key)
            with ts.pin("policy", store_name=key):
                ts.put_state_dict(state(), "policy", key)
                follower.update(state())
                # A new controller hears of both, though neither makes a call.
                os.kill(asyncio.run(controller_pid(key)), signal.SIGKILL)
                asyncio.run(eventually(has_both, 60))
                gauges = scrape()
            assert (gauges["meshstore_pin_version"], gauges["meshstore_follower_version"]) == (1, 2)
            assert gauges["meshstore_follower_behind_seconds"] == 0
            assert gauges["meshstore_pin_behind_seconds"] > 0
        finally:
            ts.shutdown(key)
        asyncio.run(eventually(lambda: not scrape()))

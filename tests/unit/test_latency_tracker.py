"""`meshstore.logging.LatencyTracker`, which programs written for TorchStore use."""

from types import SimpleNamespace

import torch

import meshstore as ts


def test_the_latency_tracker_logs_each_step_and_the_whole(caplog, monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([10.0, 10.5, 12.5, 13.0]).__next__)
    monkeypatch.setattr(ts.logging, "time", clock)
    with caplog.at_level("DEBUG", "meshstore"):
        tracker = ts.logging.LatencyTracker("sync")
        tracker.track_step("put")
        tracker.track_step("get", torch.empty(10**9, device="meta"))
        tracker.track_e2e()
    expected = ["sync:put took 0.500000 s", "sync:get took 2.000000 s (2.00 GB/s)"]
    # Once Monarch has started in this process, it puts the actor's name before every message.
    messages = [each.rpartition("] ")[2] for each in caplog.messages]
    assert messages == [*expected, "sync took 3.000000 s"]

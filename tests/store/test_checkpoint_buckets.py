"""Checkpoints in object storage. A proxy before the server counts requests, and makes them fail."""

import asyncio
import errno
import itertools
import json
import logging
import os
import pickle
import re
import signal
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load as from_bytes
from safetensors.torch import save_file

import meshstore as ts
from meshstore._tensors.checkpoint_files import bucket_save, offline, writing
from meshstore._tensors.checkpoint_files.files import DamagedError
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore_core.messages.files import Import
from meshstore_core.storage import location_of
from support.buckets import (
    DROP,
    LOSE_REPLY,
    MINIO,
    SECRET,
    Forwarder,
    bucket,
    free_port,
    proxy,
    s3_server,
)
from support.checkpoints import (
    FORMAT_1,
    INDEX,
    MIB,
    WEIGHTS,
    assert_identical,
    assert_opens_as,
    by_safetensors,
    clear_leftovers,
    command,
    committed,
    convert,
    format_1_state,
    in_name_order,
    loaded,
    noise,
    overtaken,
    put_sharded,
    refusing,
    tiny_llama,
    write_series,
)
from support.waiting import eventually

__all__ = ["bucket", "command", "loaded", "proxy", "s3_server"]  # fixtures


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def open_uploads(s3_server, bucket):
    return s3_server.client.list_multipart_uploads(Bucket=bucket[5:]).get("Uploads", [])


def bytes_asked(requests):
    ranges = (re.findall(r"\d+", each.headers.get("range", "1-0")) for each in requests)
    return sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.fixture
def callers_bytes(bucket, monkeypatch):
    """The sizes of this process's own reads and uploads."""
    sizes, kind = [], type(location_of(bucket))
    read_into, writer = kind.read_into, kind.writer

    def counted(self, *args):
        sizes.append(read_into(self, *args))
        return sizes[-1]

    monkeypatch.setattr(kind, "read_into", counted)
    monkeypatch.setattr(kind, "writer", lambda self, n: sizes.append(n) or writer(self, n))
    return sizes


async def test_volumes_upload_and_download(
    any_store, key, bucket, s3_server, proxy, tmp_path, monkeypatch, callers_bytes
):
    monkeypatch.setattr(writing, "MIN_FILE_BYTES", MIB)
    state, url = {"a": noise(1506, 3001), "b": noise(1100, 3001)}, f"{bucket}/my run é+%41/step-1"
    nbytes = sum(tensor.nbytes for tensor in state.values())
    await put_sharded(state, key, any_store, "columns")
    await ts.save(key, url, store_name=any_store)
    assert_identical(by_safetensors(s3_server.download(url, tmp_path)), state)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert max(each.nbytes for each in proxy.requests) == 8 * MIB

    await ts.load(url, f"{key}-back", store_name=any_store)
    assert_identical(await ts.get_state_dict(f"{key}-back", store_name=any_store), state)
    assert nbytes <= bytes_asked(proxy.requests) < nbytes + 10_000
    assert sum(callers_bytes) < 10_000

    # The download is a checkpoint too, which a save replaces whole.
    await ts.load(tmp_path, key, store_name=any_store, entry="b")
    await ts.save(key, tmp_path, store_name=any_store)
    assert_identical(by_safetensors(tmp_path), {"tensor": state["b"]})

    [name] = [name for name in s3_server.sizes(url) if "00002-of" in name]
    s3_server.write(f"{url}/{name}", s3_server.read(f"{url}/{name}")[:-4] + b"oops")
    with pytest.raises(DamagedError, match=f"{name} is damaged.*'b'"):
        await ts.load(url, key, store_name=any_store)


async def test_a_jobs_store_uses_the_callers_keys_and_none_of_its_own(
    new_store, bucket, proxy, monkeypatch, callers_bytes, caplog
):
    # The store's own variables name a port that nothing listens on, and the wrong keys.
    nowhere = f"http://127.0.0.1:{free_port()}"
    own = {"AWS_ACCESS_KEY_ID": "another", "AWS_SESSION_TOKEN": "another's"}
    own |= dict.fromkeys(["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], nowhere)
    caplog.set_level(logging.DEBUG, "meshstore")
    with monkeypatch.context() as at_the_start:
        for name, value in own.items():
            at_the_start.setenv(name, value)
        store = await new_store()
    await ts.put("w", noise(MIB), store)
    await ts.save("w", bucket, store_name=store)
    await ts.load(bucket, "back", store_name=store)
    assert_identical(await ts.get("back", store_name=store), noise(MIB))
    assert sum(callers_bytes) < 10_000
    assert not any("x-amz-security-token" in each.headers for each in proxy.requests)
    file = location_of(bucket)
    assert SECRET not in repr((file.settings(), caplog.text, pickle.dumps(file)))


async def test_the_caller_takes_over_from_volumes(
    any_store, key, bucket, proxy, s3_server, monkeypatch
):
    def refuse_one_part(request):
        return 403 if "partNumber=2" in request.path and not next(parts) else None

    parts, proxy.fault, state, done = itertools.count(), refuse_one_part, noise(5 * MIB), []
    await ts.put(key, state, any_store)
    await ts.save(key, f"{bucket}/it", store_name=any_store, progress=done.append)
    assert next(parts) == 2 and sum(done) == state.nbytes
    refusing(monkeypatch, Import)
    await ts.load(f"{bucket}/it", "back", store_name=any_store)
    assert_identical(await ts.get("back", store_name=any_store), state)
    assert not open_uploads(s3_server, bucket)


@pytest.fixture
def save_value(tmp_path):
    def save(value, url):
        save_file({"w": torch.full((9,), value)}, tmp_path / f"{value}.safetensors")
        convert(tmp_path / f"{value}.safetensors", url)

    return save


def value_at(s3_server, url):
    """As we read it, and as other tools do. None where there is no checkpoint."""
    ours = theirs = None
    if "meshstore.json" in (names := s3_server.sizes(url)):
        checkpoint = open_checkpoint(url, False)
        offline.read_digests(checkpoint, int)
        ours = int(from_bytes(s3_server.read(str(checkpoint.files[-1])))["w"][0])
    if INDEX in names:
        file = json.loads(s3_server.read(f"{url}/{INDEX}"))["weight_map"]["w"]
        theirs = int(from_bytes(s3_server.read(f"{url}/{file}"))["w"][0])
    return ours, theirs


@pytest.mark.filterwarnings("ignore:.*has not updated")
@pytest.mark.parametrize("old", [None, 1])
@pytest.mark.parametrize("how", ["killed", "refused"] if MINIO else ["killed"])  # moto is slow
def test_a_save_that_ends_at_each_write(bucket, s3_server, proxy, save_value, old, how):
    """To the bucket, a killed save is one whose further requests never arrive."""

    def fault(request):
        if request.method in ("PUT", "POST", "DELETE"):
            writes.append(request)
        is_last = len(writes) == step + 1 and writes[-1] is request
        return 403 if is_last or (how == "killed" and len(writes) > step) else None

    outcomes = []
    for step in range(5 if old else 4):
        url, writes = f"{bucket}/{step}/saved", []
        if old:
            save_value(old, url)
        s3_server.write(f"{url}/config.json", b"{}")
        proxy.fault, is_refused = fault, False
        try:
            save_value(2, url)
        except ts.DiskError as error:
            is_refused = error.errno == errno.EACCES
        proxy.fault = lambda request: None
        outcomes.append((is_refused, *value_at(s3_server, url)))
        root, (ours, _) = location_of(url).parent, outcomes[-1][1:]
        assert committed(root) == (["saved"] if ours else [])
        if step % 2:
            clear_leftovers(root, bool)
        else:
            save_value(ours := 3, url)
        assert value_at(s3_server, url) == (ours, ours)
        assert len(s3_server.sizes(url)) == (4 if ours else 1)
        assert s3_server.read(f"{url}/config.json") == b"{}"
    # The writes are the data, the manifest, the index, and the old data's deletion.
    assert outcomes[:4] == [(True, old, old), (True, old, old), (True, 2, old), (False, 2, 2)]


async def test_passing_errors_are_retried(any_store, key, bucket, proxy, s3_server, callers_bytes):
    def each_kind_fails_once(request):
        kind = (
            request.method,
            re.sub(r"=[^&]*|-[0-9a-f]{16}", "", request.path),
            "range" in request.headers,
        )
        if kind not in seen:
            seen.add(kind)
            return DROP if request.method in ("GET", "HEAD") else 503

    seen, proxy.fault, state = set(), each_kind_fails_once, noise(3 * MIB)
    await ts.put(key, state, any_store)
    await ts.save(key, f"{bucket}/it", store_name=any_store)
    await ts.load(f"{bucket}/it", "back", store_name=any_store)
    assert_identical(await ts.get("back", store_name=any_store), state)
    assert len(seen) > 10 and sum(callers_bytes) < 10_000


@pytest.mark.parametrize("fault", [LOSE_REPLY, DROP, 501])
def test_a_commit_that_is_not_answered_or_not_conditional(
    bucket, s3_server, proxy, save_value, fault, monkeypatch
):
    def once(request):
        if request.method == "PUT" and "if-match" in request.headers:
            commits.append(request)
            return fault if fault == 501 or len(commits) == 1 else None

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    save_value(1, bucket)
    commits, proxy.fault = [], once
    save_value(2, bucket)
    assert commits and value_at(s3_server, bucket) == (2, 2) and len(s3_server.sizes(bucket)) == 3


def test_conditional_writes_can_be_turned_off(bucket, s3_server, proxy, save_value, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    for value in 1, 2:
        save_value(value, bucket)
    assert value_at(s3_server, bucket) == (2, 2)
    assert not any("if-none-match" in each.headers for each in proxy.requests)


@pytest.mark.parametrize("old", [None, 1])
def test_of_two_saves_at_once_one_is_told_that_it_lost(bucket, s3_server, proxy, save_value, old):
    def another_save_comes_first(request):
        if request.method == "PUT" and request.path.endswith("meshstore.json"):
            proxy.fault = lambda request: None
            save_value(3, bucket)

    if old:
        save_value(old, bucket)
    proxy.fault = another_save_comes_first
    with pytest.raises(ts.CheckpointError, match="another process saved"):
        save_value(2, bucket)
    assert value_at(s3_server, bucket) == (3, 3) and len(s3_server.sizes(bucket)) == 3


def test_a_save_whose_files_were_cleared_does_not_commit(
    bucket, s3_server, save_value, monkeypatch
):
    def cleared_first(self, *args):
        bucket_save._running.clear()  # as another process sees it
        clear_leftovers(location_of(bucket), bool)
        commit(self, *args)

    save_value(1, f"{bucket}/it")
    commit = bucket_save.BucketSave.commit
    monkeypatch.setattr(bucket_save.BucketSave, "commit", cleared_first)
    with pytest.raises(ts.CheckpointError, match="or cleared it"):
        save_value(2, f"{bucket}/it")
    assert value_at(s3_server, f"{bucket}/it") == (1, 1)


async def test_a_cancelled_save_leaves_no_parts(any_store, key, bucket, proxy, s3_server):
    def hold_up(request):
        if "partNumber" in request.path:
            has_begun.set()
            may_go_on.wait(60)

    has_begun, may_go_on, proxy.fault = threading.Event(), threading.Event(), hold_up
    await ts.put(key, torch.zeros(20 * MIB), any_store)
    saving = asyncio.create_task(ts.save(key, bucket, store_name=any_store))
    await eventually(has_begun.is_set)
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    may_go_on.set()
    await eventually(lambda: not open_uploads(s3_server, bucket))
    assert not s3_server.sizes(bucket)
    assert sum(each.nbytes for each in proxy.requests) <= 48 * MIB  # it had waited for the server


async def test_a_load_that_a_save_overtakes_starts_over(loaded, bucket, save_value, monkeypatch):
    await asyncio.to_thread(save_value, 1, bucket)
    overtaken(monkeypatch, lambda: save_value(2, bucket))
    assert_identical(await loaded(bucket), {"w": torch.full((9,), 2)})


@pytest.mark.parametrize("what", ["keys", "secret", "bucket", "endpoint"])
async def test_a_clear_error_with_no_secret_in_it(
    any_store, key, bucket, proxy, monkeypatch, command, caplog, what
):
    url, expected = f"{bucket}/it", r"access was denied.*AWS_\* variables"
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "token-0123456789")
    if what == "keys":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    elif what == "secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong")
        proxy.fault = lambda request: None if MINIO else 403
    elif what == "bucket":
        monkeypatch.delenv("AWS_SESSION_TOKEN")
        url, expected = f"{bucket}-not/it", f"there is no bucket {bucket}-not"
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:{token}@127.0.0.1:{free_port()}")
        expected = "Check the endpoint"
    await ts.put(key, torch.ones(1), any_store)
    caplog.set_level(logging.DEBUG, "meshstore")
    shown = []
    for call in (
        lambda: ts.save(key, url, store_name=any_store),
        lambda: ts.load(url, key, store_name=any_store),
        lambda: asyncio.to_thread(committed, location_of(url)),
    ):
        with pytest.raises(ts.DiskError, match=f"{url}.*{expected}") as refusal:
            await call()
        shown += traceback.format_exception(refusal.value)
    code, text = await asyncio.to_thread(command, "verify", url)
    assert code == 1 and re.search(expected, " ".join(text.split()))
    assert not re.search(f"{SECRET}|{token}|Signature=", repr((shown, text, caplog.text)))


@pytest.mark.parametrize(
    "url",
    ["s3://", "s3://a//b", "s3://a/../b", "s3://id:hush@a/b", "az://a/b?sig=hush", "x://hush"],
)
def test_malformed_urls(bucket, url):
    with pytest.raises(ts.InvalidValueError, match=r"Write it as|cannot open a URL") as refusal:
        location_of(url)
    assert "hush" not in str(refusal.value)


class OneObject(Forwarder):
    """Stands for a server of any cloud, whose one object changes before each write."""

    def do_HEAD(self):
        known = {"ETag": '"tag"', "x-goog-generation": 7, "Content-Length": 1}
        if self.server.requests:
            known |= {
                "ETag": '"new"',
                "x-goog-meta-meshstorewrite": 1,
                "x-ms-meta-meshstorewrite": 1,
            }
        self.reply(200, [*known.items(), ("Last-Modified", self.date_time_string())], b"")

    def do_PUT(self):
        self.rfile.read(1)
        self.server.requests.append((self.path, self.headers))
        self.reply(412, [("Content-Length", 0)], b"")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_commit_is_conditional_in_the_other_clouds_too(proxy, scheme, monkeypatch):
    proxy.RequestHandlerClass, endpoint = OneObject, f"http://127.0.0.1:{proxy.server_port}"
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    account |= {"gcs_base_url": endpoint, "disable_oauth": True}
    settings = {
        "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"},
        "az": {
            "AZURE_STORAGE_ACCOUNT_NAME": "tests",
            "AZURE_STORAGE_ACCOUNT_KEY": "bm90IGEga2V5",
            "AZURE_STORAGE_ENDPOINT": endpoint,
        },
    }
    for name, value in settings[scheme].items():
        monkeypatch.setenv(name, value)
    file = location_of(f"{scheme}://bucket/it")
    assert not file.put_unless_changed(b"1", file.object_info())
    [(path, headers)] = proxy.requests
    assert path == "/bucket/it"
    name, value = {"gs": ("x-goog-if-generation-match", "7"), "az": ("If-Match", '"tag"')}[scheme]
    assert headers[name] == value


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_rather_than_left_waiting(bucket):
    assert committed(location_of(bucket)) == []
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            committed(location_of(bucket))
        finally:
            os._exit(0 if "'spawn' method" in str(sys.exception()) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_location_is_made_of_what_users_pass(bucket, monkeypatch):
    for spelled in f"{bucket}/a", f"{bucket}/a/", Path(bucket) / "a", location_of(bucket) / "a":
        assert str(location_of(spelled) / "b") == f"{bucket}/a/b"
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ts.InvalidValueError, match="`cloud` extra"):
        location_of("s3://another-bucket")


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", INDEX, ""])
def test_what_is_no_checkpoint_is_never_replaced(bucket, s3_server, save_value, name):
    s3_server.write(f"{bucket}/it/{name}".rstrip("/"), b"mine")
    if name.startswith("model"):
        s3_server.write(f"{bucket}/it/config.json", b"{}")
    before = s3_server.sizes(bucket)
    with pytest.raises(ts.CheckpointError, match=r"is not a checkpoint|meshstore did not write"):
        save_value(1, f"{bucket}/it")
    assert s3_server.sizes(bucket) == before


async def test_others_folders(loaded, bucket, s3_server, tmp_path, save_value):
    write_series(tmp_path / "hf")
    index = "pytorch_model.bin.index.json"
    write_series(tmp_path / "bin", torch.save, "pytorch_model-{:05}-of-00002.bin", index)
    training = {"model": WEIGHTS | {"large": noise(700, 1000)}, "step": 3}
    dcp.save(training, checkpoint_id=tmp_path / "dcp", no_dist=True)
    s3_server.upload(tmp_path, bucket)
    s3_server.upload(FORMAT_1, f"{bucket}/ours")
    s3_server.write(f"{bucket}/hf/", b"")  # as a console marks a folder
    for name in "hf", f"hf/{INDEX}", "bin":
        assert_identical(await loaded(f"{bucket}/{name}"), WEIGHTS)
    assert_identical(in_name_order(await loaded(f"{bucket}/dcp")), in_name_order(training))
    assert_identical(await loaded(f"{bucket}/ours"), format_1_state())
    with pytest.raises(ts.CheckpointNotFoundError, match="nothing is missing"):
        await loaded(f"{bucket}/nothing")

    await asyncio.to_thread(save_value, 2, f"{bucket}/ours")
    assert len(s3_server.sizes(f"{bucket}/ours")) == 3


def test_the_commands_take_urls(bucket, s3_server, tmp_path, command):
    model, step = tiny_llama(), f"{bucket}/run/step-8"
    torch.save({"model": model.state_dict(), "step": 8}, tmp_path / "state.pt")
    s3_server.write(f"{bucket}/hf/config.json", model.config.to_json_string().encode())
    for words in [
        ("convert", tmp_path / "state.pt", step),
        ("diff", step, tmp_path / "state.pt"),
        ("verify", step),
        ("inspect", step),
        ("convert", step, f"{bucket}/hf/", "--entry", "model", "--dtype", "bfloat16"),
    ]:
        code, text = command(*words)
        assert code == 0, text
    assert_opens_as(s3_server.download(f"{bucket}/hf", tmp_path / "hf"), model, torch.bfloat16)

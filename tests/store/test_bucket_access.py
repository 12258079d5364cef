"""Reaching a bucket as clusters are set up: keys that change, profiles, proxies and faults.

Each chain of credentials here ends in static keys, and no test asks a metadata service.
"""

import errno
import json
import logging
import os
import ssl
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
import torch
from msgspec import msgpack

import meshstore as ts
import meshstore.sync
from meshstore._tensors.checkpoint_files import bucket_save
from meshstore_core.messages.files import CloudSettings, Import
from meshstore_core.storage import buckets, cloud, location_of, settings
from support.buckets import (
    CUT_REPLY,
    KEY_ID,
    LOSE_REPLY,
    MINIO,
    RESET,
    SECRET,
    Forwarder,
    Proxy,
    bucket,
    cut_replies,
    free_port,
    proxy,
    s3_server,
)
from support.checkpoints import MIB, assert_identical, noise, refusing

__all__ = ["bucket", "proxy", "s3_server"]  # fixtures


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(buckets, "FIRST_PAUSE", 0.002)


@pytest.fixture
def round_trip(any_store, key, bucket, caplog):
    """Save and load, and check that the volumes did so without the caller's help."""

    async def run():
        caplog.set_level(logging.INFO, "meshstore")
        await ts.put(key, noise(1000), any_store)
        await ts.save(key, f"{bucket}/it", store_name=any_store)
        await ts.load(f"{bucket}/it", f"{key}-back", store_name=any_store)
        assert_identical(await ts.get(f"{key}-back", store_name=any_store), noise(1000))
        assert "this process will" not in caplog.text

    return run


def remove_keys_from_the_environment(monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)


# Keys


@pytest.mark.skipif(bool(MINIO), reason="MinIO takes only the tokens that it has issued")
def test_a_checkpointer_uses_a_refreshed_token(any_store, bucket, proxy, monkeypatch, caplog):
    def only_the_current_token(request):
        if request.headers["x-amz-security-token"] != os.environ["AWS_SESSION_TOKEN"]:
            return 403

    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-0")
    proxy.fault = only_the_current_token
    with meshstore.sync.Checkpointer(f"{bucket}/run", store_name=any_store) as checkpoints:
        for step in 1, 2:
            monkeypatch.setenv("AWS_SESSION_TOKEN", f"token-{step}")
            checkpoints.save(step, {"w": torch.full((3,), step)})
            checkpoints.wait()
    assert (location_of(bucket) / "run").children().keys() >= {"step-1", "step-2"}
    assert "this process will" not in caplog.text


async def test_a_profile_gives_keys_and_endpoint_and_is_read_again(
    bucket, proxy, round_trip, tmp_path, monkeypatch
):
    def write_keys(key_id):
        keys = f"aws_access_key_id = {key_id}\naws_secret_access_key = {SECRET}\n"
        (tmp_path / "credentials").write_text(f"[lab]\n{keys}")

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(f"[profile lab]\nendpoint_url = {endpoint}\n")
    write_keys("expired")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    remove_keys_from_the_environment(monkeypatch)
    root = location_of(bucket)
    assert root.settings().endpoint == endpoint
    with pytest.raises(PermissionError, match="or the profile"):
        root.names()
    write_keys(KEY_ID)
    await round_trip()
    assert root.names() == ["it"]
    assert "AWS_ACCESS_KEY_ID" not in os.environ


async def test_a_credential_process_runs_in_the_caller_and_only_when_needed(
    bucket, proxy, round_trip, tmp_path, monkeypatch
):
    def give_out(key_id, lifetime):
        expiry = (datetime.now(UTC) + lifetime).isoformat()
        keys = {"Version": 1, "AccessKeyId": key_id, "SecretAccessKey": SECRET}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": expiry}))

    program = f'sh -c "echo $PPID >> {tmp_path}/runs; cat {tmp_path}/keys"'
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {program}\n")
    give_out("revoked", timedelta(hours=1))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    remove_keys_from_the_environment(monkeypatch)
    root = location_of(bucket)
    assert root.settings().config["access_key_id"] == "revoked"

    give_out(KEY_ID, timedelta(minutes=5))  # the server's refusal makes it look again
    await round_trip()
    runs = (tmp_path / "runs").read_text().split()
    assert set(runs) == {str(os.getpid())} and len(runs) <= 3

    give_out("renewed", timedelta(hours=1))  # and so does an expiry that is near
    monkeypatch.setattr(settings, "ASK_AGAIN_SECONDS", 0)
    assert root.settings().config["access_key_id"] == "renewed"


class AnyCloud(Forwarder):
    """Records each request's path and authorization, and has no objects."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.reply(404, [("Content-Length", 0)], b"")


def as_a_volume_asks(url, server):
    """Return the request that reaches the server from a volume, and check that ours is alike."""
    server.RequestHandlerClass = AnyCloud
    file = location_of(url)
    borrowed = msgpack.decode(msgpack.encode(file.settings()), type=CloudSettings)
    assert file.object_info() is location_of(url, borrowed).object_info() is None
    ours, theirs = server.requests
    assert ours[0] == theirs[0]
    return theirs


def test_an_azure_connection_string(proxy, monkeypatch):
    endpoint = f"http://127.0.0.1:{proxy.server_port}/lab"
    text = f"AccountName=lab;AccountKey=bm90IGEga2V5IQ==;BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    path, authorization = as_a_volume_asks("az://runs/it", proxy)
    assert path == "/lab/runs/it" and authorization.startswith("SharedKey lab:")


def test_a_token_from_azures_sdk(proxy, monkeypatch):
    from azure import identity
    from azure.core.credentials import AccessToken

    class StaticCredential:
        def get_token(self, scope):
            return AccessToken(f"for-{scope}", 2**32)

    monkeypatch.setattr(identity, "DefaultAzureCredential", StaticCredential)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{proxy.server_port}")
    expected = "/runs/it", "Bearer for-https://storage.azure.com/.default"
    assert as_a_volume_asks("az://runs/it", proxy) == expected


def test_a_token_from_googles_sdk_for_a_file_that_obstore_cannot_read(proxy, tmp_path, monkeypatch):
    import google.auth
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr(google.auth, "default", lambda scopes: (Credentials("static"), None))
    (tmp_path / "identity.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "identity.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{proxy.server_port}")
    assert as_a_volume_asks("gs://runs/it", proxy) == ("/runs/it", "Bearer static")


def test_a_service_account_needs_no_file_on_the_volumes_host(proxy, tmp_path, monkeypatch):
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    account |= {"gcs_base_url": f"http://127.0.0.1:{proxy.server_port}", "disable_oauth": True}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", str(tmp_path / "account.json"))
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    proxy.RequestHandlerClass, file = AnyCloud, location_of("gs://runs/it")
    assert file.object_info() is None
    borrowed = file.settings()
    (tmp_path / "account.json").unlink()
    assert location_of("gs://runs/it", borrowed).object_info() is None
    assert [path for path, _ in proxy.requests] == ["/runs/it", "/runs/it"]


# The network


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
async def test_volumes_trust_the_callers_authority(
    bucket, s3_server, round_trip, tmp_path, monkeypatch, variable
):
    certificate, private = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=s3"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    files = ["-out", certificate, "-keyout", private]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    with Proxy(s3_server.port) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
            with pytest.raises(OSError, match="certificate is not trusted"):
                location_of(bucket).names()
            monkeypatch.setenv(variable, str(certificate))
            await round_trip()
            assert location_of(bucket).unfinished_uploads() == []
        finally:
            server.shutdown()


async def test_volumes_use_the_callers_proxy(any_store, proxy, round_trip, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")  # nothing listens
    await round_trip()


async def test_the_user_is_told_once_when_volumes_cannot_reach_a_bucket(
    any_store, key, bucket, monkeypatch, caplog
):
    await ts.put(key, noise(1000), any_store)
    await ts.save(key, bucket, store_name=any_store)
    refusing(monkeypatch, Import)
    for _ in range(2):
        await ts.load(bucket, key, store_name=any_store)
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert f"could not read {bucket}/" in warning.getMessage()


def test_a_timeout_is_obeyed_on_plain_http(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "100ms")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    has_given_up = threading.Event()
    proxy.fault = lambda request: has_given_up.wait(10) and None
    with pytest.raises(OSError, match="Check the endpoint"):
        location_of(bucket).names()
    has_given_up.set()


def test_an_endpoint_that_names_another_bucket(bucket, s3_server, monkeypatch):
    name = bucket.removeprefix("s3://")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3_server.endpoint}/{name}")
    location_of(f"{bucket}/right").put(b"1")
    with pytest.raises(OSError, match="does not name 'bbb'"):
        location_of("s3://bbb/wrong").put(b"1")
    assert s3_server.sizes(bucket) == {"right": 1}

    buckets._check_endpoint_names("aaa", "https://aaa.example")
    for other in "bbb", "aa", "example":
        with pytest.raises(OSError, match="does not name"):
            buckets._check_endpoint_names(other, "https://aaa.example")


def test_a_variable_does_not_override_the_urls_bucket(bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_BUCKET", "another")
    location_of(f"{bucket}/it").put(b"1")
    assert s3_server.sizes(bucket) == {"it": 1}


@pytest.mark.skipif(bool(MINIO), reason="MinIO refuses such names")
def test_names_that_are_no_paths_are_ignored(any_store, bucket, s3_server):
    odd = ["run//events.out", "run/./a", "run/../b", "run/tab\there", "run/step-1//c"]
    for name in odd:
        s3_server.write(f"{bucket}/{name}", b"theirs")
    with meshstore.sync.Checkpointer(f"{bucket}/run", keep=1, store_name=any_store) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, {"w": torch.full((3,), step)})
    with meshstore.sync.Checkpointer(f"{bucket}/run", store_name=any_store) as checkpoints:
        state = {"w": torch.zeros(3, dtype=torch.int64)}
        assert checkpoints.restore(state) == 2
    assert state["w"].tolist() == [2, 2, 2]
    assert s3_server.sizes(bucket).keys() >= set(odd)


# Passing faults


def each_request_fails_once(fault):
    seen = set()

    def first_time(request):
        if (request.method, request.path) not in seen:
            seen.add((request.method, request.path))
            return fault

    return first_time


@pytest.mark.parametrize("fault", [LOSE_REPLY, CUT_REPLY, RESET, 500])
def test_every_request_survives_a_fault(bucket, proxy, s3_server, fault):
    root, data = location_of(bucket), os.urandom(cloud.PART_BYTES + 1)
    proxy.fault = each_request_fails_once(fault)
    writer = (root / "large").writer(len(data))
    writer.write(memoryview(data))
    writer.finish()
    (root / "small").put(b"1")
    (root / "small").copy_to(root / "copy")
    (root / "small").delete()
    assert [(root / "lease").create(b"same"), (root / "lease").create(b"same")] == [True, False]
    assert root.names() == ["copy", "large", "lease"]
    buffer = bytearray(len(data))
    assert (root / "large").read_into(0, [memoryview(buffer)[:9], memoryview(buffer)[9:]])
    assert buffer == data
    for upload in root.unfinished_uploads():
        upload.abort()
    assert proxy.faults >= 12


def test_one_who_lost_a_race_is_not_misled_by_equal_content(bucket, proxy):
    def another_comes_first(request):
        if request.method == "PUT":
            proxy.fault = lambda request: None
            assert file.create(b"same")
            return LOSE_REPLY

    file, proxy.fault = location_of(bucket) / "lease", another_comes_first
    assert not file.create(b"same")


def test_retries_are_bounded(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.fault = lambda request: 503
    with pytest.raises(OSError, match="SlowDown") as failure:
        location_of(f"{bucket}/it").delete()
    assert (failure.value.errno, len(proxy.requests)) == (errno.EIO, 3)


def test_a_failed_clean_up_fails_no_save(any_store, bucket, proxy, s3_server):
    def no_deletes(request):
        if request.method == "DELETE" or "?delete" in request.path or "?uploads" in request.path:
            return 403

    proxy.fault = no_deletes
    with meshstore.sync.Checkpointer(f"{bucket}/run", keep=1, store_name=any_store) as checkpoints:
        for step in 1, 2, 3:
            checkpoints.save(step, {"w": torch.full((3,), step)})
            checkpoints.wait()
    assert "step-3/meshstore.json" in s3_server.sizes(f"{bucket}/run")


@pytest.mark.skipif(bool(MINIO), reason="MinIO lists no uploads by folder")
async def test_the_uploads_of_killed_saves_are_aborted(bucket, s3_server, round_trip):
    def unfinished():
        listed = s3_server.client.list_multipart_uploads(Bucket=name)
        return {upload["Key"] for upload in listed["Uploads"]}

    name, file = bucket.removeprefix("s3://"), f"model-{'0' * 16}-00001-of-00001.safetensors"
    for key in f"it/{file}", f"run/step-1/{file}", "run/theirs.tar", f"run-2/{file}":
        s3_server.client.create_multipart_upload(Bucket=name, Key=key)
    await round_trip()
    assert f"it/{file}" not in unfinished()
    bucket_save.abort_uploads(location_of(bucket) / "run")
    assert unfinished() == {"run/theirs.tar", f"run-2/{file}"}


@pytest.mark.skipif(bool(MINIO), reason="MinIO lists no uploads by folder")
async def test_a_save_leaves_the_uploads_of_a_save_to_a_subfolder(bucket, s3_server, round_trip):
    name = bucket.removeprefix("s3://")
    running = f"it/best/model-{'0' * 16}-00001-of-00001.safetensors"
    s3_server.client.create_multipart_upload(Bucket=name, Key=running)
    await round_trip()
    uploads = s3_server.client.list_multipart_uploads(Bucket=name).get("Uploads", [])
    assert [upload["Key"] for upload in uploads] == [running]


def test_cycles_of_save_and_restore_through_cut_replies(any_store, bucket, proxy, s3_server):
    """Each cycle is a new job. MESHSTORE_TEST_CYCLES asks for more, with a larger state."""
    cycles = int(os.environ.get("MESHSTORE_TEST_CYCLES", 3))
    size = 5 * MIB if "MESHSTORE_TEST_CYCLES" in os.environ else 1000
    proxy.fault = cut_replies(0.1, seed=0)
    run = f"{bucket}/run"
    for step in range(1, cycles + 1):
        with meshstore.sync.Checkpointer(run, keep=2, store_name=any_store) as checkpoints:
            checkpoints.save(step, {"w": noise(size) + step})
        for key in meshstore.sync.keys(store_name=any_store):  # so that it is read from the bucket
            meshstore.sync.delete(key, store_name=any_store)
        state = {"w": torch.zeros(size)}
        with meshstore.sync.Checkpointer(run, keep=2, store_name=any_store) as checkpoints:
            assert checkpoints.restore(state) == step
        assert_identical(state["w"], noise(size) + step)
    folders = {name.partition("/")[0] for name in s3_server.sizes(run) if name.startswith("step")}
    assert folders == {f"step-{cycles - 1}", f"step-{cycles}"}
    assert proxy.faults > cycles
    print(f"{cycles} cycles, {len(proxy.requests)} requests, {proxy.faults} cut", file=sys.stderr)

"""Sealing an address for one recipient, and the job secret that may stand behind that."""

import pytest

import meshstore as ts
from meshstore_core import handover
from meshstore_core.handover import Recipient, seal
from meshstore_core.messages.records import Address, Endpoint

ADDRESS = Address("name", bytes(range(32)), Endpoint("domain", "unix", ("::1", 1), True), 60)
SECRET = b"j" * 32


@pytest.mark.parametrize("job_secret", [None, SECRET])
def test_only_its_recipient_opens_an_unchanged_message(job_secret):
    recipient = Recipient(job_secret)
    sealed = seal(ADDRESS, recipient.public_key, job_secret)
    assert recipient.open(sealed) == ADDRESS and ADDRESS.secret not in sealed
    changed = [sealed[:n] + bytes([sealed[n] ^ 1]) + sealed[n + 1 :] for n in range(len(sealed))]
    for message in [*changed, sealed[:5], b""]:
        with pytest.raises(ts.InvalidValueError, match="not sealed"):
            recipient.open(message)
    with pytest.raises(ts.InvalidValueError, match="not sealed"):
        Recipient(job_secret).open(sealed)


@pytest.mark.parametrize("senders", [None, b"k" * 32])
def test_a_sender_without_the_job_secret_cannot_forge_an_address(senders):
    recipient = Recipient(SECRET)
    with pytest.raises(ts.InvalidValueError, match="not sealed"):
        recipient.open(seal(ADDRESS, recipient.public_key, senders))


def test_a_job_secret_is_long_and_private_and_in_no_error(monkeypatch, tmp_path):
    def refusal():
        with pytest.raises(ts.InvalidValueError) as raised:
            handover.job_secret()
        assert "jjjj" not in str(raised.value)
        return str(raised.value)

    assert handover.job_secret() is None
    monkeypatch.setenv(handover.FILE_VARIABLE, SECRET.decode())
    assert "readable file" in refusal()
    file = tmp_path / "secret"
    file.write_bytes(SECRET + b"\n")
    monkeypatch.setenv(handover.FILE_VARIABLE, str(file))
    file.chmod(0o640)
    assert "other users" in refusal()
    file.chmod(0o600)
    assert handover.job_secret() == SECRET
    monkeypatch.setenv(handover.VARIABLE, "jjjj")
    assert "not both" in refusal()
    monkeypatch.delenv(handover.FILE_VARIABLE)
    assert "at least 32" in refusal()

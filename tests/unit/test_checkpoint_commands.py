"""The commands that work on checkpoints without a store: convert, verify, diff and inspect."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from support.checkpoints import (
    FORMAT_1,
    WEIGHTS,
    assert_identical,
    by_safetensors,
    command,
    flip_bit,
    in_name_order,
)
from support.oracle import loads_old_format_safely

__all__ = ["command"]  # a fixture


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_convert_verify_and_diff(command, tmp_path):
    source, ours = tmp_path / "dcp", tmp_path / "ours"
    dcp.save({"model": WEIGHTS, "step": 3}, checkpoint_id=source, no_dist=True)
    assert command("convert", source, ours)[0] == 0
    assert_identical(
        in_name_order(by_safetensors(ours)), {f"model.{n}": t for n, t in WEIGHTS.items()}
    )
    assert command("diff", source, ours) == (0, "The checkpoints are equal.\n")
    assert json.loads(command("verify", ours, "--json")[1])["ok"]
    assert command("convert", ours, source)[0] == 1

    flip_bit(ours / "model-00001-of-00001.safetensors", -1)
    for arguments in ("verify", ours), ("convert", ours, tmp_path / "copy"):
        code, text = command(*arguments)
        assert code == 1 and "model.a.bias" in text and "model-00001-of-00001" in text
    assert not (tmp_path / "copy").exists()
    assert '"ok": false' in command("verify", ours, "--json")[1]
    assert command("diff", ours, tmp_path / "copy")[0] == 2
    code, text = command("diff", source, ours, "--json")
    found = json.loads(text)["differences"]
    assert (code, [each["name"] for each in found]) == (1, ["model.a.bias"])


def test_diff_tells_how_entries_differ(command, tmp_path):
    torch.save({"shape": torch.ones(2), "step": 1, "a": 0, "same": 1.5}, tmp_path / "a.pt")
    torch.save({"shape": torch.ones(3), "step": 2, "b": 0, "same": 1.5}, tmp_path / "b.pt")
    code, text = command("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--json")
    assert code == 1
    assert {each["name"]: each["difference"] for each in json.loads(text)["differences"]} == {
        "shape": "float32 [2] in A, float32 [3] in B",
        "step": "1 in A, 2 in B",
        "a": "only in A",
        "b": "only in B",
    }


def test_inspect(command, tmp_path):
    assert "tied to model.embed" in command("inspect", FORMAT_1)[1]
    save_file({"[red]\x1b[2J": torch.ones(2)}, tmp_path / "odd.safetensors")
    code, text = command("inspect", tmp_path / "odd.safetensors")
    assert code == 0 and r"[red]\x1b[2J" in text
    assert "no checksums" in command("verify", tmp_path / "odd.safetensors")[1]


@pytest.mark.parametrize("has_crcs", [True, False])
def test_verify_says_whether_it_had_checksums_to_go_by(command, tmp_path, has_crcs):
    torch.serialization.set_crc32_options(has_crcs)
    try:
        torch.save(WEIGHTS, tmp_path / "zip")
        torch.save(WEIGHTS, tmp_path / "old", _use_new_zipfile_serialization=False)
        dcp.save(WEIGHTS, checkpoint_id=tmp_path / "dcp", no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    for name, expected in {"zip": has_crcs, "old": False, "dcp": has_crcs}.items():
        trust = ["--allow-pickle"] * (name == "old" and not loads_old_format_safely())
        found = json.loads(command("verify", tmp_path / name, "--json", *trust)[1])
        assert (found["ok"], found["has_checksums"]) == (True, expected)


def test_the_commands_show_warnings(command, tmp_path):
    (tmp_path / "model").mkdir()
    torch.save(WEIGHTS, tmp_path / "model" / "pytorch_model.bin")
    save_file(WEIGHTS, tmp_path / "model" / "adapter_model.safetensors")
    for name, *more in ["inspect"], ["verify"], ["convert", tmp_path / "ours"]:
        code, text = command(name, tmp_path / "model", *more)
        assert code == 0 and text.count("meshstore: warning:") == 1 and "adapter_model" in text
    text = command("verify", tmp_path / "model", "--json")[1]
    [warning] = json.JSONDecoder().raw_decode(text)[0]["warnings"]
    assert "adapter_model.safetensors" in warning

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_reshard_checks_uneven_shards_and_prints_its_plan_and_times(tmp_path):
    flags = ["--writers=2", "--readers=3", "--rows=7", "--columns=10", "--steps=2"]
    command = [sys.executable, EXAMPLES / "reshard.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "70 elements in 6 transfers" in done.stdout
    assert "start-up: store" in done.stdout
    assert re.findall(r"^(\w+) .* first .* warm ", done.stdout, re.MULTILINE) == ["put", "get"]
    assert "OK: all 3 readers" in done.stdout


def test_weight_sync_matches_the_trainers_logits_at_every_version(tmp_path):
    command = [sys.executable, EXAMPLES / "weight_sync.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^version (\d+): logits match", done.stdout, re.MULTILINE) == ["1", "2", "3"]
    assert "OK: 2 generators followed 2 trainers" in done.stdout


def test_resume_goes_on_as_an_unbroken_run_on_two_other_meshes(tmp_path):
    command = [sys.executable, EXAMPLES / "resume.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^(.*), then losses (.*)$", done.stdout, re.MULTILINE)
    runs = {name: [float(loss) for loss in losses.split()] for name, losses in lines}
    unbroken = runs.pop("4 ranks: saved step 4")
    assert len(set(unbroken)) == 4
    assert list(runs) == ["3 ranks: bit-exact state", "2x2 mesh: bit-exact state"]
    assert list(runs.values()) == [pytest.approx(unbroken, rel=1e-5)] * 2

import re
from pathlib import Path

import pytest

from support.forked import Script

pytestmark = pytest.mark.default_settings

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_reshard_checks_uneven_shards_and_prints_its_plan_and_times(tmp_path):
    flags = ["--writers=2", "--readers=3", "--rows=7", "--columns=10", "--steps=2"]
    done = Script(EXAMPLES / "reshard.py", *flags, log=tmp_path / "log", cwd=tmp_path)
    assert done.wait() == 0, done.output
    assert "70 elements in 6 transfers" in done.output
    assert "start-up: store" in done.output
    assert re.findall(r"^(\w+) .* first .* warm ", done.output, re.MULTILINE) == ["put", "get"]
    assert "OK: all 3 readers" in done.output


def test_weight_sync_matches_the_trainers_logits_at_every_version(tmp_path):
    done = Script(EXAMPLES / "weight_sync.py", log=tmp_path / "log", cwd=tmp_path)
    assert done.wait() == 0, done.output
    assert re.findall(r"^version (\d+): logits match", done.output, re.MULTILINE) == ["1", "2", "3"]
    assert "OK: 2 generators followed 2 trainers" in done.output


def test_resume_goes_on_as_an_unbroken_run_on_two_other_meshes(tmp_path):
    done = Script(EXAMPLES / "resume.py", log=tmp_path / "log", cwd=tmp_path)
    assert done.wait() == 0, done.output
    lines = re.findall(r"^(.*), then losses (.*)$", done.output, re.MULTILINE)
    runs = {name: [float(loss) for loss in losses.split()] for name, losses in lines}
    unbroken = runs.pop("4 ranks: saved step 4")
    assert len(set(unbroken)) == 4
    assert list(runs) == ["3 ranks: bit-exact state", "2x2 mesh: bit-exact state"]
    assert list(runs.values()) == [pytest.approx(unbroken, rel=1e-5)] * 2

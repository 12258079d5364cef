"""The README and the manual: their programs run, their links lead somewhere, and the API page
lists the whole public surface."""

import asyncio
import contextlib
import re
import socket
from pathlib import Path

import pytest

import meshstore.sync as ts
from support.forked import Script
from support.standing import Standing
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that starts with a file's name needs a launcher, and has a test of its own.
STANDALONE = re.compile(r"```python\n(?!# \w+\.py)(.*?)```", re.S)
NAMED = re.compile(r"```python\n# (\w+\.py.*?)\n(.*?)```", re.S)
PROGRAMS = [
    pytest.param(program, id=f"{page.name}-{number}")
    for page in PAGES
    for number, program in enumerate(STANDALONE.findall(page.read_text()))
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_runs(program, tmp_path):
    (tmp_path / "program.py").write_text(program)
    script = Script("program.py", log=tmp_path / "log", cwd=tmp_path)
    assert script.wait() == 0, script.output


@contextlib.contextmanager
def job(folder, name, program, size):
    """Start `size` ranks as torchrun would. The end of the block waits for them to succeed."""
    (folder / f"{name}.py").write_text(program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    ranks = [
        Script(f"{name}.py", log=folder / f"{name}-{at}", cwd=folder, env=env | {"RANK": str(at)})
        for at in range(size)
    ]
    try:
        yield ranks
        for rank in ranks:
            assert rank.wait() == 0, rank.output
    finally:
        for rank in ranks:
            rank.kill()


def test_the_readmes_generator_follows_its_trainer_through_a_kill_and_a_rollback(tmp_path):
    blocks = dict(NAMED.findall((ROOT / "README.md").read_text()))
    set_up, start, loop = blocks["trainer.py"].partition("for step in")
    publishing = set_up + start + loop.replace("101", "31")
    checkpointing = set_up + blocks["trainer.py, in place of its loop"]
    # This one hangs with published steps above its last checkpoint, until it is killed.
    hanging = checkpointing.replace("101", "51") + "    checkpoints.wait()\n"
    hanging += "    print('hangs', flush=True)\n    __import__('time').sleep(200)"
    rolling_back = checkpointing.replace("restore(state)", "restore(state, step=20)").replace(
        "101", "21"
    )
    answer = "\nprint('resumed at', done, model(torch.ones(8)).sum().item())"

    def has_printed(rank, text):
        return asyncio.run(eventually(lambda: text in rank.output, 120))

    with Standing("--address-file", tmp_path / "store.txt") as store:
        store.ready()
        unbuffered = "import sys; sys.stdout.reconfigure(line_buffering=True)\n"
        with job(tmp_path, "generator", unbuffered + blocks["generator.py"], 2) as generators:
            with job(tmp_path, "publishing", publishing, 2):
                pass
            with pytest.raises(ZeroDivisionError), job(tmp_path, "killed", hanging, 2) as ranks:
                has_printed(ranks[0], "hangs")
                has_printed(generators[0], "\n50 ")
                raise ZeroDivisionError  # which kills the ranks
            with job(tmp_path, "back", rolling_back + answer, 1) as [rank]:
                pass
            has_printed(generators[0], re.search(r"resumed at (20 .*\n)", rank.output)[1])
            assert generators[0].output.splitlines()[-1].startswith("20 ")
            with job(tmp_path, "resumed", checkpointing + answer, 3) as ranks:
                pass
    expected = re.search(r"resumed at 40 (.*)", ranks[0].output)[1]
    assert [rank.output.splitlines()[-1] for rank in generators] == [f"100 {expected}"] * 2
    steps = {folder.name for folder in (tmp_path / "runs/demo").iterdir()}
    assert steps == {"step-60", "step-80", "step-100"}


def test_the_checkpoint_guides_program_saves_its_steps(tmp_path):
    blocks = dict(NAMED.findall((ROOT / "docs/checkpoints.md").read_text()))
    with job(tmp_path, "train", blocks["train.py"], 2):
        pass
    assert (tmp_path / "runs/demo/step-100/meshstore.json").exists()


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    listed = re.findall(r"^::: meshstore\.(?:sync\.)?(\w+)$", page, re.M)
    assert {*ts.__all__, "StoreActor"} - set(listed) == set()

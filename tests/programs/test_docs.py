"""The README and the manual: their Python runs, their links lead somewhere, and the API page lists
the whole public surface.

Every Python block is one of three things, so none can go untested:

- A *program* starts with its file's name in a comment. It runs on two ranks.
- An *excerpt* has only lines of such a program, or of an example that some test runs. A line of
  `...` stands for any number of them.
- All other blocks of a page run one after another in one process, as a reader would type them.
"""

import contextlib
import re
import socket
import textwrap
from pathlib import Path

import pytest

import meshstore.sync as ts
from support.forked import Script
from support.standing import Standing
from support.waiting import wait_until

pytestmark = pytest.mark.default_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```+ *python\n(.*?)^ *```", re.S | re.M | re.I)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page):
    return [textwrap.dedent(block) for block in BLOCK.findall(page.read_text())]


PROGRAMS = {
    f"{page.name}:{named[1]}": block
    for page in PAGES
    for block in blocks(page)
    if (named := FILE_NAME.match(block))
}
# These need a store and each other, so they have tests of their own.
PAIRED = {
    f"{page}:{name}"
    for page in ("README.md", "weight-sync.md")
    for name in ("trainer.py", "generator.py")
}


def examples_that_tests_run():
    others = [file for file in (ROOT / "tests").rglob("*.py") if file != Path(__file__)]
    tests = "".join(file.read_text() for file in others)
    examples = (ROOT / "examples").glob("*.py")
    return [example.read_text() for example in examples if f'/ "{example.name}"' in tests]


def statements(code):
    """The lines of `code` that are not empty, without indentation and comments."""
    lines = [re.sub(r"(^|  )# .*", "", line.strip()) for line in code.splitlines()]
    return [line for line in lines if line]


def is_excerpt(block, programs):
    pattern = ""
    for line in statements(block):
        pattern += r"(?:.*\n)*?" if line == "..." else re.escape(line) + r"\n"
    texts = ["\n".join(statements(program)) + "\n" for program in programs]
    return any(re.search("^" + pattern, text, re.M) for text in texts)


def sessions():
    """For each page, the blocks that are neither programs nor excerpts, as one script."""
    programs = [*PROGRAMS.values(), *examples_that_tests_run()]
    for page in PAGES:
        script = "".join(block for block in blocks(page) if not is_excerpt(block, programs))
        if script:
            yield pytest.param(script, id=page.name)


@contextlib.contextmanager
def started(folder, name, program, size):
    """Start `size` ranks as torchrun would, and kill any that outlive the block."""
    (folder / f"{name}.py").write_text(program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "HF_HUB_OFFLINE": "1"}
    job |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    ranks = []
    for rank in range(size):
        env = job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        ranks.append(Script(f"{name}.py", log=folder / f"{name}-{rank}", cwd=folder, env=env))
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def finished(ranks):
    """Wait for the ranks to succeed, and return the last line that each printed."""
    for rank in ranks:
        assert rank.wait() == 0, rank.output
    return [rank.output.rstrip().rpartition("\n")[2] for rank in ranks]


def run(folder, name, program, size):
    with started(folder, name, program, size) as ranks:
        return finished(ranks)


def changed(program, old, new):
    assert program.count(old) == 1
    return program.replace(old, new)


def test_an_excerpt_may_skip_lines_only_where_it_says_so():
    program = "a = 1\nif a:\n    b = 2  # two\n    c = 3\n"
    assert is_excerpt("b = 2\nc = 3  # three\n", [program])
    assert is_excerpt("a = 1\n...\nc = 3\n", [program])
    for block in "a = 1\nc = 3\n", "c = 3\n...\na = 1\n", "b = 20\n", "= 2\n":
        assert not is_excerpt(block, [program])


@pytest.mark.parametrize("script", list(sessions()))
def test_each_pages_blocks_run_in_order(script, tmp_path):
    run(tmp_path, "page", script, 1)


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - PAIRED))
def test_each_program_runs(name, tmp_path):
    if '"base"' in PROGRAMS[name]:  # in place of the model that the page downloads
        from support.hugging_face import tiny

        tiny().save_pretrained(tmp_path / "base")
    run(tmp_path, "program", PROGRAMS[name], 2)


def test_the_readmes_generator_ends_on_its_trainers_weights(tmp_path):
    trainer = PROGRAMS["README.md:trainer.py"] + "print(step, model(torch.ones(8)).sum().item())"
    with Standing() as store:
        store.ready()
        with started(tmp_path, "generator", PROGRAMS["README.md:generator.py"], 1) as generator:
            expected = run(tmp_path, "trainer", trainer, 2)[0]
            assert finished(generator) == [expected]


def test_the_guides_generator_follows_its_trainer_through_a_kill_and_a_rollback(tmp_path):
    trainer = PROGRAMS["weight-sync.md:trainer.py"]
    # This one hangs with published steps above its last checkpoint, until it is killed.
    hanging = changed(trainer, "101", "51")
    hanging += "    checkpoints.wait()\n    print('hangs')\n    __import__('time').sleep(200)"
    trainer += "print(done, model(torch.ones(8)).sum().item())"
    rolling_back = changed(trainer, "restore(state)", "restore(state, step=20)")
    rolling_back = changed(rolling_back, "101", "21")

    with Standing("--address-file", tmp_path / "store.txt") as store:
        store.ready()
        with started(tmp_path, "generator", PROGRAMS["weight-sync.md:generator.py"], 2) as readers:

            def output_at(version):
                line = rf"^{version} (\S+)\n\Z"
                return float(wait_until(lambda: re.search(line, readers[0].output, re.M), 120)[1])

            with started(tmp_path, "killed", hanging, 2) as ranks:
                wait_until(lambda: "hangs" in ranks[0].output, 120)
                output_at(50)
            done, output = run(tmp_path, "back", rolling_back, 1)[0].split()
            assert (done, output_at(20)) == ("20", pytest.approx(float(output), abs=1e-6))
            done, output = run(tmp_path, "resumed", trainer, 3)[0].split()
            assert (done, output_at(100)) == ("40", pytest.approx(float(output), abs=1e-6))
            assert len(set(finished(readers))) == 1
    steps = {folder.name for folder in (tmp_path / "runs/demo").iterdir()}
    assert steps == {"step-60", "step-80", "step-100"}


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

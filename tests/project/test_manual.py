"""The manual's commands give the output that it shows, and its links lead somewhere."""

import re
import subprocess

import pytest

from commands import ask
from devices import built
from guide import GUIDE, ROOT, assert_is_true, is_shown

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
# That of Keras is run in tests/arrays, and that of Windows in tests/windows.
RUN_HERE = [ROOT / "README.md", *(page for page in sorted(GUIDE.glob("*.md")) if page.stem not in ("keras", "windows"))]


@pytest.mark.skipif("sys.platform == 'win32'", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.stem)
def test_its_commands_give_the_output_that_it_shows(page, warm, request):
    if page.stem == "ssh":
        request.getfixturevalue("line")
    assert_is_true(page)


def test_the_program_in_rust_records_itself_and_learns():
    program = built("build", "--workspace", "--example=rings")
    printed = subprocess.run([program, "--record", "run.tape"], capture_output=True, text=True, check=True).stdout
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 4
    assert (ask("diagnose")["verdict"], ask("replay", "--step", 150)["result"]) == ("healthy", "identical")


def test_only_figures_and_spacing_may_differ():
    shown = "NaN at step 4.\n...\n  rms 0.25 in 12 ops\n"
    assert is_shown("NaN at\nstep 4. It began at:\nrms   1e-3 in 1,300 ops", shown)
    assert not is_shown("NaN at step 5. rms 0.25 in 12 ops", shown)
    assert not is_shown("NaN at step 4. rms 0.25 in 12 ops. And more.", shown)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_has_one_to_it():
    broken, reached = [], {ROOT / "README.md"}
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / path).resolve() if path else page
            reached |= {target} - {page}
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert (broken, set(PAGES) - reached) == ([], set())


def test_the_guide_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in GUIDE.glob("*.md")) <= 7000

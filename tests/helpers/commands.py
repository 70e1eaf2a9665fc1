"""What the tests of every front end share: recording a function, and running the command."""

import inspect
import json
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import pytest

import gradtape

COMMAND = str(Path(sysconfig.get_path("scripts"), "gradtape"))
TESTS = Path(__file__).parents[1]
TRACES = TESTS.parent / "traces"


def command(*args, **options):
    return subprocess.run([COMMAND, *map(str, args)], capture_output=True, encoding="utf-8", timeout=900, **options)


def eventually(look):
    """The first answer that is true."""
    give_up = time.monotonic() + 300
    while not (answer := look()):
        assert time.monotonic() < give_up
        time.sleep(0.25)
    return answer


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, encoding="utf-8", timeout=900, **options)


def ask(*args, **options):
    done = command(*args, "--json", **options)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def script(text, name="train.py"):
    Path(name).write_text(textwrap.dedent(text), encoding="utf-8")
    return name


def recorded(program, **options):
    with gradtape.record(quiet=True, **options):
        program()
    trace = gradtape.open()
    assert trace.info()["complete"], trace.info()["missing"]
    return trace


def failure_of(program, errors, **options):
    """The diagnosis of a function that must raise."""
    with pytest.raises(errors), gradtape.record(quiet=True, **options):
        program()
    return gradtape.open().diagnose()


def assert_known_answer(case):
    """Records a case of the corpus, and diagnoses it without its script. Gives the answer, and what `record` said."""
    case.put_in(Path())
    done = command(*case.command)
    assert (done.returncode != 0) == case.raises, done.stderr
    Path("train.py").unlink()
    answer = ask("diagnose")
    assert case.mistakes_in(answer) == [], answer
    return answer, done.stderr


def diagnosed(program, **options):
    return recorded(program, **options).diagnose()


def line_of(function, marker="# here"):
    lines, first = inspect.getsourcelines(function)
    return next(first + index for index, line in enumerate(lines) if line.rstrip().endswith(marker))


def assert_report_reproduces(*flags):
    """From `run.tape` to `bug.tape`, which must give the same diagnosis and fail again with no Python."""
    made = ask("report", *flags)
    assert made["reproduced"] and made["bytes"] < 1_000_000, made
    keys = ["verdict", "step", "phase", "op", "module", "line", "mechanism", "cause"]
    whole, cut = ask("diagnose"), ask("diagnose", "bug.tape")
    assert [cut.get(key) for key in keys] == [whole.get(key) for key in keys]
    replay = ask("replay", "bug.tape", "--python", "none")
    assert (replay["result"], replay["reproduced"], replay["backend"]) == ("identical", True, "engine"), replay
    return made


def exported_script(trace="run.tape", *flags):
    """The last line that it prints when it is run."""
    done = command("export", trace, "--format", "python", "-o", "repro.py", *flags)
    assert done.returncode == 0 and "It discloses" in done.stderr, done.stderr
    assert "gradtape" not in Path("repro.py").read_text().split("\nimport ", 1)[1]
    return python("repro.py").stderr.strip().splitlines()[-1]


def assert_close_on_engine(*args, reproduced=True):
    answer = ask("replay", "run.tape", "--backend", "engine", *args)
    assert answer["result"] in ("identical", "close"), answer
    assert (answer["reproduced"], answer["substituted"], answer["skipped"]) == (reproduced, 0, 0), answer
    return answer

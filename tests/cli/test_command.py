"""The ways to start a recording, and the command as a user meets it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import chunks
import gradtape
from commands import COMMAND, ask, command, eventually, python, recorded, script
from support import assert_replays, train

START_METHODS = ["spawn"] if sys.platform == "win32" else ["fork", "spawn"]
FAILING = """
    import sys
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        distance = (model(torch.randn(6, 4)) * 0 + (step != 2)).sqrt()  # größe
        optimizer.zero_grad()
        distance.mean().backward()
        optimizer.step()
        print(step)
    print(__name__, sys.argv[1:])
    sys.exit(7)
"""


def test_record_leaves_arguments_output_and_exit_code_alone_and_ends_with_the_diagnosis():
    done = command("record", script(FAILING), "--help", "-o", "x", "--", "two words")
    assert done.returncode == 7
    assert done.stdout == "0\n1\n2\n3\n__main__ ['--help', '-o', 'x', '--', 'two words']\n"
    notice, diagnosis = done.stderr.split("\n\n", 1)
    assert notice.startswith("gradtape: Recording, in at most") and "will be replayable" in notice
    assert diagnosis.startswith("NaN in the gradient of Linear.weight, applied at step 2. It began at:\n")
    assert "The derivative of sqrt divides by its result." in done.stderr
    assert "\x1b" not in done.stderr

    Path("train.py").unlink()
    again = command("diagnose", "run.tape")
    assert (again.returncode, again.stdout) == (1, diagnosis)
    assert "9 | distance = (model(" in again.stdout
    assert "\x1b[" in command("diagnose", env=os.environ | {"CLICOLOR_FORCE": "1"}).stdout
    replayed = command("replay", "run.tape", "--backend", "torch")
    assert replayed.returncode == 0
    assert "The failure of aten.div.Tensor at train.py:9 happened again." in replayed.stdout


@pytest.mark.parametrize(
    "program", [["-m", "my größe.train"], ["--", sys.executable, "my größe/train.py"]], ids=["module", "launcher"]
)
def test_a_module_or_any_command_and_a_script_as_windows_saves_it(program):
    Path("my größe").mkdir()
    source = Path(script(FAILING)).read_text(encoding="utf-8")
    Path("my größe/train.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    done = command("record", "-o", "my runs/één.tape", "--stop-on-harm", *program)
    assert (done.returncode, done.stdout) == (1, "0\n1\n")
    quote = '"' if sys.platform == "win32" else "'"
    assert f"gradtape replay {quote}my runs/één.tape{quote}" in done.stderr
    answer = ask("diagnose", "my runs/één.tape")
    assert (answer["step"], answer["line"]) == (2, 9)
    assert answer["source"].endswith("# größe")


def test_the_variable_records_any_process_and_an_uncaught_error():
    script("import os, sys, torch\nos.chdir('..')\nsys.excepthook = print\ntorch.ones(2) @ torch.ones(3)")
    done = python(
        "train.py", env=os.environ | {"GRADTAPE_RECORD": "run.tape", "MY_TOKEN": "secret", "OMP_NUM_THREADS": "1"}
    )
    assert "RuntimeError at step 0." in done.stderr
    answer = ask("diagnose")
    assert (answer["verdict"], answer["op"], answer["line"]) == ("error", "aten.dot.default", 4)
    info = ask("info")
    assert (info["format"], info["ranks"], info["steps"], info["ops"], info["complete"]) == (1, 1, 0, 3, True)
    assert info["bytes"] == sum(path.stat().st_size for path in Path("run.tape").rglob("*.chunks"))
    assert (info["environment"]["torch"], info["environment"]["env.OMP_NUM_THREADS"]) == (torch.__version__, "1")
    assert "secret" not in command("info").stdout


def test_a_run_that_recorded_no_op_cannot_answer_even_after_one_that_did():
    recorded(train)
    done = command("record", script("print('no tensors')"))
    assert (done.returncode, done.stdout) == (0, "no tensors\n")
    for verb in ("diagnose", "replay"):
        assert command(verb).returncode == 2
    assert "holds no op" in command("diagnose").stderr
    assert ask("diagnose", "--attempt", 0)["verdict"] == "healthy"


def test_a_run_that_was_killed_at_its_first_op_is_not_said_to_lack_gradtape():
    recorded(train)
    header, records = next(it for it in chunks.read(chunks.pack("run.tape")) if it[0]["stream"] == chunks.SUMMARY)
    Path("cut.tape").write_bytes(chunks.write(header, records[:1]))
    done = command("diagnose", "cut.tape")
    assert done.returncode == 2 and "was killed before any was written" in done.stderr, done.stderr


def test_nothing_that_exists_is_overwritten():
    recorded(train)
    before = {path: path.read_bytes() for path in Path("run.tape").rglob("*.chunks")}
    assert recorded(lambda: train(steps=2)).info()["attempts"] == 2
    assert {path: path.read_bytes() for path in before} == before
    assert [gradtape.open(attempt=attempt).info()["steps"] for attempt in (0, 1)] == [5, 2]

    Path("data").mkdir()
    for path in ("model.pt", "data/a.txt"):
        Path(path).write_text("precious")
    for path in ("model.pt", "data"):
        done = command("record", "-o", path, script("print('ran')"))
        assert (done.returncode, done.stdout) == (2, "")
        with pytest.raises(OSError, match="choose another path"), gradtape.record(path):
            pass
    assert (Path("model.pt").read_text(), os.listdir("data")) == ("precious", ["a.txt"])


def test_a_program_that_cannot_start_is_named_and_leaves_the_trace_as_it_was():
    recorded(train)
    for program, message in [
        (["trian.py"], "no script at trian.py"),
        (["--", "no-such-launcher"], "cannot run no-such-launcher"),
    ]:
        done = command("record", *program)
        assert done.returncode == 2
        assert message in done.stderr
    assert ask("info")["attempts"] == 1


def test_a_python_without_the_package_is_named():
    python("-m", "venv", "--without-pip", "bare")
    bare = Path("bare", Path(sys.executable).parent.name, Path(sys.executable).name)
    recorded(train)
    assert "does not have the gradtape package" in command("record", "--python", bare, script("")).stderr
    assert "has no module gradtape" in command("replay", "--backend", "torch", "--python", bare).stderr


def test_a_trace_that_cannot_be_written_costs_one_warning_and_nothing_else():
    Path("taken").touch()
    done = python(script(FAILING), env=os.environ | {"GRADTAPE_RECORD": "taken/run.tape"})
    assert (done.returncode, done.stdout) == (7, "0\n1\n2\n3\n__main__ []\n")
    assert done.stderr.count("\n") == done.stderr.count("recording has stopped") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_running_or_terminated_run_reads_and_replays():
    script(FAILING.replace("sys.exit(7)", "sys.stdout.flush(); import time; time.sleep(600)"))
    with subprocess.Popen(
        [COMMAND, "record", "train.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            assert any(line.startswith("__main__") for line in run.stdout)
            eventually(lambda: ask("info")["steps"] >= 4)
            assert ask("diagnose")["step"] == 2
        finally:
            run.send_signal(signal.SIGTERM)
        assert run.wait(120) == 128 + signal.SIGTERM
        assert "The run was stopped by SIGTERM" in run.stderr.read()
    assert not ask("info")["complete"]
    assert_replays()


LOADER = """
    import sys
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.full((1 << 16,), 1.0 - 2 * (index == 13)).sqrt()[:4]

    if __name__ == "__main__":
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context=sys.argv[1]):
            model(batch).mean().backward()
            optimizer.step()
"""


@pytest.mark.parametrize("start", START_METHODS)
def test_data_loader_workers_are_not_recorded_and_their_batches_are_data(start):
    assert command("record", script(LOADER), start).returncode == 0
    answer = ask("diagnose")
    assert (answer["step"], answer["line"], answer["mechanism"], answer["elements"][0]) == (3, 15, "bad_input", [1, 0])
    assert (ask("info")["attempts"], answer["missing"]) == (1, [])
    assert_replays()


WORKERS = """
    import sys
    import torch

    def work(rank):
        torch.tensor(rank - 0.5).sqrt().item()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, nprocs=2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize("start", START_METHODS)
def test_the_workers_of_a_launcher_are_ranks_of_one_attempt(start):
    assert command("record", script(WORKERS), start).returncode == 0
    answer = ask("diagnose")
    assert (answer["op"], answer["rank"], answer["coverage"]["ranks"], answer["missing"]) == (
        "aten.sqrt.default",
        0,
        2,
        [],
    )


def test_a_failure_is_shown_though_a_later_program_of_the_launch_was_healthy():
    script("import sys, torch\ntorch.tensor(float(sys.argv[1])).sqrt().item()", "root.py")
    script("import subprocess, sys\nfor x in '-1', '1': subprocess.run([sys.executable, 'root.py', x])")
    assert "gradtape replay run.tape --attempt 0" in command("record", "train.py").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_a_signal_reaches_the_program_once(send):
    script(
        "import signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: print('got'))\nprint('ready')\nsys.stdin.read()"
    )
    arguments = [COMMAND, "record", "--", sys.executable, "-u", "train.py"]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        assert run.stdout.readline() == "ready\n"
        time.sleep(1)
        getattr(os, send)(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "got\n"
        time.sleep(1)
        run.stdin.close()
        assert run.stdout.read() == ""


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="needs bash")
def test_bash_completes_a_flag():
    typed = "COMP_WORDS=(gradtape replay --rep); COMP_CWORD=2; _gradtape gradtape --rep replay; echo ${COMPREPLY[@]}"
    done = subprocess.run(["bash", "-c", command("completions", "bash").stdout + typed], capture_output=True, text=True)
    assert done.stdout == "--repeat\n", done.stderr


def test_reading_a_trace_does_not_need_pytorch():
    recorded(train)
    done = python(
        "-c", "import gradtape, sys; print(sum(1 for _ in gradtape.open().ops()) > 100, 'torch' in sys.modules)"
    )
    assert done.stdout == "True False\n"


@pytest.mark.parametrize("verb", [[], ["record"], ["diagnose"], ["replay"], ["info"]], ids=str)
def test_help_has_examples(verb):
    done = command(*verb, "--help")
    assert done.returncode == 0
    assert "Examples:\n  gradtape " in done.stdout

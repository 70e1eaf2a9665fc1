"""A trace holds no secret, and a report holds nothing that its author has not been shown."""

import os
import random
import socket
import string
import struct
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import chunks
import gradtape
from commands import ask, command, exported_script, recorded, script
from support import train

SECRET = 1234.5678
# The format's own words, which are no text of the user's.
VOCABULARY = {
    *("read", "update", "overwrite", "ignore", "new", "unset", "written", "alias", "none", "generator", "tensor"),
    *("backward", "optimizer", "parameter", "buffer", "gradient", "optimizer_state", "events", "names", "report"),
}


def made_up_key(prefix, seed):
    return prefix + "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=34))


def forms_of(value):
    """As a float of each width, and as the digits that would be printed."""
    single = torch.tensor(value).item()
    return [struct.pack(form, it) for form in ("<f", ">f", "<d", ">d") for it in (value, single)] + [b"%.0f" % value]


def has(data, value):
    return any(form in data for form in forms_of(value))


def overflows(model, x, step):
    salaries = torch.tensor([1.0, SECRET * 60, 2000.0])
    return model(x).sum() + (salaries.max() * (step == 2)).half().sum() + salaries[1].item() * 0


def test_a_report_and_a_script_hold_no_value_unless_asked():
    trace = recorded(lambda: train(overflows))
    done = command("report")
    assert "fails the same way, on made-up values" in done.stderr, done.stderr
    assert ask("replay", "bug.tape")["reproduced"]
    assert exported_script() == "AssertionError: aten._to_copy.default gave Inf"
    told = chunks.unpacked("bug.tape") + done.stdout.encode() + Path("repro.py").read_bytes()
    assert not has(told, SECRET * 60)
    losses = [struct.pack(">d", step.passes[0].loss) for step in trace.steps[:2]]
    assert all(loss in chunks.unpacked("run.tape") and loss not in told for loss in losses)
    assert [step.passes[0].loss for step in gradtape.open("bug.tape").steps[:2]] == [
        float(f"{step.passes[0].loss:.1e}") for step in trace.steps[:2]
    ]
    digests = {output.stats.digest for op in trace.ops() for output in op.outputs if output.stats and output.shape}
    assert len(digests) > 20 and not any(struct.pack("<Q", int(digest, 16)) in told for digest in digests)
    assert "rounded" in command("diff", "run.tape", "bug.tape").stderr

    assert ask("report", "--no-values", "--values")["values"] == "recorded"
    assert has(chunks.unpacked("bug.tape"), SECRET * 60)
    exported_script("bug.tape", "--values")
    assert has(Path("repro.py").read_bytes(), SECRET * 60)
    exported_script("bug.tape")
    assert not has(Path("repro.py").read_bytes(), SECRET * 60)


def test_a_failure_that_needs_its_values_says_so():
    recorded(lambda: train(lambda model, x, step: model(x).sum() + torch.tensor([-7.5, -3.0, -2.2]).lgamma().sum()))
    done = command("report")
    assert "--values" in done.stderr and "does not show a failure" in done.stdout, done.stderr
    assert [ask("report")[key] for key in ("reproduced", "needs_values", "values")] == [False, True, "none"]
    assert "--values" in command("export", "--format", "python", "-o", "repro.py").stderr
    assert ask("report", "--values")["reproduced"]


def test_a_tensor_that_an_error_printed_is_left_out():
    with pytest.raises(ValueError, match="1234"):
        recorded(
            lambda: torch.distributions.Normal(
                torch.tensor([SECRET, 1.0]) * torch.tensor([1, torch.inf]) * torch.tensor([1, 0]), 1
            )
        )
    done = command("report")
    assert b"1234" not in chunks.unpacked("bug.tape").replace(b"SECRET", b"") and "tensor(...)" in done.stdout


def test_the_markdown_shows_every_text_of_the_file_and_nobodys_machine(tmp_path):
    folder, host = tmp_path / "home/kim/secret_project one", socket.gethostname()
    folder.mkdir(parents=True)
    program = f"""
        import sys, torch, gradtape

        def main(patient):
            gradtape.mark("on {host} from tcp://10.1.2.3:5/x in /Users/kim/data")
            gradtape.mark("peers: lynx-b12, 192.168.7.21 and nas.lab.example.edu")
            unrelated_line = torch.ones(3).div(2, rounding_mode="trunc")
            for _ in range(300):
                torch.ones(1)
            loss = torch.nn.Linear(1, 1)(torch.ones(1)).mul(0).div(2, rounding_mode="floor").log()  # ``` \x1b[2J
            loss.item()

        main(patient="Jane Roe")
    """
    environment = os.environ | {"MASTER_ADDR": "lynx-b07"}
    assert command("record", script(program, folder / "train.py"), "--cohort=x12", env=environment).returncode == 0
    done = command("report")
    told = chunks.unpacked("bug.tape").decode(errors="replace") + done.stdout
    private = [
        *("kim", "secret_project", "x12", "10.1.2.3", "unrelated_line", "trunc", "Jane Roe", "lynx", "192.168", "nas."),
        *(str(tmp_path), os.path.dirname(os.__file__), *[f"on {host}"] * (len(host) > 3)),
    ]
    assert [word for word in private if word in told] == []
    assert "train.py:10" in done.stdout and "\n````text\n" in done.stdout and "\x1b" not in done.stdout
    assert "It discloses" in done.stderr and "2 marks" in done.stderr
    assert ask("report")["markdown"].split() == done.stdout.split()

    records = [records for _, records in chunks.read(Path("bug.tape").read_bytes())]
    texts = {leaf.replace("\x1b", r"\u{1b}") for leaf in tree_leaves(records) if isinstance(leaf, str)} - VOCABULARY
    assert len(texts) > 30 and [text for text in texts if text.strip() not in done.stdout] == []
    assert exported_script() == "AssertionError: aten.log.default gave -Inf"


def test_secrets_reach_no_trace_report_or_export():
    keys = [made_up_key(prefix, seed) for seed, prefix in enumerate(["sk-", "hf_", "ghp_", "", "", "", "xoxb-"])]
    script(f"""
        import torch, gradtape

        def main(api_key):
            gradtape.mark("logged in with {keys[1]}")
            x = torch.zeros(2, requires_grad=True).log()  # https://kim:{keys[3][:12]}@example.org/a?sig={keys[4][:12]}
            try:
                torch._assert_async(torch.tensor(False), "{keys[6]}")
            finally:
                raise OSError(f"401 for {{x.sum().item()}} with {keys[2]}")

        main(api_key="{keys[0]}")
    """)
    done = command("record", "train.py", "--password", keys[5][:12], f"--hub={keys[1]}")
    shown = [
        done.stderr.partition("OSError: 401")[2].partition("\n")[2],
        command("info").stdout,
        command("report").stdout,
    ]
    found = chunks.unpacked("run.tape") + chunks.unpacked("bug.tape") + "".join(shown).encode()
    for kind in ("perfetto", "memory-viz"):
        assert "It discloses" in command("export", "--format", kind, "-o", kind).stderr
        found += Path(kind).read_bytes()
    assert found.count(b"***") > 8
    assert [key for key in keys if key[5:12].encode() in found] == []


def test_an_earlier_releases_trace_gives_a_report_without_its_secrets():
    key = made_up_key("sk-", 0)

    def plant(header, records):
        for record in records:
            if isinstance(record, dict) and "frame" in record:
                record["frame"]["source"] = f"run()  # key {key}"

    recorded(lambda: train(overflows))
    Path("old.tape").write_bytes(chunks.rewritten(chunks.pack("run.tape"), plant))
    assert "run()  # key ***" in command("report", "old.tape").stdout
    assert key.encode() not in chunks.unpacked("bug.tape")

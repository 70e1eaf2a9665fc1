"""The traces of each released format, which every later release must open whole, diagnose and replay."""

import hashlib
import json

import pytest

import gradtape
from commands import TRACES, ask

RELEASED = {
    file.parent / name: answers
    for file in sorted(TRACES.glob("format-*/answers.json"))
    for name, answers in json.loads(file.read_text()).items()
}
each_trace = pytest.mark.parametrize("trace", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")


def assert_says(trace, verb, *args):
    expected, answer = RELEASED[trace][verb], ask(verb, trace, *args)
    assert {key: answer[key] for key in expected} == expected


def files_digest(trace):
    files = [trace] if trace.is_file() else sorted(trace.rglob("*.chunks"), key=lambda path: path.parts)
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def ops_digest(trace, rank):
    """Of what a program can read of every op."""
    digest = hashlib.sha256()
    for op in gradtape.open(trace, rank=rank).ops():
        place = op.id, op.name, op.step, op.phase, op.module, op.file, op.line, op.source, op.forward, op.error
        tensors = [(it.dtype, it.shape, it.label) for it in op.inputs + op.outputs]
        stats = [(it.digest, it.nan, it.zeros, it.min, it.max) for out in op.outputs if (it := out.stats)]
        digest.update(json.dumps([place, list(op.arguments), tensors, stats]).encode())
    return digest.hexdigest()[:16]


def test_the_format_that_is_written_today_has_its_traces():
    with gradtape.record(quiet=True):
        pass
    assert f"format-{ask('info')['format']}" in {trace.parent.name for trace in RELEASED}


@each_trace
def test_it_is_as_it_was_released_and_opens_whole(trace):
    assert files_digest(trace) == RELEASED[trace]["files"], "a released trace must never be made anew"
    assert_says(trace, "info", "--verify")
    by_rank = RELEASED[trace]["ops_by_rank"]
    assert {rank: ops_digest(trace, int(rank)) for rank in by_rank} == by_rank


@each_trace
def test_its_diagnosis_stands(trace):
    assert_says(trace, "diagnose")


@each_trace
def test_its_failure_happens_again_with_no_python(trace):
    assert_says(trace, "replay", "--python", "none")

"""The trace as a file: read by someone else's code, damaged, from the future, and forged."""

import copy
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import chunks
import gradtape
from commands import COMMAND, ask, command, recorded
from support import train


def failing_run():
    train(lambda model, x, step: (model(x) * 0 + (step != 2)).sqrt().mean(), steps=3)


@pytest.fixture
def packed():
    recorded(failing_run)
    return chunks.pack("run.tape")


def save(data):
    Path("bug.tape").write_bytes(data)
    return "bug.tape"


def test_the_specification_is_enough_to_read_ops_statistics_and_values():
    with gradtape.record(quiet=True):
        torch.tensor([[1.0, -2.0], [0.0, 4.0]]).T.log()
    names, blocks, keyframes, events, summary = chunks.streams(chunks.pack("run.tape"))

    def name_of(op):
        return names[names[op["site"]]["site"]["op"]]["op"]["name"]

    ((id, log),) = [
        (id, event["op"]) for id, event in events.items() if "op" in event and "log" in name_of(event["op"])
    ]
    stats, given = log["outputs"][0]["stats"], log["inputs"][0]["tensor"]
    assert (stats["nan"], stats["neg_inf"], stats["zeros"]) == (1, 1, 1)
    assert struct.unpack("<Q4f", stats["packed"])[1:3] == (0, torch.tensor(4.0).log().item())
    assert (given["dtype"], given["shape"], given["strides"]) == ("f32", [2, 2], [1, 2])
    frame = names[names[names[log["site"]]["site"]["stack"]]["stack"][0]]["frame"]
    assert (frame["file"], frame["source"].endswith(".T.log()")) == (__file__, True)

    storage = given["storage"] + (id if given["storage"] < 0 else 0)
    (value,) = [record["value"] for record in keyframes.values() if record["value"]["storage"] == storage]
    assert struct.unpack("<4f", b"".join(blocks[block] for block in value["blocks"])) == (1, -2, 0, 4)
    assert summary[max(summary)]["end"]["records"]["events"] == len(events)


def test_one_file_reads_as_the_folder_does(packed):
    assert gradtape.open(save(packed)).diagnose() == gradtape.open("run.tape").diagnose()
    assert ask("replay", "bug.tape")["reproduced"]


@pytest.mark.parametrize("lacking", [10, 10_000_000])
def test_a_cut_chunk_in_a_joined_file_hides_none_that_follow(packed, lacking):
    header, records = next(chunk for chunk in chunks.read(packed) if chunk[0]["stream"] == chunks.BLOCKS)
    cut = chunks.write(header | {"first": 1000}, [*records, random.Random(0).randbytes(lacking)])[:-lacking]
    answer, whole = gradtape.open(save(cut + packed)).diagnose(), gradtape.open().diagnose()
    assert answer["missing"] and answer | {"missing": []} == whole


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory of a process as Linux does")
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_under_a_cap_on_memory(packed):
    header = next(header for header, _ in chunks.read(packed) if header["stream"] == chunks.SUMMARY)
    cap = f"ulimit -d {256 << 10}; exec '{COMMAND}' info bug.tape"
    passes = [{"pass": {}}] * 2**20
    save(packed + b"".join(chunks.write(header | {"first": (at + 1) << 20}, passes) for at in range(8)))
    done = subprocess.run(["sh", "-c", cap], capture_output=True, text=True)
    assert done.returncode == 2 and "would unpack to far more" in done.stderr, done.stderr

    save(packed + chunks.write(header | {"first": 1000}, [{"census": {"alive": [{}] * 2**23}}]))
    done = subprocess.run(["sh", "-c", cap], capture_output=True, text=True)
    assert done.returncode == 0 and "missing" in done.stdout, done.stderr


def test_records_and_fields_of_a_later_release_are_passed_over(packed):
    def extend(header, records):
        for record in records:
            if header["stream"] == chunks.EVENTS and "op" in record:
                record["op"]["energy"] = {"joules": [1.5]}
        if header["stream"] == chunks.SUMMARY and "end" in records[-1]:
            records.append({"weather": {"rain": True}})

    answer = gradtape.open(save(chunks.rewritten(packed, extend))).diagnose()
    assert "1 record of a kind that a later release added (weather)" in answer["notes"].pop()
    assert answer == gradtape.open().diagnose()


@pytest.mark.parametrize(("stream", "kind"), [(chunks.EVENTS, "op"), (chunks.SUMMARY, "harm"), (chunks.NAMES, "frame")])
def test_a_record_that_cannot_be_decoded_is_reported(packed, stream, kind):
    def spoil(header, records):
        if header["stream"] == stream:
            records[:] = [{kind: 7} if kind in record else record for record in records]

    save(chunks.rewritten(packed, spoil))
    assert "cannot be decoded" in ask("info", "bug.tape")["missing"][0]
    done = command("diagnose", "bug.tape")
    assert done.returncode != 0 and "cannot be decoded" in done.stdout + done.stderr


def test_a_replay_that_skipped_ops_is_partial_and_clears_nothing():
    def forge(header, records):
        for record in records:
            if header["stream"] == chunks.NAMES and record.get("op", {}).get("name") == "aten.tanh.default":
                record["op"]["name"] = "aten.unheard_of.default"

    recorded(train)
    save(chunks.rewritten(chunks.pack("run.tape"), forge))
    for backend in ("engine", "torch"):
        answer = ask("replay", "bug.tape", "--backend", backend)
        assert answer["result"] == "partial" and answer["skipped"] > answer["ops"] > 0, answer
        assert command("replay", "bug.tape", "--backend", backend).returncode == 1
        repeated = command("replay", "bug.tape", "--backend", backend, "--repeat", 2)
        assert repeated.returncode == 1 and "No fault" not in repeated.stdout and "only in part" in repeated.stdout


@pytest.mark.parametrize("verb", ["info", "diagnose", "replay"])
def test_a_newer_format_or_no_trace_at_all_is_called_that(packed, verb):
    Path("notes.txt").write_text("loss went up\n" * 20)
    Path("empty.tape").touch()
    Path("folder").mkdir()
    newer = save(chunks.rewritten(packed, lambda header, _: header.update(version=2)))
    expected = dict.fromkeys(["notes.txt", "empty.tape", "folder"], "is not a gradtape trace")
    for path, message in (expected | {newer: "format version 2", "nowhere.tape": "there is no trace"}).items():
        done = command(verb, path)
        assert (done.returncode, done.stdout) == (2, "")
        assert message in done.stderr


def test_a_damaged_trace_gives_what_is_intact_and_says_what_is_missing(packed, pytestconfig):
    """The recorder's own tests try every byte. This goes on to the diagnosis."""
    whole = gradtape.open().diagnose()
    places = random.Random(0).sample(range(1, len(packed)), 5000 if pytestconfig.getoption("--full") else 300)
    same = 0
    for place in places:
        flipped = packed[:place] + bytes([packed[place] ^ 1 << place % 8]) + packed[place + 1 :]
        for data in (packed[:place], flipped):
            try:
                trace = gradtape.open(save(data))
                answer = trace.diagnose()
            except gradtape.TraceError as error:
                assert "no op" in str(error)
                continue
            if (answer.get("op"), answer.get("line"), answer["coverage"]) == (
                whole["op"],
                whole["line"],
                whole["coverage"],
            ):
                same += 1
            else:
                assert answer["missing"]
            assert answer["missing"] or data is not flipped
    assert same > len(places)


def test_lost_values_are_named_and_do_not_pass_for_a_difference(packed):
    kept = [chunks.write(*chunk) for chunk in chunks.read(packed) if chunk[0]["stream"] != chunks.BLOCKS]
    assert "values for replay" in ask("info", save(b"".join(kept)))["missing"][0]
    done = command("replay", "bug.tape")
    assert done.returncode == 1
    assert "is among the ops that did not run" in done.stdout
    assert "an input is not in the trace" in done.stdout


def scramble(value, chance):
    """Puts wrong numbers and lengths in well-formed records."""
    if isinstance(value, dict):
        return {key: scramble(item, chance) for key, item in value.items()}
    if isinstance(value, list):
        return [scramble(item, chance) for item in value if chance.random() > 0.01]
    if isinstance(value, int) and not isinstance(value, bool) and chance.random() < 0.02:
        return chance.choice([0, 1, -1, value + 1, value - 1, 2**31, 2**40, 2**63 - 1, 2**64 - 1])
    return value


def test_records_that_make_no_sense_cause_no_panic(packed, pytestconfig):
    answered = 0
    original = list(chunks.read(packed))
    for seed in range(2000 if pytestconfig.getoption("--full") else 150):
        chance = random.Random(seed)
        forged = [(header, [scramble(record, chance) for record in records]) for header, records in original]
        try:
            trace = gradtape.open(save(b"".join(chunks.write(*chunk) for chunk in forged)))
            trace.info()
            answered += trace.diagnose()["verdict"] == "nonfinite"
        except gradtape.TraceError:
            pass
    assert answered > 50


@pytest.mark.parametrize("backend", ["engine", "torch"])
def test_a_replay_refuses_a_tensor_past_its_limit(backend):
    recorded(lambda: train(lambda model, x, _: model(x).expand(6, 1 << 20).sum(), steps=1))
    for limit, reason in [("8 MiB", "f32[6, 1048576], past the limit of 8.0 MiB"), ("lots", "such as 8GiB")]:
        done = command("replay", "--backend", backend, env=os.environ | {"GRADTAPE_REPLAY_MEMORY": limit})
        assert done.returncode == 2 and reason in done.stderr, done.stderr


def test_an_altered_argument_diverges_at_its_op():
    recorded(train)

    def alter(header, records):
        for record in records:
            if header["stream"] == chunks.EVENTS and record.get("op", {}).get("args", [])[-1:] == [{"float": -0.01}]:
                record["op"]["args"][-1] = {"float": -0.02}

    done = command("replay", save(chunks.rewritten(chunks.pack("run.tape"), alter)))
    assert done.returncode == 1
    assert "The first op that differs is aten.add_.Tensor, in optimizer" in done.stdout


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("aten.from_file.default", ["filename", "shared", "size"]),
        ("aten.save.default", ["filename", "item"]),
        ("debugprims.load_tensor.default", ["name"]),
        ("__class__.__init__.__globals__", []),
    ],
)
def test_replay_calls_nothing_but_plain_tensor_ops(name, parameters):
    recorded(lambda: torch.div(torch.ones(3), 2, rounding_mode="floor"))

    def forge(header, records):
        for index, record in enumerate(copy.deepcopy(records)):
            if header["stream"] == chunks.NAMES and record.get("op", {}).get("name") == "aten.div.Tensor_mode":
                records[index] = {"op": {"name": name, "parameters": parameters}}
            elif header["stream"] == chunks.NAMES and record == {"text": "floor"}:
                records[index] = {"text": "written-by-replay"}
            elif header["stream"] == chunks.EVENTS and len(args := record.get("op", {}).get("args", [])) == 4:
                records[index]["op"]["args"] = [args[-1], {"bool": True}, {"int": 3}]

    Path("compiler_user.py").write_text("import torch._dynamo, torch._prims.debug_prims")
    answer = ask("replay", save(chunks.rewritten(chunks.pack("run.tape"), forge)), "--import", "compiler_user")
    assert (answer["ops"], answer["skipped"]) == (1, 1)
    assert name in answer["notes"][0]
    assert not Path("written-by-replay").exists()

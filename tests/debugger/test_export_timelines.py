"""The exports for PyTorch's memory viewer and for Perfetto, read by those tools' own code."""

import itertools
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch
from torch.cuda import _memory_viz

import gradtape
import trace_processor
from commands import TRACES, ask, command, line_of, recorded
from support import train

BIG = 3 << 20
MARK = 'a "mark"\n</script>\\'


def program():
    kept = []

    def loss(model, x, step):
        kept.append(torch.zeros(BIG, dtype=torch.uint8))  # here
        if step == 2:
            gradtape.mark(MARK)
        return model(x).mean() * (float("nan") if step == 4 else 1)

    train(loss)
    program.kept = kept


def exported(format, *flags, trace="run.tape"):
    done = command("export", trace, "--format", format, "-o", "exported", *flags)
    assert done.returncode == 0, done.stderr
    return Path("exported")


def snapshot_of(*flags, **options):
    data = exported("memory-viz", *flags, **options).read_bytes()
    assert not any(re.search("GLOBAL|REDUCE|INST|OBJ|BUILD", op.name) for op, _, _ in pickletools.genops(data))
    return pickle.loads(data)


def levels(entries):
    change = {"alloc": 1, "free_completed": -1}
    return list(itertools.accumulate(change.get(entry["action"], 0) * entry["size"] for entry in entries))


def assert_ends_as_its_segments(snapshot):
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert levels(snapshot["device_traces"][0])[-1] == sum(block["requested_size"] for block in blocks) > 0


@pytest.mark.parametrize(("flags", "kept"), [([], 5), (["--steps", "2-3"], 4)])
def test_pytorchs_viewer_finds_the_line_that_holds_the_memory(flags, kept):
    recorded(program)
    snapshot = snapshot_of(*flags)
    assert_ends_as_its_segments(snapshot)
    assert f"total_allocated: {3 * kept}.0MiB" in _memory_viz.segsum(snapshot)
    assert _memory_viz.trace(snapshot).count(":3.0MiB]") == kept
    assert "add_local_files" in _memory_viz.trace_plot(snapshot)
    stacks = _memory_viz.memory(snapshot, format_flamegraph=str).splitlines()
    held = [stack for stack in stacks if stack.endswith(f":aten.zeros.default {BIG}")]
    assert len(held) == kept and all(f"test_export_timelines.py:{line_of(program)}:" in stack for stack in held)
    categories = {entry["category"] for entry in snapshot["device_traces"][0]}
    assert categories >= {"parameters", "gradients", "activations", "data"}


def test_the_engines_snapshot_has_its_segments_its_peak_and_its_refusal():
    peak = ask("train", "gru", "--steps", 2, "--record", "run.tape")["peak_bytes"]
    snapshot = snapshot_of()
    assert_ends_as_its_segments(snapshot)
    # Blocks are rounded up, and the snapshot has what was asked for.
    assert 0.9 * peak < max(levels(snapshot["device_traces"][0])) <= peak
    assert "cudaMalloc" in _memory_viz.trace(snapshot) and "MEM[" not in _memory_viz.trace(snapshot)
    snapshot = snapshot_of(trace=TRACES / "oom-peak.tape")
    assert_ends_as_its_segments(snapshot)
    assert "total_reserved" in _memory_viz.segsum(snapshot) and "raise OutOfMemoryError" in _memory_viz.trace(snapshot)


def test_perfetto_reads_the_steps_the_ops_and_the_memory():
    ops = list(recorded(program).ops())
    with trace_processor.loaded(exported("perfetto")) as query:
        assert query("select name from stats where value > 0 and severity in ('error', 'data_loss')") == []
        assert query("select name from process where name is not null") == [("rank 0",)]
        steps = query("select name from slice where category = 'step' order by ts limit 5")
        assert steps == [(f"step {step}",) for step in range(5)]
        shown = query("""select op.name, step.name as step from slice op, slice step
            where op.category = 'op' and step.category = 'step'
            and op.ts >= step.ts and op.ts + op.dur <= step.ts + step.dur order by op.ts""")
        assert shown == [(op.name, f"step {op.step}") for op in ops if not op.name.startswith("gradtape.")]
        assert query("""select distinct module.name, phase.name as phase,
            extract_arg(op.arg_set_id, 'args.inputs') as inputs
            from slice op join slice module on op.parent_id = module.id join slice phase on module.parent_id = phase.id
            where op.name = 'aten.tanh.default'""") == [("1", "forward", "f32[6, 8]")]
        arrows = query("""select source.name, target.name as to_name from flow
            join slice source on slice_out = source.id join slice target on slice_in = target.id""")
        assert arrows.count(("aten.mul.Tensor", "aten.mul.Tensor")) == 5
        counted = "select {} from counter join counter_track track on track_id = track.id where name like '{}%'"
        assert 5 * BIG < query(counted.format("max(value) as peak", "memory on cpu"))[0][0] < 5 * BIG + 10_000
        assert len(query(counted.format("value", "loss"))) == 4
        moments = query("select name from slice where category in ('mark', 'harm') order by ts")
        assert moments[:2] == [(MARK,), ("non-finite loss",)]


def test_a_long_run_is_cut_to_the_steps_before_its_failure():
    def loss(model, x, step):
        for _ in range(4000):
            x = x.neg()
        return model(x).mean() * (float("nan") if step == 2 else 1)

    recorded(lambda: train(loss, steps=30))
    done = command("export", "--format", "memory-viz", "-o", "exported")
    assert "Wrote steps 0 to 2 " in done.stderr and "--steps chooses others" in done.stderr


def test_what_cannot_be_exported_is_refused_and_nothing_is_written():
    recorded(train)
    for flags, words in [
        (["-o", "out", "--steps", "9"], "ended before step 9"),
        (["-o", "out", "--steps", "3-1"], "a range such as"),
        (["-o", "out", "--rank", "1"], "no rank 1"),
        (["-o", "nowhere/out"], "cannot write"),
        (["-o", "run.tape"], "the trace itself"),
    ]:
        done = command("export", "--format", "perfetto", *flags)
        assert done.returncode == 2 and words in done.stderr and not Path("out").exists()

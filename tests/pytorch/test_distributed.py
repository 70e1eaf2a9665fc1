"""Many ranks, as real processes on gloo."""

import datetime
import functools
import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import safetensors
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtape
import ranks
from commands import TESTS, ask, assert_known_answer, assert_report_reproduces, command, eventually, line_of
from corpus import cases_in
from support import batch_held_back, small_model

needs_signals = pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM or SIGKILL to tell apart")


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compressed(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


WRAPPERS = {
    "ddp_with_hook": compressed,
    "ddp": functools.partial(DistributedDataParallel, bucket_cap_mb=1e-5),
    "ddp_with_views": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fully_shard": sharded,
    "older_fsdp": functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
}


@pytest.fixture(params=WRAPPERS)
def wrapper(request):
    return request.param


def train(rank, wrapper="ddp", bad_rank=None, before_step=lambda rank, step: None, steps=5):
    model = WRAPPERS[wrapper](small_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for step in range(steps):
        before_step(rank, step)
        weight = torch.full((6, 1), float((rank, step) != (bad_rank, 2)))
        loss = (model(torch.randn(6, 4)).square() * weight).sqrt().mean()  # here
        loss.backward()  # backward
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(parameter.detach(), "_local_tensor", parameter.detach()) for parameter in model.parameters()]


def assert_replays_alone(backend, *args, reproduced=True):
    answer = ask("replay", "run.tape", "--backend", backend, *args)
    assert answer["result"] in ["identical", *["close"] * (backend == "engine")], answer
    assert answer["reproduced"] == reproduced, answer
    return answer


def test_ranks_share_the_size_and_a_nan_is_still_blamed_on_its_rank_after_rotation():
    ranks.run(functools.partial(train, bad_rank=1, steps=300), max_size=500_000)
    assert sum(path.stat().st_size for path in Path("run.tape").rglob("*.chunks")) <= 500_000
    answer = ask("diagnose")
    assert (answer["step"], answer["rank"], answer["spread_to"], answer["line"]) == (2, 1, [0], line_of(train))
    assert "rotated out" in answer["notes"][0] and answer["missing"] == []
    assert_replays_alone("engine")


def validate_on_first_rank(rank, step):
    if rank == 0:
        torch.ones(3).cos().sum()


def test_another_ranks_tensors_are_exported_from_the_same_op_though_it_has_run_more():
    ranks.run(functools.partial(train, bad_rank=1, before_step=validate_on_first_rank))
    command("export", "--format", "safetensors", "--rank", 0, "-o", "out.safetensors")
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert (file.metadata()["op"], file.metadata()["step"]) == ("aten.div.Tensor", "2")
        assert file.get_tensor("output.0").isfinite().all()


def test_recording_changes_no_weight_and_sees_every_write(wrapper):
    program = functools.partial(train, wrapper=wrapper)
    torch.testing.assert_close(ranks.run(program), ranks.run(program, recorded=False), rtol=0, atol=0)
    answer = ask("diagnose")
    assert (answer["verdict"], answer["missing"], answer["notes"]) == ("healthy", [], [])
    assert (answer["coverage"]["ranks"], answer["coverage"]["steps"]) == (2, 5)
    for rank in (0, 1):
        ops = list(gradtape.open(rank=rank).ops())
        assert any(op.name.startswith("c10d.") and "reduce" in op.name for op in ops)
        assert any(op.name == "gradtape.received" for op in ops)
        # DDP really does fill in its tables of shapes and buckets by hand.
        assert {op.outputs[0].dtype for op in ops if op.name == "gradtape.opaque"} <= {"i32", "i64"}
    assert assert_replays_alone("engine", "--rank", 1, reproduced=None)["substituted"] > 0


def test_a_nan_is_blamed_on_the_rank_that_made_it(wrapper, pytestconfig):
    ranks.run(functools.partial(train, wrapper=wrapper, bad_rank=1))
    answer = ask("diagnose")
    assert (answer["verdict"], answer["rank"], answer["step"], answer["phase"]) == ("nonfinite", 1, 2, "backward")
    assert (answer["op"], answer["line"], answer["spread_to"]) == ("aten.div.Tensor", line_of(train), [0])
    assert len(answer["failures"]) == 1 and "applied at step 2" in answer["harm"]
    assert wrapper == "older_fsdp" or ("gradient of" in answer["harm"] and "0.weight" in answer["harm"])
    assert any("reduce" in (hop["op"] or "") for hop in answer["path"])
    shutil.rmtree("run.tape/attempt-0/rank-0")
    assert assert_replays_alone("engine")["rank"] == 1
    if pytestconfig.getoption("--full"):
        assert_replays_alone("torch")
    assert_report_reproduces()


def train_large_shards(rank, dtype, is_older):
    """The first layer's derivative fails, by when the others have been gathered and freed twice."""
    torch.manual_seed(0)
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(dtype)
    layers = [nn.Linear(8, 1501), nn.Linear(1501, 1501), nn.Linear(1501, 1501), nn.Linear(1501, 1501)]
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy)
    if is_older:
        shard = functools.partial(WRAPPERS["older_fsdp"], mixed_precision=MixedPrecision(dtype))
    model = shard(nn.Sequential(*map(shard, layers)))
    optimizer, scale = torch.optim.SGD(model.parameters()), [1]
    layers[0].register_forward_hook(lambda *call: (call[-1].square() * scale[0]).sqrt())
    for step in range(3):
        scale[0] = float((rank, step) != (1, 2))
        model(torch.randn(2, 8) + rank).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("is_older", [False, True], ids=["fully_shard", "older_fsdp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_sharded_step_replays_whole_from_the_shards_of_all_ranks(dtype, is_older):
    ranks.run(functools.partial(train_large_shards, dtype=dtype, is_older=is_older), env={"GRADTAPE_TEST_DELAY": "1"})
    whole = assert_replays_alone("engine")
    assert (whole["step"], whole["rank"], whole["skipped"]) == (2, 1, 0)
    assert not any("% of" in note for note in whole["notes"]), whole
    shutil.rmtree("run.tape/attempt-0/rank-0")
    alone = ask("replay", "--backend", "engine")
    assert alone["result"] == "partial" and any("every rank" in note for note in alone["notes"]), alone


def test_a_trace_without_the_guilty_rank_says_which_it_lacks_until_that_is_copied_in():
    ranks.run(functools.partial(train, bad_rank=1), 3)
    os.renames("run.tape/attempt-0/rank-1", "node.tape/attempt-0/rank-1")
    answer = ask("diagnose")
    assert (answer["mechanism"], answer["op"], len(answer["failures"])) == ("other_rank", "c10d.allreduce_.default", 1)
    assert "lacks what rank 1 put" in answer["explanation"]
    assert answer["missing"] == ["only 2 of the run's 3 ranks are here"]
    shutil.copytree("node.tape", "run.tape", dirs_exist_ok=True)
    answer = ask("diagnose")
    assert (answer["rank"], answer["op"], answer["spread_to"], answer["missing"]) == (1, "aten.div.Tensor", [0, 2], [])


def pipeline(rank):
    """Only the last stage has a loss."""
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters())
    for step in range(3):
        hidden = torch.rand(6, 4)
        if rank > 0:
            dist.recv(hidden, rank - 1)
        hidden = layer(hidden)
        if rank == 0:
            hidden = (hidden.abs() - 100 * (step == 1)).log()  # here
        if rank < 2:
            dist.send(hidden.detach(), rank + 1)
        else:
            hidden.sum().backward()
            optimizer.step()


def test_a_nan_is_followed_through_a_pipeline_to_a_rank_that_it_did_not_harm():
    ranks.run(pipeline, 3)
    answer = ask("diagnose")
    assert (answer["rank"], answer["op"], answer["line"]) == (0, "aten.log.default", line_of(pipeline))
    assert answer["harm"].startswith("On rank 2: NaN in the loss") and answer["spread_to"] == [2]
    assert_replays_alone("engine")
    assert_report_reproduces()
    assert ask("diagnose", "--harmless", f"test_distributed.py:{line_of(pipeline)}")["verdict"] == "healthy"


def every_collective(rank):
    """Returns what each gave. Rank 1 comes late, so rank 0 goes on while its results are in flight."""
    world, results = dist.group.WORLD, []

    def own(size=4):
        time.sleep(0.02 * rank)
        return torch.arange(size, dtype=torch.float32) + 100 * len(results) + rank / 2

    def blanks():
        return [torch.empty(4), torch.empty(4)]

    def do(collective, output, *args, **kwargs):
        work = collective(output, *args, async_op=True, **kwargs)
        torch.ones(3).exp()
        work.wait()
        results.extend(tensor.clone() for tensor in (output if isinstance(output, list) else [output]))

    do(dist.all_reduce, own())
    do(dist.broadcast, own(), 1)
    do(dist.reduce, own(), 0)
    do(dist.all_gather, blanks(), own())
    do(dist.all_gather_into_tensor, torch.empty(8), own())
    do(dist.reduce_scatter_tensor, torch.empty(4), own(8))
    do(dist.all_to_all_single, torch.empty(4), own())
    do(dist.scatter, torch.empty(4), [own(), own() * 2] if rank == 0 else None)
    gathered = blanks() if rank == 0 else None
    dist.gather(own(), gathered)
    results.extend(tensor.clone() for tensor in gathered or [])
    dist.barrier()
    results.append(functional.all_reduce(own(), "sum", world).clone())
    results.append(functional.all_gather_tensor(own(), 0, world).clone())
    # Two buckets of one buffer, as Megatron has them: one is written while the other is in flight.
    buffer = own(8)
    first = dist.all_reduce(buffer[:4], async_op=True)
    second = dist.all_reduce(buffer[4:].mul_(3), async_op=True)
    for work, half in [(first, buffer[:4]), (second, buffer[4:])]:
        work.wait()
        results.append(half.clone())
    return results


def test_each_result_is_recorded_once_it_has_arrived():
    results = ranks.run(every_collective, recheck=1.0)
    assert ask("diagnose")["verdict"] == "healthy"
    for rank, tensors in enumerate(results):
        ops = list(gradtape.open(rank=rank).ops())
        assert "gradtape.opaque" not in [op.name for op in ops]
        received = [op.outputs[0].stats.mean for op in ops if op.name == "gradtape.received"]
        # The root of a broadcast receives nothing.
        expected = [tensor.mean().item() for index, tensor in enumerate(tensors) if (rank, index) != (1, 1)]
        assert received == pytest.approx(expected)
        assert_replays_alone("engine", "--rank", rank, reproduced=None)


def overflows(rank):
    layer = nn.Linear(1, 1)
    total = torch.full((1,), 3e38)
    dist.all_reduce(total)  # here
    layer(total).sum().backward()


def test_a_sum_that_overflows_is_blamed_on_the_collective():
    ranks.run(overflows)
    answer = ask("diagnose")
    assert (answer["op"], answer["line"]) == ("c10d.allreduce_.default", line_of(overflows))
    assert (answer["mechanism"], len(answer["failures"])) == ("collective", 1)


def routine_non_finites(rank):
    """Rank 1 alone overflows under the scaler, at the very end, and has no best score yet."""
    model = DistributedDataParallel(small_model())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    for step in range(6):
        scaler.scale(model(torch.randn(6, 4)).mean() * (2e34 if rank == 1 and step > 3 else 1) * 0.5 * 2).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    best = torch.full((1,), -torch.inf if rank else 0.5)
    dist.all_reduce(best, dist.ReduceOp.MIN)
    return best.item()


def test_what_is_routine_on_its_own_rank_is_routine_on_the_others():
    assert ranks.run(routine_non_finites) == [-torch.inf] * 2
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["skipped_updates"]) == ("healthy", 2), answer


def goes_wrong(how, rank, step):
    # Nothing shows that these have finished, yet no rank waits in them.
    dist.all_reduce(_unread := torch.ones(1))
    dist.barrier()
    if (how, rank, step) == ("times out", 0, 3):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    if (rank, step) != (1, 3):
        return
    if how == "dies":
        os._exit(9)
    if how == "raises":
        raise KeyError("label")  # raises
    if how == "leaves":
        sys.exit()
    if how == "strays":
        dist.recv(torch.empty(1), 0)
    time.sleep(900)  # hangs


def going_wrong(how):
    return functools.partial(train, before_step=functools.partial(goes_wrong, how))


def assert_others_wait(answer, mechanism, others):
    assert (answer["verdict"], answer["rank"], answer["mechanism"]) == ("error", 1, mechanism), answer
    waiting = answer["waiting"]
    assert (waiting["ranks"], waiting["op"], waiting["step"]) == (others, "c10d.allreduce_.default", 3)
    assert waiting["line"] == line_of(train, "# backward") and len(answer["failures"]) == 1
    assert "waited for it in c10d.allreduce_" in answer["explanation"]


@pytest.mark.parametrize(
    ("how", "mechanism"), [("dies", "dead_rank"), ("raises", "exception"), ("leaves", "rank_left")]
)
def test_a_rank_that_ends_is_named_and_not_those_that_lose_it(how, mechanism):
    with ranks.started(going_wrong(how), 3) as processes:
        assert ranks.exit_codes(processes)[::2] == [1, 1]
    answer = ask("diagnose")
    assert_others_wait(answer, mechanism, [0, 2])
    assert how != "raises" or answer["line"] == line_of(goes_wrong, "# raises")


def dies_after_a_batch_is_pinned(rank):
    with batch_held_back() as fetch:
        torch.ones(1).exp()  # last
        fetch()
        if rank == 1:
            for worker in multiprocessing.active_children():
                worker.terminate()
            os._exit(9)
    dist.barrier()


@needs_signals
def test_a_ranks_last_op_is_the_programs_and_not_the_pinning_of_a_later_batch():
    with ranks.started(dies_after_a_batch_is_pinned) as processes:
        assert ranks.exit_codes(processes) == [1, 9]
    answer = ask("diagnose")
    assert (answer["rank"], answer["mechanism"]) == (1, "dead_rank"), answer
    assert f"test_distributed.py:{line_of(dies_after_a_batch_is_pinned, '# last')}" in answer["explanation"], answer


def dies_while_the_other_computes(rank):
    dist.all_reduce(total := torch.ones(1))
    total.exp()
    if rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(900)


@needs_signals
def test_a_dead_rank_is_told_from_those_that_its_launcher_stops():
    with ranks.started(dies_while_the_other_computes) as (survivor, dead):
        dead.join()
        assert command("diagnose").returncode != 1
        survivor.terminate()
        assert ranks.exit_codes([survivor]) == [-signal.SIGTERM]
    answer = ask("diagnose")
    assert (answer["rank"], answer["mechanism"], answer.get("waiting")) == (1, "dead_rank", None)


def live_failure():
    answer = command("diagnose", "--json")
    return answer.returncode == 1 and ask("diagnose")


@needs_signals
def test_a_hang_is_named_while_it_lasts_and_after_the_job_is_cancelled():
    with ranks.started(going_wrong("hangs")) as processes:
        live = eventually(lambda: (found := live_failure()) and found["step"] == 3 and found)
        for process in processes:
            process.terminate()
        assert -signal.SIGTERM in ranks.exit_codes(processes)
    for answer in (live, ask("diagnose")):
        assert_others_wait(answer, "hung_rank", [0])
        assert f"test_distributed.py:{line_of(goes_wrong, '# hangs')}" in answer["explanation"]
        assert answer["waiting"]["seconds"] >= 4


def gives_up_in_other_words(rank):
    try:
        going_wrong("times out")(rank)
    except RuntimeError as error:
        # Which of Gloo's threads meets the timeout first is chance.
        raise RuntimeError("Application timeout caused pair closure").with_traceback(error.__traceback__) from None


@pytest.mark.parametrize("program", [going_wrong("times out"), gives_up_in_other_words], ids=["gloo", "other words"])
def test_a_timeout_is_blamed_on_the_rank_that_did_not_come(program):
    with ranks.started(program) as (waiter, _):
        assert ranks.exit_codes([waiter]) == [1]
    assert_others_wait(ask("diagnose"), "hung_rank", [0])


def test_ranks_that_wait_for_each_other_are_a_mismatch():
    with ranks.started(going_wrong("strays")):
        # Until both have waited long enough, the one that came later only hangs.
        answer = eventually(lambda: (found := live_failure()) and found["mechanism"] != "hung_rank" and found)
    assert_others_wait(answer, "mismatched_collective", [0])
    assert "c10d.recv_" in answer["explanation"]


def goes_on_for_ever(rank):
    model = DistributedDataParallel(small_model())
    # A worker pool is ended by SIGTERM, which must still kill a forked child.
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(900,))
    child.start()
    child.terminate()
    child.join()
    Path(f"child-{rank}").write_text(str(child.exitcode))
    while True:
        model(torch.randn(6, 4)).sum().backward()
        time.sleep(0.01)


@needs_signals
@pytest.mark.parametrize("signals", [["SIGKILL"], ["SIGTERM", "SIGCONT"]])
def test_a_job_that_is_stopped_whole_blames_no_rank(signals):
    with ranks.started(goes_on_for_ever) as processes:
        eventually(lambda: Path("child-0").exists() and Path("child-1").exists())
        eventually(lambda: command("diagnose").returncode == 0)
        # Stopped first, so that neither sees the other go.
        for name in ["SIGSTOP", *signals]:
            for process in processes:
                os.kill(process.pid, signal.Signals[name])
        assert ranks.exit_codes(processes) == [-signal.Signals[signals[0]]] * 2
    assert ask("diagnose")["verdict"] == "healthy"
    assert [Path(f"child-{rank}").read_text() for rank in (0, 1)] == [str(-signal.SIGTERM)] * 2


@pytest.mark.parametrize("case", cases_in("ranks"), ids=lambda case: case.name)
def test_case(case, warm):
    assert_known_answer(case)


def test_torchrun_records_each_restart_as_an_attempt():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    done = command("record", "--", *launch, TESTS / "programs/ddp_restarted.py", env=os.environ | ranks.LOOPBACK)
    assert done.returncode == 0 and "It began on rank 1" in done.stderr, done.stderr
    first, second = ask("diagnose", "--attempt", 0), ask("diagnose")
    assert (first["rank"], first["mechanism"], first["coverage"]["ranks"]) == (1, "dead_rank", 2), first
    assert (second["rank"], second["step"], second["op"], second["spread_to"]) == (1, 2, "aten.div.Tensor", [0])
    assert (second["coverage"]["attempt"], second["coverage"]["ranks"], second["missing"]) == (1, 2, [])
    assert_replays_alone("torch")

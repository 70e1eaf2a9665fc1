"""Importing the steps of PyTorch's allocator for CUDA, from snapshots in its documented format."""

import contextlib

import pytest
import torch
from torch.cuda._memory_viz import segsum

import gradtape
from card import MIB, Card
from commands import ask, line_of
from gradtape._torch import _allocator, _bridge, _memory


@contextlib.contextmanager
def standing_in(card, monkeypatch):
    def refusal_in(message):
        return _memory.refusal_in(message)._replace(device="cpu")

    monkeypatch.setattr(_allocator, "Cuda", card)
    monkeypatch.setattr(_bridge.Bridge, "reads_main_memory", False)
    monkeypatch.setattr(_bridge.Bridge, "refusal_in", staticmethod(refusal_in))
    with card:
        yield


def ran_out(card, monkeypatch, program, before=list):
    with standing_in(card, monkeypatch):
        _held = before()
        with pytest.raises(torch.OutOfMemoryError), gradtape.record(quiet=True):
            program()
    return gradtape.open().diagnose()


def floats(size):
    return torch.zeros(size // 4)


def pins_every_segment():
    kept = []
    for _ in range(4):
        large = floats(4 * MIB - 512)
        kept.append((large, torch.ones(128)))  # here
    kept = [small for _, small in kept]
    del large
    floats(6 * MIB)


@pytest.mark.parametrize("program_has_the_ring", [False, True])
def test_fragmentation_is_told_from_the_segments(monkeypatch, program_has_the_ring):
    card = Card(20 * MIB)
    card.record(program_has_the_ring)
    answer = ran_out(card, monkeypatch, pins_every_segment)
    memory = answer["memory"]
    assert (answer["cause"], answer["holders"][0]["line"]) == ("fragmentation", line_of(pins_every_segment))
    assert (memory["reserved_bytes"], memory["fragmentation"]["free_bytes"]) == (16 * MIB, 16 * MIB - 2048)
    assert (memory["fragmentation"]["largest_free_bytes"], memory["fragmentation"]["holes"]) == (4 * MIB - 512, 4)
    # The message has only the segment's size.
    assert memory["requested_bytes"] == (8 if program_has_the_ring else 6) * MIB
    assert "expandable_segments" in answer["advice"]
    assert (card.is_on, bool(card.ring), card.metadata) == (program_has_the_ring, program_has_the_ring, "")


def test_memory_that_another_process_took_is_said_so(monkeypatch):
    answer = ran_out(Card(64 * MIB, others=40 * MIB), monkeypatch, lambda: [floats(12 * MIB), floats(12 * MIB)])
    assert (answer["cause"], answer["memory"]["outside_bytes"]) == ("peak", 41 * MIB)
    assert "40.0 MiB of it was taken by something outside this process" in answer["explanation"]
    assert ask("replay", "--backend", "engine")["reproduced"]
    assert ask("replay", "--memory-limit", "64MiB")["memory"]["refused"] is None


def test_each_block_is_counted_once_whether_older_than_the_recording_or_a_workspace(monkeypatch):
    older = []

    def program():
        product = torch.ones(256, 256) @ torch.ones(256, 256)
        torch.cat([older[0], product.flatten(), floats(MIB)] * 16)

    answer = ran_out(Card(20 * MIB), monkeypatch, program, before=lambda: older.extend([floats(MIB), floats(2 * MIB)]))
    assert answer["memory"]["peak_bytes"] - answer["memory"]["requested_bytes"] == 4 * MIB + MIB // 4


def test_the_stand_in_answers_as_pytorchs_own_tools_expect():
    card = Card(20 * MIB)
    with card:
        _held = floats(MIB)
    assert "total_allocated: 1.0MiB" in segsum(card.snapshot())


def test_steps_that_fell_out_of_the_ring_are_made_up_for():
    def segment(address, *blocks):
        described = [{"size": size, "requested_size": size, "state": state} for size, state in blocks]
        return {"address": address, "total_size": sum(size for size, _ in blocks), "stream": 0, "blocks": described}

    device = _allocator._Device("cuda:0")
    list(device.follow([], [segment(0, (512, "active_allocated"), (512, "inactive"))], None))
    later = segment(4096, (512, "inactive"), (1024, "active_awaiting_free"), (512, "active_pending_free"))
    assert [step[:1] + step[2:4] for step in device.follow([], [later], None)] == [
        ("free_completed", 0, 512),
        ("segment_free", 0, 1024),
        ("segment_alloc", 4096, 2048),
        ("alloc", 4608, 1024),
        ("alloc", 5632, 512),
    ]


def test_a_memory_fraction_is_the_capacity():
    message = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 80.00 GiB of which 70.00 GiB is "
        "free. Process 7 has 10.00 GiB memory in use. 10.00 GiB allowed; Of the allocated memory 8.50 GiB is allocated "
        "by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
    )
    assert _memory.refusal_in(message) == ("cuda:1", 2 << 30, 10 << 30, 1 << 30, None)
    assert _memory.refusal_in("Tried to allocate nothing") is None


GIB = 1 << 30
POOL = (
    "Allocation on device 1 would exceed allowed memory. (out of memory)\nCurrently allocated     : 1.00 GiB\n"
    "Requested               : 8.00 GiB\nDevice limit            : 80.00 GiB\nFree (according to CUDA): 70.00 GiB\n"
    "PyTorch limit (set by user-supplied memory fraction)\n                        : {} GiB"
)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (POOL.format("17179869184.00"), ("cuda:1", 8 * GIB, 80 * GIB, 70 * GIB)),
        (POOL.format("4.00"), ("cuda:1", 8 * GIB, 4 * GIB, 3 * GIB)),
        (
            "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
            "per_process_memory_fraction limit. Requested size: 2.00 GiB",
            ("cuda:0", 2 * GIB, None, None),
        ),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", ("cuda:0", 1 << 60, None, None)),
        ("CUDA error: out of memory\nCUDA kernel errors might be reported late.", ("cuda:0", 0, None, None)),
        ("Triton Error [CUDA]: out of memory", ("cuda:0", 0, None, None)),
        (
            "MPS backend out of memory (MPS allocated: 5.00 GiB, other allocations: 1.00 GiB, max allowed: 6.50 GiB). "
            "Tried to allocate 1.00 GiB on private pool.",
            ("mps:0", GIB, 13 * GIB // 2, None),
        ),
    ],
)
def test_every_allocators_refusal_is_out_of_memory(message, expected):
    assert _memory.refusal_in(message)[:4] == expected
    with pytest.raises(RuntimeError), gradtape.record(quiet=True):
        torch.ones(3).sum()
        raise RuntimeError(message)
    answer = ask("diagnose")
    assert answer["verdict"] == "oom" and " 0 B" not in answer["harm"], answer


def test_the_drivers_own_pool_keeps_a_limit(monkeypatch):
    card, limits = Card(20 * MIB), []
    card.has_history, card.limit = lambda: False, lambda number, size: limits.append(size) or limits.clear
    with standing_in(card, monkeypatch), gradtape.record(quiet=True, memory_limit=MIB):
        floats(4), floats(2 * MIB)
        assert limits == [MIB]
    assert limits == [] and not card.is_on

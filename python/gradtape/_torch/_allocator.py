"""The steps of PyTorch's caching allocator for CUDA, from the snapshots that `torch.cuda.memory` gives."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

_RING_ENTRIES = 1 << 20
_GRAIN = 512
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

Entry = dict[str, Any]


class Step(NamedTuple):
    action: str
    device: str
    address: int
    size: int
    requested: int | None = None
    stream: int = 0
    tag: int | None = None
    capacity: int | None = None
    """With the refusal that was raised, the most that could be reserved."""


class Refused(NamedTuple):
    """What the error's message says, in round figures."""

    device: str
    segment: int
    free: int


def _live_blocks(segments: list[Entry]) -> Iterator[tuple[int, Entry, int]]:
    """Each with its address and its stream."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield address, block, segment["stream"]
            address += block["size"]


@dataclass
class _Device:
    """What the trace has been told so far."""

    name: str
    reserved: int = 0
    segments: dict[int, int] = field(default_factory=dict)
    blocks: dict[int, int] = field(default_factory=dict)

    def follow(self, entries: list[Entry], segments: list[Entry], refused: Refused | None) -> Iterator[Step]:
        # An entry has the size that was asked for. Only a block that is still there shows what was given.
        given = {address: block["size"] for address, block, _ in _live_blocks(segments)}
        latest = {entry["addr"]: entry for entry in entries if entry["action"] == "alloc"}
        raised = next((entry for entry in reversed(entries) if entry["action"] == "oom"), None) if refused else None
        for entry in entries:
            action, address, size, stream = entry["action"], entry.get("addr", 0), entry["size"], entry["stream"]
            text = entry.get("user_metadata", "")
            tag = int(text) if text.isdecimal() and len(text) < 19 else None
            if action == "alloc":
                rounded = -(-size // _GRAIN) * _GRAIN
                self.blocks[address] = given.get(address, rounded) if latest[address] is entry else rounded
                yield Step(action, self.name, address, self.blocks[address], size, stream, tag)
            elif action == "free_completed" and address in self.blocks:
                yield Step(action, self.name, address, self.blocks.pop(address), None, stream)
            elif action == "free_requested" and address in self.blocks:
                yield Step(action, self.name, address, self.blocks[address], None, stream)
            elif action in _RESERVING:
                self.reserved += _RESERVING[action] * size
                if _RESERVING[action] > 0:
                    self.segments[address] = size
                yield Step(action, self.name, address, size, None, stream, tag)
            elif refused and entry is raised:
                room = self.reserved + min(entry["device_free"], refused.free)
                yield Step(action, self.name, 0, refused.segment, size, stream, tag, room)
            elif action == "oom":
                yield Step(action, self.name, 0, size, size, stream, tag)
        yield from self._reconcile(segments)
        if refused and raised is None:
            room = self.reserved + refused.free
            yield Step("oom", self.name, 0, refused.segment, refused.segment, capacity=room)

    def _reconcile(self, segments: list[Entry]) -> Iterator[Step]:
        """Makes up for the steps that came before the ring was on, or fell out of it."""
        live = {address: (block, stream) for address, block, stream in _live_blocks(segments)}
        for address in sorted(self.blocks.keys() - live.keys()):
            yield Step("free_completed", self.name, address, self.blocks.pop(address))
        now = {segment["address"]: segment["total_size"] for segment in segments}
        if sum(now.values()) != self.reserved:
            for address, size in self.segments.items():
                if now.get(address) != size:
                    yield Step("segment_free", self.name, address, size)
            for segment in segments:
                action = "segment_map" if segment.get("is_expandable") else "segment_alloc"
                yield Step(action, self.name, segment["address"], segment["total_size"], None, segment["stream"])
        self.segments, self.reserved = now, sum(now.values())
        for address in sorted(live.keys() - self.blocks.keys()):
            block, stream = live[address]
            self.blocks[address] = block["size"]
            yield Step("alloc", self.name, address, block["size"], block.get("requested_size", block["size"]), stream)


class Cuda:
    """All that is asked of PyTorch, so that something else can stand in for a GPU."""

    # Only builds for CUDA have it.
    tag = staticmethod(getattr(torch._C, "_cuda_setMemoryMetadata", str))

    @staticmethod
    def number_of(device: torch.device) -> int | None:
        return device.index if device.type == "cuda" else None

    @staticmethod
    def has_history() -> bool:
        return torch.cuda.get_allocator_backend() == "native"

    @staticmethod
    def is_recording() -> bool:
        return bool(torch._C._cuda_isHistoryEnabled())

    @staticmethod
    def record(is_on: bool) -> None:
        """Either way it empties the ring."""
        enabled: Literal["all"] | None = "all" if is_on else None
        torch.cuda.memory._record_memory_history(enabled, context=None, max_entries=_RING_ENTRIES, clear_history=True)

    @staticmethod
    def snapshot() -> dict[str, Any]:
        return torch.cuda.memory._snapshot()  # type: ignore[no-any-return]

    @staticmethod
    def limit(number: int, size: int) -> Callable[[], None]:
        """Returns what undoes it."""
        total = torch.cuda.get_device_properties(number).total_memory
        before = torch.cuda.get_per_process_memory_fraction(number)
        torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), number)
        return lambda: torch.cuda.set_per_process_memory_fraction(before, number)


class Allocator:
    """PyTorch has one ring. If the program wants it, it is the program's, and the trace gets only the layouts."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._devices: dict[int, _Device] = {}
        self._lift_limits: list[Callable[[], None]] = []
        self._has_ring = False
        self._is_asking = False

    def _record(self, is_on: bool) -> None:
        self._is_asking = True
        try:
            Cuda.record(is_on)
        finally:
            self._is_asking = False

    def watch(self, device: torch.device) -> Callable[[str], None] | None:
        """Returns what tags a thread's steps, or None for a device without such an allocator."""
        number = Cuda.number_of(device)
        if number is None or not Cuda.has_history():
            return None
        if not self._devices and not Cuda.is_recording():
            self._record(True)
            self._has_ring = True
        self._devices[number] = _Device(str(device))
        return self._tag

    def limit(self, device: torch.device) -> bool:
        """Returns whether the device has an allocator that can keep a limit, as both of CUDA's can."""
        number = Cuda.number_of(device)
        if number is not None and self._limit is not None:
            self._lift_limits.append(Cuda.limit(number, self._limit))
        return number is not None

    def _tag(self, text: str) -> None:
        if self._has_ring:
            Cuda.tag(text)

    def ring_is_wanted(self) -> None:
        if not self._is_asking:
            self._tag("")
            self._has_ring = False

    def drain(self, refused: tuple[str, int, int] | None) -> list[Step]:
        snapshot = Cuda.snapshot()
        rings = dict(enumerate(snapshot["device_traces"] if self._has_ring else ()))
        if self._has_ring:
            self._record(True)
        segments = defaultdict(list)
        for segment in snapshot["segments"]:
            segments[segment.get("device", 0)].append(segment)
        steps: list[Step] = []
        for number, device in self._devices.items():
            own = Refused(*refused) if refused and refused[0] == device.name else None
            steps += device.follow(rings.get(number, []), segments[number], own)
        return steps

    def close(self) -> None:
        while self._lift_limits:
            # A lost device refuses, and needs no limit lifted.
            with contextlib.suppress(RuntimeError):
                self._lift_limits.pop()()
        if self._has_ring:
            self._record(False)
            self._tag("")
            self._has_ring = False

"""A card's caching allocator for CPU tensors, which answers as `torch.cuda.memory._snapshot` is documented to."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MIB = 1 << 20
SEGMENT = 4 * MIB
CONTEXT = MIB


class Card(TorchDispatchMode):
    """It lies below the recording, and moves each op's result into a block. Blocks go in the first hole that fits."""

    def __init__(self, total, others=0):
        super().__init__()
        self.total, self.others = total, others
        self.arena = bytearray(total)
        self.base = torch.frombuffer(self.arena, dtype=torch.uint8).data_ptr()
        self.segments, self.blocks = {}, {}
        self.ring, self.is_on, self.metadata = [], False, ""

    # What gradtape asks of torch.cuda.

    def number_of(self, device):
        return 0

    def has_history(self):
        return True

    def is_recording(self):
        return self.is_on

    def record(self, is_on):
        self.ring, self.is_on = [], is_on

    def tag(self, text):
        self.metadata = text

    def snapshot(self):
        return {
            "segments": [self.describe(*segment) for segment in self.segments.items()],
            "device_traces": [self.ring],
        }

    # The allocator.

    def pieces(self, start, size):
        """Address, size and requested size, which is 0 for a hole."""
        at = start
        for address, requested in sorted(self.blocks.items()):
            if start <= address < start + size:
                yield from [(at, address - at, 0)] if address > at else []
                at = address + -(-requested // 512) * 512
                yield address, at - address, requested
        yield from [(at, start + size - at, 0)] if at < start + size else []

    def describe(self, start, size):
        blocks = [
            {"address": at, "size": own, "requested_size": asked, "frames": []}
            | {"state": "active_allocated" if asked else "inactive"}
            for at, own, asked in self.pieces(start, size)
        ]
        used = sum(block["size"] for block in blocks if block["requested_size"])
        return {"address": start, "total_size": size, "stream": 0, "segment_type": "large", "blocks": blocks} | {
            "segment_pool_id": (0, 0),
            "allocated_size": used,
            "active_size": used,
        }

    def log(self, action, size, **more):
        if self.is_on:
            self.ring.append(
                {"action": action, "size": size, "stream": 0, "frames": [], "user_metadata": self.metadata} | more
            )

    def allocate(self, requested):
        holes = (piece for segment in self.segments.items() for piece in self.pieces(*segment))
        address = next((at for at, size, asked in holes if not asked and size >= requested), None)
        if address is None:
            size, reserved = -(-requested // SEGMENT) * SEGMENT, sum(self.segments.values())
            free, used = self.total - self.others - CONTEXT - reserved, sum(self.blocks.values())
            if size > free:
                self.log("oom", requested, device_free=free)
                figures = [size, self.total, free, self.others, reserved + CONTEXT, used, reserved - used]
                raise torch.OutOfMemoryError(MESSAGE.format(*(f"{figure / MIB:.2f} MiB" for figure in figures)))
            address = self.base + reserved
            self.segments[address] = size
            self.log("segment_alloc", size, addr=address)
        self.blocks[address] = requested
        self.log("alloc", requested, addr=address)
        return address

    def free(self, address):
        requested = self.blocks.pop(address)
        self.log("free_requested", requested, addr=address)
        self.log("free_completed", requested, addr=address)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.is_view or op._schema.is_mutable or not torch.is_tensor(result):
            return result
        address = self.allocate(result.nbytes)
        if op is torch.ops.aten.mm.default:
            self.free(self.allocate(1000))
        moved = torch.frombuffer(self.arena, dtype=result.dtype, count=result.numel(), offset=address - self.base)
        weakref.finalize(moved.untyped_storage(), self.free, address)
        return moved.view(result.shape).copy_(result)


MESSAGE = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {} of which {} is free. Process 41 has {} "
    "memory in use. Including non-PyTorch memory, this process has {} memory in use. Of the allocated memory {} is "
    "allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
)

"""A reader and writer of chunks made from docs/reference/format.md alone, with other people's codecs."""

import struct
from pathlib import Path

import msgpack
import xxhash
import zstandard

HEADER = struct.Struct("<8sHBBIIIQQIIQ")
FIELDS = "magic version stream codec attempt rank count run first raw_bytes stored_bytes checksum".split()  # noqa: SIM905
NAMES, BLOCKS, KEYFRAMES, EVENTS, SUMMARY = range(5)


def pack(folder):
    return b"".join(path.read_bytes() for path in sorted(Path(folder).rglob("*.chunks")))


def read(data):
    """Each chunk's header and records."""
    while data:
        header = dict(zip(FIELDS, HEADER.unpack_from(data), strict=True))
        assert header["magic"] == b"\x89GTAPE\r\n"
        assert xxhash.xxh3_64_intdigest(data[:56]) == int.from_bytes(data[56:64], "little")
        payload, data = data[64 : 64 + header["stored_bytes"]], data[64 + header["stored_bytes"] :]
        assert xxhash.xxh3_64_intdigest(payload) == header["checksum"]
        unpacker = msgpack.Unpacker()
        unpacker.feed(zstandard.decompress(payload, header["raw_bytes"]))
        records = list(unpacker)
        assert len(records) == header["count"]
        yield header, records


def write(header, records):
    raw = b"".join(map(msgpack.packb, records))
    payload = zstandard.compress(raw)
    sizes = {"raw_bytes": len(raw), "stored_bytes": len(payload), "checksum": xxhash.xxh3_64_intdigest(payload)}
    start = HEADER.pack(*(header | sizes | {"count": len(records)}).values())
    return start + xxhash.xxh3_64_intdigest(start).to_bytes(8, "little") + payload


def streams(data):
    """For each stream, its records by id."""
    found = [{} for _ in range(5)]
    for header, records in read(data):
        found[header["stream"]].update(enumerate(records, header["first"]))
    return found


def rewritten(data, change):
    """`change` edits a chunk's header and records in place."""
    chunks = list(read(data))
    for chunk in chunks:
        change(*chunk)
    return b"".join(write(*chunk) for chunk in chunks)


def unpacked(path):
    """Every byte of a trace's records, from a folder or a file."""
    data = pack(path) if Path(path).is_dir() else Path(path).read_bytes()
    return b"".join(msgpack.packb(record) for _, records in read(data) for record in records)

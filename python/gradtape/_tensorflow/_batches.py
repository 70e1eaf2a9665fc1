"""The batches that a call took from an iterator, and an iterator that gives them again."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

TAKE_A_BATCH = ("IteratorGetNext", "IteratorGetNextAsOptional")


def batch_in(op: Any, tensors: Sequence[Any]) -> Sequence[Any] | None:
    """Of what such an op gave. `None` at the end of the data."""
    if op.type == "IteratorGetNext":
        return tensors
    if not tf.raw_ops.OptionalHasValue(optional=tensors[0]):
        return None
    kinds = {name: op.get_attr(name) for name in ("output_types", "output_shapes")}
    return list(tf.raw_ops.OptionalGetValue(optional=tensors[0], **kinds))


def iterator_over(ops: Sequence[Any], tapped: Mapping[Any, Iterable[Sequence[Any]]]) -> Any:
    """`None` if these ops are not known to have taken any."""
    batches = (batch_in(op, tensors) for op in ops for tensors in tapped.get(op, ()))
    parts = [tf.data.Dataset.from_tensors(tuple(batch)) for batch in batches if batch is not None]
    return iter(functools.reduce(tf.data.Dataset.concatenate, parts)) if parts else None

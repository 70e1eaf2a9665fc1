"""When an excuse applies. Each takes a finding, and gives one flag, or one for each element."""

import torch

from engine import judge
from engine.calls import tensors


def has_empty_argument(f):
    return any(tensor.numel() == 0 for value in f.call.arguments.values() for tensor in tensors(value))


def their_nan(f):
    return f.theirs.isnan()


def infinity_for_nan(f):
    return f.ours.isinf() & f.theirs.isnan()


def nan_for_infinity(f):
    return f.ours.isnan() & f.theirs.isinf()


def lost_in_both(f):
    return infinity_for_nan(f) | nan_for_infinity(f)


def points_at_the_value(f):
    source, dim = torch.atleast_1d(f["self"]), f["dim"]
    shape = list(source.shape)
    shape[dim] = 1
    places, values = f.ours.reshape(shape), f.answer["values"][0].reshape(shape)
    inside = places.clamp(0, source.shape[dim] - 1)
    return ((places == inside) & judge.identical(source.gather(dim, inside), values)).view(f.ours.shape)


def edges(f):
    if "bucketize" in f.call.name:
        return f["boundaries"]
    return f["sorted_sequence"] if f["sorter"] is None else f["sorted_sequence"].gather(-1, f["sorter"])


def is_unsorted(f):
    return not (edges(f)[..., :-1] <= edges(f)[..., 1:]).all()


def nan_in_bag(f):
    return f["mode"] == 2 and f.as_in(f.call.having(weight=f["weight"].isnan().to(f.call.dtype))) > 0


def nan_in_maximum(f):
    """The results are None, and then five lists of two tensors. The fourth has the new squares."""
    which = (f.result - 1) % 2
    return f["amsgrad"] and f["max_exp_avg_sqs"][which].isnan() | f.answer["values"][7 + which].isnan()


def is_infinite_beside_lost(f):
    lost = torch.nn.functional.pad(~f.theirs.isfinite(), [1, 1])
    return f.ours.isinf() & f.theirs.isfinite() & (lost[..., :-2] | lost[..., 2:])


def is_zero_in_short_row(f):
    return f["key"].shape[-2] < 16 and f.theirs == 0


def is_infinite_at_only_key(f):
    """A query that attends to one key alone has that key's value as its result."""
    results = f["out"].unflatten(1, (f["key"].shape[1], -1)).flatten(2, 3)
    is_only = (f["value"].unsqueeze(-2) == results.unsqueeze(-3)).all(-1).any(-1, keepdim=True)
    return is_only & f.ours.isinf() & f.theirs.isinf()

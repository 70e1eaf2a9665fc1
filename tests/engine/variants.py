"""Ways to make another call from a sample. Each takes the call and a `random.Random`, and may give None."""

import dataclasses
import math
import re

import torch

from engine.calls import overload, parameters, restored, tensors
from engine.driver import DTYPES

# These kernels of PyTorch ignore or refuse the strides of some argument.
DENSE_ONLY = re.compile(
    r"_fused|(layer_norm|nll_loss2d|adaptive_max_pool3d)_backward|group_norm|attention_for_cpu|embedding_bag|pdist|"
    r"grouped_mm|rnn|_weight_norm|median|ctc_loss_backward"
)
# In these, a size must agree with an argument that `empty` leaves as it is. PyTorch trusts that, and may crash.
TIED_SIZES = re.compile(
    r"batch_norm|(layer_norm|nll_loss|nll_loss2d|margin_loss|dist|pad\dd|adaptive\w+|pool3d\w*)_backward|upsample|"
    r"embedding_bag|attention|encoder|grouped_mm|rnn|group_norm|ctc|_weight_norm"
)


def as_given(call, _):
    return call


def with_tensors(call):
    return [key for key, value in call.arguments.items() if tensors(value)]


def needs_dense(call):
    return DENSE_ONLY.search(call.name)


def non_contiguous(call, _):
    """With gaps, an offset, and the dimensions in reverse order."""

    def scatter(tensor):
        roomy = tensor.new_ones((*reversed(tensor.shape), 2))
        return roomy[..., 1].permute(*reversed(range(tensor.ndim)), *[] if tensor.ndim else [()]).copy_(tensor)

    return call.changed(scatter, with_tensors(call)) if with_tensors(call) and not needs_dense(call) else None


def broadcast(call, random):
    """With a stride of 0."""

    def repeat(tensor):
        if tensor.ndim == 0 or tensor.numel() == 0:
            return tensor
        return tensor.narrow(random.randrange(tensor.ndim), 0, 1).expand(tensor.shape)

    keys = [key for key in call.data() if key not in call.written]
    return call.changed(repeat, keys) if keys and not needs_dense(call) else None


def empty(call, random):
    """One size becomes 0 wherever it occurs."""
    sizes = sorted({size for key in with_tensors(call) for t in tensors(call.arguments[key]) for size in t.shape} - {0})
    if not sizes or TIED_SIZES.search(call.name):
        return None
    gone = random.choice(sizes)
    return call.changed(lambda t: t.new_zeros([0 if size == gone else size for size in t.shape]), with_tensors(call))


def non_finite(call, random):
    specials = random.choice([[math.nan], [math.inf], [-math.inf], [0.0], [math.nan, math.inf, -math.inf, 0.0]])

    def plant(storage):
        storage = storage.clone()
        for _ in range(min(len(storage), 1 + len(storage) // 6)):
            storage[random.randrange(len(storage))] = random.choice(specials)
        return storage

    if not call.dtype.is_floating_point or not (keys := call.data()):
        return None
    return call.changed(lambda tensor: restored(tensor, plant), random.sample(keys, random.randint(1, len(keys))))


def in_place(call, random):
    name = "{}.{}_.{}".format(*call.name.split("."))
    if overload(name) is None or torch.Tag.inplace_view in overload(name).tags:
        return None
    if not call.arguments.keys() <= parameters(name).keys() or not torch.is_tensor(call.arguments.get("self")):
        return None
    call = dataclasses.replace(call.changed(lambda tensor: tensor.clone(), ["self"]), name=name)
    return random.choice([as_given, non_contiguous])(call, random)


def promoted(call, random):
    """One operand has another dtype."""
    joins = torch.Tag.pointwise in overload(call.name).tags and "backward" not in call.name
    if not joins or len(keys := call.data()) < 2:
        return None
    key = random.choice(keys)
    return call.having(**{key: call.cast(random.choice(list(DTYPES.values()))).arguments[key]})


def misshapen(call, random):
    """With a wrong size, dimension or index, which is mostly an error."""
    keys = [key for key in call.arguments if key in ("dim", "dims", "index", "indices") or key in with_tensors(call)]
    # These trust their arguments in PyTorch, and would write out of bounds.
    if not keys or re.search(
        "backward|fused|batch_norm|embedding_bag|attention|encoder|rnn|ctc|_weight_norm", call.name
    ):
        return None
    key = random.choice(keys)
    value = call.arguments[key]
    if not tensors(value):
        return call.having(**{key: [99] if isinstance(value, list) else 99}) if value is not None else None
    if torch.is_tensor(value) and key not in call.data() and value.dtype == torch.int64 and random.random() < 0.5:
        return call.having(**{key: value + 99})

    def grow(tensor):
        shape = list(tensor.shape) or [1]
        shape[random.randrange(len(shape))] += random.choice([1, 2])
        return tensor.new_zeros(shape)

    return call.changed(grow, [key])


VARIANTS = [as_given, non_contiguous, broadcast, empty, non_finite, in_place, promoted]

"""The rows of `ops/src/table.rs`, against what PyTorch's ops do with PyTorch's own samples.

Each check takes one call and its op's row. It returns whether the row held, or None if it says nothing of that call.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from gradtape._native import op_rows, op_traits

# Without --full: the first few samples of each OpInfo, and a seeded choice among each op's calls.
SAMPLES_OF_AN_OPINFO, CALLS_OF_AN_OP = 5, 12
MOST_ELEMENTS = 4096
# The room that `debugger/src/diagnose/origin/bounds.rs` leaves.
MARGIN = 16
# Where functions usually have a pole or the edge of their domain, and a point on either side.
PROBES = (-2.0, -1.0, 0.0, 0.5, 1.0, 2.0)
# Their singular points are of a kind that no row can state.
UNSTATED = {
    "aten.mvlgamma.default": "its poles move with p",
    "aten.special_entr.default": "it is -Inf below 0, and not NaN",
}


@functools.cache
def row_of(name: str) -> SimpleNamespace:
    return SimpleNamespace(**json.loads(op_traits(name)))


def variant(value: Any) -> tuple[str | None, Any]:
    """The name and the fields of an enum's value."""
    return next(iter(value.items())) if isinstance(value, dict) else (value, None)


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def floats(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors(value) if tensor.is_floating_point()]


def elements(values: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.zeros(0, dtype=torch.float64), *(value.detach().double().flatten() for value in values)])


def is_same(a: list[torch.Tensor], b: list[torch.Tensor]) -> bool:
    return torch.allclose(elements(a), elements(b), rtol=0, atol=0, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Call:
    op: Any
    arguments: dict[str, Any]

    @property
    def row(self) -> SimpleNamespace:
        return row_of(str(self.op))

    @property
    def first(self) -> str:
        return next(iter(self.arguments), "")

    def inputs(self) -> list[torch.Tensor]:
        return tensors([self.arguments.get(it.name) for it in self.op._schema.arguments if not it.is_out])

    def copies(self) -> dict[str, Any]:
        return tree_map_only(torch.Tensor, torch.clone, self.arguments)

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor], *names: str) -> "Call":
        """With other values in these parameters' floats, or in all."""

        def new(tensor: torch.Tensor) -> torch.Tensor:
            return change(tensor.clone()) if tensor.is_floating_point() else tensor

        changes = {name: tree_map_only(torch.Tensor, new, self.arguments[name]) for name in names or self.arguments}
        return Call(self.op, self.arguments | changes)

    def filled(self, value: float, *names: str) -> "Call":
        return self.changed(lambda tensor: tensor.fill_(value), *names)

    def with_one(self, value: float, name: str) -> "Call":
        """With the value in the first element of a parameter."""

        def put(tensor: torch.Tensor) -> torch.Tensor:
            tensor[(0,) * tensor.ndim if tensor.numel() else ...] = value
            return tensor

        return self.changed(put, name)

    def has_floats(self, name: str) -> bool:
        return any(tensor.numel() for tensor in floats(self.arguments.get(name)))

    def numbers(self) -> list[float]:
        return [float(leaf) for leaf in tree_leaves(self.arguments) if type(leaf) in (int, float, bool)]

    def results(self) -> list[torch.Tensor]:
        torch.default_generator.manual_seed(0)
        return [tensor for at, tensor in enumerate(tensors(self.op(**self.copies()))) if at not in self.row.scratch]

    def values(self) -> torch.Tensor:
        """Those of its results that are floats."""
        return elements(floats(self.results()))


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_complex() and not tensor._is_zerotensor()


class Harvest(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, list[Call]] = collections.defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = [parameter.name for parameter in op._schema.arguments]
        given = tensors([args, kwargs])
        is_small = all(tensor.numel() <= MOST_ELEMENTS for tensor in given)
        # An op that only moves a view needs its storage, which a copy of its input lacks.
        is_wanted = op.namespace == "aten" and not op.is_view and torch.Tag.inplace_view not in op.tags
        arguments = dict(zip(names, args, strict=False)) | kwargs
        call = Call(op, Call(op, arguments).copies()) if all(map(is_plain, given)) and is_small and is_wanted else None
        results = op(*args, **kwargs)
        if call and all(map(is_plain, tensors(results))):
            self.calls[str(op)].append(call)
        return results


def run_sample(operator: Any, sample: Any, harvest: Harvest) -> None:
    given = sample.input, *sample.args
    with harvest:
        results = [result for result in floats(operator(*given, **sample.kwargs)) if result.requires_grad]
        if results:
            inputs = [tensor for tensor in tensors([given, sample.kwargs]) if tensor.requires_grad]
            torch.autograd.grad(results, inputs, [torch.rand_like(result) for result in results], allow_unused=True)


@pytest.fixture(scope="module")
def calls(request: pytest.FixtureRequest) -> list[Call]:
    from torch.testing._internal.common_methods_invocations import op_db

    chance, harvest, is_full = random.Random(0), Harvest(), request.config.getoption("--full")
    operators = [it for it in op_db if torch.float64 in it.supported_dtypes("cpu") and "jiterator" not in it.name]
    for operator in operators:
        torch.manual_seed(0)
        samples = operator.sample_inputs("cpu", torch.float64, operator.supports_autograd)
        for sample in itertools.islice(samples, None if is_full else SAMPLES_OF_AN_OPINFO):
            # Some samples have no derivative.
            with contextlib.suppress(RuntimeError):
                run_sample(operator, sample, harvest)
    chosen = (own if is_full else chance.sample(own, min(len(own), CALLS_OF_AN_OP)) for own in harvest.calls.values())
    return list(itertools.chain.from_iterable(chosen))


def views(call: Call) -> bool | None:
    """Results share an input's memory, with no word of that in the schema, exactly if the row says so."""
    arguments = call.copies()
    results = [tensor for tensor in tensors(call.op(**arguments)) if tensor.numel()]
    if not results or any(result.alias_info for result in call.op._schema.returns):
        return None
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors(arguments)}
    return any(result.untyped_storage().data_ptr() in given for result in results) == (call.row.results == "Views")


def writes(call: Call) -> bool:
    """An argument changes only if the schema or the row says that it may, and in place means the first."""
    arguments = call.copies()
    call.op(**arguments)
    marked = [it.name for it in call.op._schema.arguments if it.alias_info and it.alias_info.is_write]
    changed = {name for name, value in arguments.items() if not is_same(tensors(value), tensors(call.arguments[name]))}
    return changed <= {*marked, *call.row.updates} and (not call.row.in_place or call.first in marked)


def randomness(call: Call) -> bool:
    """It draws only if it has PyTorch's tag, and all the parameters that its row names are on."""
    before = torch.default_generator.get_state()
    call.op(**call.copies())
    draws = not torch.equal(before, torch.default_generator.get_state())
    may_draw = call.row.random is not None and all(call.arguments.get(name, 0) != 0 for name in call.row.random)
    return not draws or (may_draw and torch.Tag.nondeterministic_seeded in call.op.tags)


def unread_first_argument(call: Call) -> bool | None:
    """NaNs there change nothing."""
    row = call.row
    if row.first == "Read" or row.results == "Unwritten" or not call.has_floats(call.first):
        return None
    if row.first == "Overwritten" and not row.in_place:
        return None
    call = Call(call.op, call.arguments | {"beta": 0}) if row.first == "ScaledByBeta" else call
    return is_same(call.results(), call.filled(math.nan, call.first).results())


def moving(call: Call) -> bool | None:
    """Each element of its result is 0, one of its inputs' or a number that it was given."""
    if not call.row.moves or call.arguments.get("accumulate") or call.arguments.get("reduce"):
        return None
    given = torch.cat([elements(tensors(call.arguments)), torch.tensor([0.0, *call.numbers()], dtype=torch.float64)])
    results = [result[~result.isnan()] for result in floats(call.results())]
    return all(torch.isin(result, given.to(result.dtype)).all() for result in results)


def dropping_nans(call: Call) -> bool | None:
    """A row with that flag loses a NaN."""
    if not call.row.drops_nan or not call.has_floats(call.first) or not call.values().isfinite().all():
        return None
    return not call.with_one(math.nan, call.first).values().isnan().any()


def signs(call: Call) -> bool | None:
    """An infinity does not come out with the other sign."""
    kept, is_scaled = call.row.signs, any(number < 0 for number in call.numbers())
    if kept == "MayFlip" or (kept == "KeptUnlessScaled" and is_scaled) or not call.values().isfinite().all():
        return None
    names = filter(call.has_floats, [call.first] if kept == "KeptForFirstInput" else call.arguments)
    trials = itertools.product(names, [math.inf, -math.inf])
    return not any((call.with_one(value, name).values() == -value).any() for name, value in trials)


def ceiling(call: Call) -> float | None:
    kind, divisor = variant(call.row.bound)
    inputs = [tensor for tensor in tensors(call.arguments) if tensor.numel()]
    peaks = [elements([tensor]).abs().max().item() for tensor in inputs] + [abs(it) for it in call.numbers()]
    factors, terms = [max(peak, 1) for peak in peaks], max(sum(tensor.numel() for tensor in inputs), 1)
    largest = max(factors, default=1)
    product = math.prod(factors) * (1 if torch.Tag.pointwise in call.op.tags else terms)
    if not all(map(math.isfinite, peaks)) or call.arguments.get("accumulate") or call.arguments.get("reduce"):
        return None
    if kind == "Quotient":
        least = torch.as_tensor(call.arguments[divisor], dtype=torch.float64).abs().flatten().tolist()
        return product * max(1 / min(least), 1) if least and min(least) > 0 else None
    if kind == "Dropout":
        return largest / (1 - call.arguments["p"]) if call.arguments["p"] < 1 else None
    if (kind == "Norm" and call.arguments.get("ord", 2) != 2) or (
        kind == "LinearGivenLogs" and (inputs[1:] and inputs[1].max() > 0)
    ):
        return None
    bounds = {"One": 1, "Input": largest + math.log(terms), "Quadratic": product * largest, "Norm": product * largest}
    return bounds.get(kind or "", product)


def bounds(call: Call) -> bool | None:
    """No result exceeds the row's bound, whatever the scale of the inputs."""
    if call.row.bound is None or not elements(tensors(call.arguments)).numel():
        return None
    scaled = [call.changed(lambda tensor, scale=scale: tensor * scale) for scale in (1e-6, 1, 1e6)]
    limits = [(call, most) for call in scaled if (most := ceiling(call)) is not None]
    # As in the debugger, an infinity stands for the end of its dtype's range, which a cast to f16 can pass.
    sizes = [(elements([it.nan_to_num(math.nan) for it in floats(call.results())]), most) for call, most in limits]
    return all((values.abs() <= MARGIN * most).all() for values, most in sizes) if limits else None


def floors(call: Call) -> bool | None:
    arguments, least = call.arguments, 0.0
    if call.row.floor == "Shifted" and isinstance(arguments["other"], float | int) and "alpha" not in arguments:
        least = min(elements([arguments["self"]]).tolist(), default=0) + arguments["other"] - 1e-6
    elif call.row.floor != "Zero" and not (call.row.floor == "Square" and repr(arguments["exponent"]) in ("2", "2.0")):
        return None
    return not (call.values() < least).any()


def singular_points(call: Call) -> bool | None:
    """The result is NaN outside the row's domain, infinite at its poles, finite inside, and undefined over 0."""
    kind, fields = variant(call.row.hazard)
    name = fields.get("parameter", fields.get("divisor")) if fields else ""
    if not call.has_floats(name) or not call.values().numel():
        return None

    unguarded = Call(call.op, {key: value for key, value in call.arguments.items() if key != "eps"})

    def at(value: float) -> torch.Tensor:
        return unguarded.filled(0.5).filled(value, name).values()

    if kind == "Divides":
        return not at(0).isfinite().any() and bool(at(2).isfinite().all())
    # JSON has no infinities.
    low = -math.inf if fields["low"] is None else fields["low"]
    high = math.inf if fields["high"] is None else fields["high"]
    outside = [value for value in (low - 0.25, high + 0.25) if math.isfinite(value)]
    inside = [value + 0.25 for value in PROBES if low < value + 0.25 < high]
    return (
        all(at(value).isnan().all() for value in outside)
        and all(at(pole).isinf().all() for pole in fields["poles"])
        and all(at(value).isfinite().all() for value in inside)
    )


def no_other_singular_points(call: Call) -> bool | None:
    """A pointwise op with no hazard is finite at every probe."""
    names = [name for name in call.arguments if call.has_floats(name)]
    is_regular = call.row.hazard is None and str(call.op) not in UNSTATED and all(map(math.isfinite, call.numbers()))
    if torch.Tag.pointwise not in call.op.tags or not names or not is_regular:
        return None
    probed = (call.filled(0.5).filled(value, name) for name in names for value in PROBES)
    return all(call.values().isfinite().all() for call in probed)


def saved_tensors(call: Call) -> bool | None:
    """Its derivative keeps no input or first result that the row leaves out."""
    if call.row.in_place or any(parameter.is_out for parameter in call.op._schema.arguments):
        return None
    arguments, saved = call.copies(), set()
    inputs = [
        tensor.requires_grad_() for tensor in floats(arguments[call.first] if arguments else []) if tensor.numel()
    ]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.add(tensor.data_ptr()), lambda _: None):
        results = floats(call.op(**arguments))
    if not inputs or not results or not results[0].requires_grad or not results[0].numel():
        return None
    has_input, has_result = any(tensor.data_ptr() in saved for tensor in inputs), results[0].data_ptr() in saved
    may_have_input, may_have_result = (call.row.saves in (own, "Both") for own in ("Inputs", "Result"))
    return (may_have_input or not has_input) and (may_have_result or not has_result)


def products(call: Call) -> bool | None:
    """Whatever PyTorch counts multiplications for is a product, and a plain product is linear in each factor."""
    if call.row.product not in ("Matrix", "Convolution"):
        return call.row.product is not None if call.op.overloadpacket in flop_registry else None
    scaled = (
        [call.changed(lambda tensor, scale=scale: tensor * scale, name).values() for scale in (-1, 0, 1)]
        for name in filter(call.has_floats, call.arguments)
    )
    return all(torch.allclose(down + up, 2 * middle, atol=1e-6, equal_nan=True) for down, middle, up in scaled)


def reach(call: Call, place: int, at: list[int], result: torch.Tensor) -> list[int | None] | None:
    """The coordinates of a result that may depend on one element of an input, as the row has it. None is any."""
    inputs, arguments = call.inputs(), call.arguments
    shape, rank, dims = inputs[place].shape, len(at), tree_leaves(arguments.get("dim", arguments.get("dims", [None])))
    dims = None if None in dims else {dim % rank for dim in dims or range(rank)}
    match call.row.rows:
        case "Elementwise" if rank <= result.ndim:
            own = zip(at, shape, result.shape[-rank:], strict=True)
            return [None] * (result.ndim - rank) + [it if size == whole else None for it, size, whole in own]
        case "Matrices" if rank == result.ndim and place + 2 >= len(inputs):
            return [*at[:-1], None] if place + 2 == len(inputs) else [*at[:-2], None, at[-1]]
        case "PerSample" if place == 0 and len(arguments.get("pad", [])) != 2 * rank:
            return at[:1]
        case "PerChannel" if place == 0 and result.ndim == 1:
            return at[1:2]
        case "AlongDim" if shape == result.shape:
            mixed = dims or range(rank - len(arguments.get("normalized_shape", [0])), rank)
            return [None if dim in mixed else it for dim, it in enumerate(at)]
        case "Reduced" if dims:
            return [0 if dim in dims else it for dim, it in enumerate(at) if dim not in dims or rank == result.ndim]
        case "Embedded" if place == 1:
            return list(at)
        case "Concatenated":
            before = sum(it.shape[min(dims or {0})] for it in inputs[:place] if it.ndim == rank)
            return [it + before * (dim in (dims or {0})) for dim, it in enumerate(at)]
        case "Stacked":
            along = arguments.get("dim", 0) % result.ndim
            return [*at[:along], place, *at[along:]]
        case "Picked" if place == rank == 1 and len(tree_leaves(arguments)) == 2 + (
            dims == {0} == {arguments.get("dim")}
        ):
            return at if result.ndim == inputs[0].ndim else None
    return None


def dependence(call: Call) -> bool | None:
    """A change to one element of an input changes no more of the results than the row says."""
    verdicts, before = [], call.results() if call.row.rows else []
    for place, given in enumerate(call.inputs() if before else []):
        if not given.numel() or not given.ndim:
            continue
        other, at = Call(call.op, call.copies()), [size // 3 for size in given.shape]
        other.inputs()[place][tuple(at)] = 77 if given.is_floating_point() else 0
        for old, new in zip(before, other.results(), strict=True):
            if (allowed := reach(call, place, at, old)) is not None and old.shape == new.shape:
                changed = (~torch.isclose(old, new, rtol=1e-9, atol=1e-9, equal_nan=True)).nonzero().tolist()
                verdicts += [all(it in (None, own) for it, own in zip(allowed, row, strict=False)) for row in changed]
    return all(verdicts) if verdicts else None


def activations(call: Call) -> bool | None:
    kind = call.row.activation
    if kind in (None, "SigmoidLoss") or not call.has_floats("self") or "min_val" in call.arguments:
        return None
    low, high = (call.filled(value, "self").values().double() for value in (-50, 50))
    if kind == "LogSumExp":
        return torch.allclose(high - low, torch.full_like(low, 100), atol=1)
    if kind in ("Softmax", "LogSoftmax"):
        if not call.arguments["self"].isfinite().all():
            return None
        shares = call.results()[0].double()
        sums = (shares if kind == "Softmax" else shares.exp()).sum(call.arguments["dim"])
        return torch.allclose(sums, torch.ones_like(sums), atol=0.02)
    ends = {"Rectifier": (0, 50), "Sigmoid": (0, 1), "Tanh": (-1, 1)}[kind]
    return all(((found - end).abs() < 1e-6).all() for found, end in zip((low, high), ends, strict=True))


def accepted_values(call: Call) -> bool | None:
    def refuses(value: float, name: str) -> bool:
        try:
            call.with_one(value, name).results()
        except RuntimeError:
            return True
        return False

    verdicts = [
        refuses(end + beyond, it["parameter"]) and not refuses(end - beyond, it["parameter"])
        for it in call.row.accepts
        if call.has_floats(it["parameter"]) and call.arguments[it["parameter"]].numel() > 1
        if it["parameter"] != "self" or not call.op._schema.is_mutable
        for end, beyond in [(it["low"], -0.25), (it["high"], 0.25)]
        if end is not None
    ]
    return all(verdicts) if verdicts else None


def domain(low: float, poles: list[float]) -> dict[str, Any]:
    return {"Domain": {"parameter": "self", "low": low, "high": None, "poles": poles}}


Check = Callable[[Call], bool | None]
# Each check, with an op and a wrong entry for its row.
CHECKS: dict[Check, tuple[str, dict[str, Any]]] = {
    views: ("aten._unsafe_view.default", {"results": "Computed"}),
    writes: ("aten.native_batch_norm.default", {"updates": []}),
    randomness: ("aten.bernoulli.default", {"random": None}),
    unread_first_argument: ("aten.neg.default", {"first": "ShapeOnly"}),
    moving: ("aten.neg.default", {"moves": True}),
    dropping_nans: ("aten.neg.default", {"drops_nan": True}),
    signs: ("aten.neg.default", {"signs": "Kept"}),
    bounds: ("aten.mm.default", {"bound": "Input"}),
    floors: ("aten.tanh.default", {"floor": "Zero"}),
    singular_points: ("aten.log1p.default", {"hazard": domain(0, [0])}),
    no_other_singular_points: ("aten.erfinv.default", {"hazard": None}),
    saved_tensors: ("aten.exp.default", {"saves": "Inputs"}),
    products: ("aten.mm.default", {"product": None}),
    activations: ("aten.tanh.default", {"activation": "Sigmoid"}),
    accepted_values: ("aten.bernoulli.default", {"accepts": [{"parameter": "self", "low": 0, "high": 0.5}]}),
    dependence: ("aten.cumsum.default", {"rows": "Elementwise"}),
}
for_each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
pytestmark = pytest.mark.filterwarnings("ignore")


def refuted(check: Check, calls: list[Call]) -> set[str]:
    verdicts = [(str(call.op), holds) for call in calls if (holds := check(call)) is not None]
    assert verdicts
    return {name for name, holds in verdicts if not holds}


@for_each_check
def test_the_rows_say_what_the_ops_do(calls: list[Call], check: Check) -> None:
    assert refuted(check, calls) == set()


@for_each_check
def test_a_wrong_row_is_caught(calls: list[Call], check: Check, monkeypatch: pytest.MonkeyPatch) -> None:
    name, wrong = CHECKS[check]
    for column, value in wrong.items():
        monkeypatch.setattr(row_of(name), column, value)
    assert refuted(check, [call for call in calls if str(call.op) == name]) == {name}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the table has ops that older releases lack")
def test_the_rows_name_real_ops_and_parameters() -> None:
    parameters = collections.defaultdict(set)
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            parameters[schema.name.removeprefix("aten::").strip("_")].update(it.name for it in schema.arguments)
    rows = {name: row for name in op_rows() if not (row := row_of(f"aten.{name}.default")).custom}
    # Those are for one overload of `add`, and for FSDP's ops.
    assert rows.keys() - parameters.keys() == {"add_tensors", "copy_shards", "copy_shards_in"}
    for name, row in rows.items():
        hazard, indexing = variant(row.hazard)[1] or {}, row.indexing or {}
        named = [hazard.get(key) for key in ("parameter", "numerator", "divisor")]
        named += [indexing.get("positions"), indexing.get("table"), variant(row.bound)[1], row.generator, *row.updates]
        assert {*filter(None, named), *(row.random or [])} <= parameters[name], name

"""What a Python frame is to a trace."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from gradtape import _keras
from gradtape._lines import Frame, describe_line

_MARKS = {
    ("torch.optim.optimizer", "wrapper"): "optimizer",
    ("torch.nn.modules.module", "_wrapped_call_impl"): "plumbing",
    ("torch.nn.modules.module", "_call_impl"): "plumbing",
    ("torch.autograd.graph", "_engine_run_backward"): "plumbing",
    ("torch.amp.grad_scaler", None): "scaler",
    ("torch.distributed.fsdp.sharded_grad_scaler", None): "scaler",
    ("torch.utils.checkpoint", None): "checkpoint",
    ("keras.src.optimizers.base_optimizer", "apply"): "optimizer",
    ("keras.src.layers.layer", "__call__"): "layer",
    ("keras.src.optimizers.loss_scale_optimizer", None): "scaler",
    ("gradtape._keras", None): "plumbing",
    ("gradtape._torch._keras_optimizers", None): "plumbing",
    ("gradtape._torch._optimizers", "closure_of_the_program"): "closure",
    ("gradtape._torch._hooks", None): "plumbing",
    ("gradtape._torch._optimizers", None): "plumbing",
    ("gradtape._torch._samples", None): "plumbing",
    ("gradtape._torch._dispatch_keys", None): "plumbing",
    ("gradtape._endings", None): "plumbing",
    ("gradtape._torch._recheck", None): "plumbing",
    ("gradtape._torch._compiled._calls", "_in_an_optimizer"): "compiled optimizer",
    ("gradtape._torch._compiled._calls", None): "plumbing",
    ("gradtape._torch._compiled._compiler", None): "plumbing",
    ("gradtape._torch._compiled._region", None): "plumbing",
    ("gradtape._torch._compiled._capture", None): "plumbing",
    ("gradtape._torch._compiled._cuda_graphs", None): "plumbing",
}


def _is_infinity(name: object) -> bool:
    return isinstance(name, str) and name.lstrip("+-").lower() == "inf"


@lru_cache(maxsize=256)
def _lines_listing_infinity(code: CodeType) -> set[int | None]:
    """As in `torch.tensor([0.0, -math.inf])`, whose infinity is meant."""
    if not any(map(_is_infinity, code.co_names + code.co_consts)):
        return set()
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    instructions = list(dis.get_instructions(code))
    lists = {lines.get(it.offset) for it in instructions if it.opname == "BUILD_LIST"}
    return lists & {lines.get(it.offset) for it in instructions if _is_infinity(it.argval)}


def forget_code() -> None:
    """Code that Dynamo made must not outlive Dynamo, which has a callback for its end."""
    _lines_listing_infinity.cache_clear()


def _mark(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__"))
    if _keras.is_plumbing(frame.f_code.co_filename):
        return "plumbing"
    return _MARKS.get((module, frame.f_code.co_name)) or _MARKS.get((module, None), "")


def is_plumbing(frame: FrameType) -> bool:
    return _mark(frame) == "plumbing"


def describe(frame: FrameType, line: int | None) -> Frame:
    function, line = frame.f_code.co_name, max(line or 0, 0)
    mark = _mark(frame) or ("infinity" if line in _lines_listing_infinity(frame.f_code) else "")
    return describe_line(frame.f_code.co_filename, line, function, frame.f_globals)._replace(mark=mark)

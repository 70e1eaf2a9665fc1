"""What the program's optimizers hold, when they step, and where gradients are cleared."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradtape._torch import _tensors
from gradtape._torch._patching import Function, hide_from_compiler, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session


def _mark_closure(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure runs inside `step`, yet its ops are forward ones."""
    if is_compiling():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return None

    @functools.wraps(closure)
    def closure_of_the_program(*args: Any, **kwargs: Any) -> Any:
        return closure(*args, **kwargs)

    if len(args) > 1:
        return (args[0], closure_of_the_program, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_of_the_program}


def _rate(group: dict[str, Any]) -> float | None:
    """Reading one on a GPU would wait for the device."""
    rate: Any = group.get("lr")
    is_at_hand = isinstance(rate, int | float) or (torch.is_tensor(rate) and rate.is_cpu and rate.numel() == 1)
    return float(rate) if is_at_hand else None


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])


@dataclass
class _Known:
    holder: int | None
    """Its number among the optimizers that were made."""
    stepper: int | None = None
    """Its number among those that have stepped."""
    labelled: tuple[int, int] | None = None
    """The identity and the size of its state when that was last named."""


class Optimizers:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._known = WeakIdKeyDictionary()
        self._passes = 0

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(wrapped(Optimizer, "__init__", self._watch_making))
        for owner in (Optimizer, torch.nn.Module):
            undo.enter_context(wrapped(owner, "zero_grad", self._watch_clearing))
        # These never call back into the program.
        for function in (_mark_closure, Optimizers._after_step, Optimizers.backward_ends):
            hide_from_compiler(function, and_its_calls=True)
        undo.enter_context(register_optimizer_step_pre_hook(_mark_closure))
        undo.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _watch_making(self, original: Function) -> Function:
        def make(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_compiling():
                with self._session.shielded():
                    self._known[optimizer] = _Known(self._session.recorder.optimizer_made(True))
                    self._passes = 0

        return make

    def _watch_clearing(self, original: Function) -> Function:
        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self._session.recorder.will_clear_gradients()
            return original(*args, **kwargs)

        return zero_grad

    def backward_ends(self) -> None:
        """Groups are added and parameters frozen as a run goes on, so they are read again after 1, 2, 4... passes."""
        self._passes += 1
        if self._passes.bit_count() == 1:
            with self._session.shielded(), _tensors.own_work():
                for optimizer, known in list(self._known.items()):
                    self._tell_parameters(optimizer, known)

    def _tell_parameters(self, optimizer: Optimizer, known: _Known) -> None:
        held = [
            (inner, _rate(group))
            for group in _groups(optimizer)
            for parameter in group.get("params", ())
            if torch.is_tensor(parameter) and parameter.requires_grad
            for inner in _tensors.inner_tensors(parameter)
        ]
        if known.holder is not None:
            self._session.recorder.optimizer_holds(known.holder, held)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_compiling():
            return
        # The hooks nest when a step calls another, and only the outermost counts.
        step = sys._getframe(1)
        frame = step.f_back
        while frame is not None and frame.f_code is not step.f_code:
            frame = frame.f_back
        if capture := self._session.cuda_graphs.capture:
            capture.after_each_replay.append(functools.partial(self._stepped, optimizer, frame is None))
        else:
            self._stepped(optimizer, frame is None)

    def _stepped(self, optimizer: Optimizer, is_outermost: bool) -> None:
        with self._session.shielded(), _tensors.own_work():
            recorder, known = self._session.recorder, self._known.get(optimizer)
            if known is None or known.holder is None:
                known = self._known[optimizer] = known or _Known(None)
                known.holder = recorder.optimizer_made(False)
                self._tell_parameters(optimizer, known)
            if known.holder is not None:
                rates = (rate for group in _groups(optimizer) if (rate := _rate(group)) is not None)
                recorder.holder_stepped(known.holder, max(rates, default=None))
            if is_outermost:
                self._record_update(optimizer, known)
        if is_outermost:
            self._session.calls.release()

    def _record_update(self, optimizer: Optimizer, known: _Known) -> None:
        # A fused optimizer is told of the scaler's verdict, and may then step without changing anything.
        skipped = getattr(optimizer, "found_inf", None)
        recorder, states = self._session.recorder, getattr(optimizer, "state", {})
        if known.stepper is None:
            first, earlier = next(iter(states.values()), None), 0
            # Both may be on a GPU, and reading them would end a capture.
            if isinstance(first, dict) and not _tensors.is_capturing():
                earlier = max(int(first.get("step", 1)) - (not skipped), 0)
            known.stepper = recorder.new_optimizer(type(optimizer).__name__, earlier)
        tensors = []
        if known.labelled != (id(states), len(states)):
            known.labelled = id(states), len(states)
            for parameter, state in states.items():
                if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
                    name = (self._session.naming.name_parameter(parameter) or [""])[0] or "a parameter"
                    for key, value in state.items():
                        tensors += [
                            (it, f"{key} of {name}") for it in _tensors.inner_tensors(value) if torch.is_tensor(it)
                        ]
        recorder.optimizer_stepped(known.stepper, tensors, skipped)

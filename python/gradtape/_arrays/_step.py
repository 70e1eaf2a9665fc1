"""The step that is under way: its calls, its backward pass, and the update that ends it."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtape import _keras
from gradtape._arrays._array import BUFFER, OPTIMIZER_STATE, PARAMETER, Array
from gradtape._arrays._call import Call, Region
from gradtape._arrays._gradients import gradient_norm
from gradtape._arrays._graph import BACKWARD
from gradtape._arrays._memory import is_finite, is_float
from gradtape._arrays._ops import UNLIMITED, Budget
from gradtape._arrays._value import Value
from gradtape._native import ArrayRecorder, ArrayView

_MOST_CALLS, _MOST_HELD_BYTES = 1 << 14, 1 << 30
"""Beyond these the earliest calls of a step can no longer be run again."""
_ROUTINE_SECONDS, _ROUTINE_BYTES, _ROUTINE_SHARE_OF_RUN = 10.0, 512 << 20, 0.02
"""For running again what has not gone wrong: the first step, and one now and then for its layers."""
_SKIPS_UNEXPLAINED = 3
"""A loss scaler skips as many in a row whenever it starts, and to explain one takes a run op by op."""


class Update(NamedTuple):
    """An output that may take an input's place."""

    old: Array
    new: Array
    name: str
    """For where Keras has none."""


class Backward(NamedTuple):
    """What a call has shown of its backward pass."""

    loss: Array | None = None
    gradients: Sequence[Update] = ()
    """Each after its parameter. Its norm may stand in for it."""
    losses: Sequence[float] = ()
    """If it made several steps, or gave no array of its loss."""
    failing: int = 0
    """Which of those steps its op is put in."""


def role_of(update: Update) -> str | None:
    old, new, _ = update
    if not is_float(old.memory.dtype):
        return None
    if new.is_of_gradients:
        is_parameter = old.variable.is_trainable if old.variable else old.is_differentiated
        return PARAMETER if is_parameter else OPTIMIZER_STATE
    # A lone number is a metric or a best score, for which a NaN or an Inf may be right.
    return BUFFER if math.prod(old.memory.shape) > 1 else None


def _change_in(updates: Sequence[Update], *endings: str) -> tuple[float, float] | None:
    own = (
        it for it in updates if it.old.variable and it.old.variable.path.endswith(endings) and not it.old.memory.shape
    )
    return next(((it.old.number(), it.new.number()) for it in own), None)


def _loss_by_keras(updates: Sequence[Update]) -> float | None:
    total, count = _change_in(updates, _keras.LOSS_TOTAL), _change_in(updates, _keras.LOSS_COUNT)
    return (total[1] - total[0]) / (count[1] - count[0]) if total and count and count[1] > count[0] else None


class _Pending(NamedTuple):
    region: Region
    updates: list[tuple[Update, str]]
    pins: list[object]
    is_skipped: bool
    later_losses: Sequence[float]


class Step:
    def __init__(self, recorder: ArrayRecorder, assignment: str) -> None:
        """`assignment` names the op that puts new arrays in the place of the state."""
        self._recorder, self._assignment = recorder, assignment
        self._calls: list[Call] = []
        self._gradients: list[Array] = []
        """They last just as long as the step. To free one sooner or later would say that an update was given up."""
        self._held_bytes = 0
        self._pending: _Pending | None = None
        self._optimizer: int | None = None
        self._has_trained = self._has_gradients = self._is_in_backward = False
        self._loss: Array | None = None
        self._bad_gradient: Value | None = None
        self._skips = 0
        self._began, self._routine_seconds = time.monotonic(), 0.0

    def label(self, array: Array, role: str, name: str) -> None:
        if array.role is None and array.view is not None:
            array.role = role
            self._recorder.label(array.view, role, array.variable.path if array.variable else name)

    def will_call(self, call: Call) -> None:
        """Ends what this call shows to be over, after `will_read`."""
        region, given = call.region, set(call.inputs)
        if region.caller.phase == BACKWARD:
            return self.backward_begins(region.site("gradtape.backward"), [self._loss] if self._loss else [])
        self.backward_ends()
        differentiates = region.graph.has_backward or call.is_differentiated
        reads_gradients = any(array.is_of_gradients for array in given)
        if differentiates and self._has_gradients:
            self.forward_begins(id(region), is_updated=reads_gradients)
            for array in call.inputs if reads_gradients else ():
                if array.is_of_gradients:
                    array.is_of_gradients = False
                    self.label(array, PARAMETER, "")
        elif call.is_of_program and not (reads_gradients and self._has_gradients) and not call.is_differentiated:
            self._recorder.model_called(id(region))
            if not self._has_gradients and any(earlier.region is region for earlier in self._calls):
                self._release()
            elif self._pending is not None:
                # An update that is never taken must not have each call of an evaluation keep its copy of the weights.
                self._calls = [earlier for earlier in self._calls if earlier.region is not region]
        for at, array in enumerate(call.inputs):
            array.is_differentiated |= call.is_differentiated or region.graph.is_differentiated(at)
            if array.variable and array.variable.is_trainable:
                self.label(array, PARAMETER, "")

    def forward_begins(self, model: int, *, is_updated: bool) -> None:
        self._recorder.model_called(model)
        self._has_gradients = False
        if is_updated:
            self._release()

    def backward_begins(self, site: int, losses: Sequence[Array]) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            self._recorder.backward_begins(site, [loss.view for loss in losses if loss.view is not None])

    def backward_ends(self, gradients: Sequence[Update] = ()) -> None:
        if self._is_in_backward:
            for parameter, gradient, _ in gradients:
                if gradient.view is not None and parameter.view is not None:
                    self._recorder.gradient(parameter.view, gradient.view)
                    self._gradients.append(gradient)
            self._recorder.backward_ends()
            self._is_in_backward, self._has_gradients, self._loss = False, True, None
            self.look_closely()
            self._has_trained = True

    def _plain_steps(self, region: Region, losses: Sequence[float]) -> None:
        for loss in losses:
            self._recorder.backward_begins(region.site("gradtape.backward"), [])
            self._recorder.loss_is(loss, None)
            self._recorder.backward_ends()
            self.stepped()

    def called(
        self, call: Call, outputs: Sequence[Array | None], updates: Sequence[Update], backward: Backward
    ) -> None:
        region, graph = call.region, call.region.graph
        given = sum(1 << at for at, array in enumerate(call.inputs) if array.is_of_gradients)
        for at, array in enumerate(outputs):
            if array is not None:
                array.is_of_gradients = region.caller.phase == BACKWARD or graph.is_of_gradients(at, given)
                if call.is_differentiated and not array.memory.shape and is_float(array.memory.dtype):
                    self._loss = array if region.caller.phase != BACKWARD else self._loss
        roles = [(update, role) for update in updates if (role := role_of(update))]
        for old, new, _ in updates:
            new.variable = old.variable
        for update, role in roles:
            if role == PARAMETER:
                self.label(update.old, role, update.name)
        for parameter, _, name in backward.gradients:
            self.label(parameter, PARAMETER, name)
        self._plain_steps(region, backward.losses[: backward.failing])
        call.record(self._recorder, outputs)
        self._hold(call)
        scale, loss = _change_in(updates, *_keras.LOSS_SCALES), None
        if graph.has_backward:
            self.backward_begins(region.site("gradtape.backward"), [backward.loss] if backward.loss else [])
            loss = backward.losses[backward.failing] if backward.losses else None
            loss = loss if loss is not None or backward.loss else _loss_by_keras(updates)
            self._recorder.loss_is(loss, scale[0] if scale else None)
            if not backward.gradients:
                parameters = [update.new for update, role in roles if role == PARAMETER]
                moments = [update.new for update, role in roles if role == OPTIMIZER_STATE]
                if (norm := gradient_norm(call, outputs, parameters, moments)) is not None:
                    self._recorder.gradient_norm_is(norm)
            self.backward_ends(backward.gradients)
        if any(role == PARAMETER for _, role in roles):
            is_skipped = scale[1] < scale[0] if scale else self._is_left_out(backward.loss, roles)
            self._skips = self._skips + 1 if is_skipped else 0
            pins = [array.memory.pin() for update, _ in roles for array in (update.old, update.new)]
            self._pending = _Pending(region, roles, pins, is_skipped, backward.losses[backward.failing + 1 :])
        elif call.is_of_program and not graph.has_backward and not call.is_differentiated:
            # Keras may hand out its loss inside a variant, where only this sum shows it.
            state = {
                it.new for it in updates if it.new.variable and not it.new.variable.path.endswith(_keras.LOSS_TOTAL)
            }
            for array in outputs:
                if array is not None and array.view is not None and array not in state and not array.is_of_gradients:
                    self._recorder.leaves(array.view, region.site("gradtape.exit"))
        self.look_closely(is_due=self._pending is not None and self._skips > _SKIPS_UNEXPLAINED)

    @staticmethod
    def _is_left_out(loss: Array | None, roles: Sequence[tuple[Update, str]]) -> bool:
        """As by `optax.apply_if_finite`."""
        if loss is None or math.isfinite(loss.number()):
            return False
        parameters = ((it.old.memory.on_host(), it.new.memory.on_host()) for it, role in roles if role == PARAMETER)
        return all(np.array_equal(old, new) for old, new in parameters)

    def failed(self, call: Call, message: str) -> None:
        call.record(self._recorder, [], message)
        self._hold(call)
        self._recorder.keep_for_error()
        self.look_closely(is_due=True)

    def _hold(self, call: Call) -> None:
        self._calls.append(call)
        self._held_bytes += sum(array.memory.bytes for array in call.inputs if array.role is None)
        if len(self._calls) > _MOST_CALLS or (self._held_bytes > _MOST_HELD_BYTES and len(self._calls) > 1):
            self._calls, self._held_bytes = [call], 0

    def _release(self) -> None:
        for gradient in self._gradients:
            gradient.forget()
        self._calls, self._held_bytes, self._bad_gradient, self._gradients = [], 0, None, []

    def look_closely(self, *, is_due: bool = False) -> None:
        """Runs the step's calls again, if the recording wants that."""
        is_wanted, is_kept = self._recorder.wants_regions()
        if not (is_wanted or is_due):
            return
        calls, now = [call for call in self._calls if not call.has_run_again], time.monotonic()
        is_due |= (is_kept and self._has_trained) or any(
            it.recorded and self._recorder.is_suspect(it.recorded) for it in calls
        )
        if not is_due and self._routine_seconds > _ROUTINE_SHARE_OF_RUN * (now - self._began):
            return
        for call in calls:
            bad = call.run_again(
                self._recorder, UNLIMITED if is_due else Budget(now + _ROUTINE_SECONDS, _ROUTINE_BYTES)
            )
            self._bad_gradient = self._bad_gradient or bad
        self._routine_seconds += 0 if is_due else time.monotonic() - now

    def will_read(self, given: set[Array], *, is_new_step: bool) -> None:
        """The update that waits has been taken once its new parameters are used without the old."""
        if self._pending is None:
            return
        parameters = [update for update, role in self._pending.updates if role == PARAMETER]
        if any(new in given and old not in given for old, new, _ in parameters):
            self.apply_update(given)
        elif is_new_step and any(old in given for old, _, _ in parameters):
            bad = (new for _, new, _ in parameters if not is_finite(new.memory.on_host()))
            if (first := next(bad, None)) is not None:
                self._recorder.update_is_checked(True, first.view)
                self.stepped()
            self._pending = None

    def apply_update(self, given: set[Array] | None = None) -> None:
        """A buffer that is not `given` may be a mere result with the shape of an input."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        self._recorder.update_is_checked(pending.is_skipped, self._bad_gradient.view() if self._bad_gradient else None)
        is_sure = [
            role != BUFFER or it.old.role or it.old.variable or it.new in (given or ()) for it, role in pending.updates
        ]
        self.assign(
            pending.region.site_of_assignment(self._assignment),
            [update for update, is_it in zip(pending.updates, is_sure, strict=True) if is_it],
        )
        self.stepped()
        self._plain_steps(pending.region, pending.later_losses)

    def assign(self, site: int, updates: Sequence[tuple[Update, str]]) -> None:
        targets: list[ArrayView] = []
        sources: list[ArrayView] = []
        for (old, new, name), role in updates:
            self.label(old, role, name)
            if old.view is not None and new.view is not None:
                targets.append(old.view)
                sources.append(new.view)
        self._recorder.assign(site, targets, sources)
        for (old, new, _), _ in updates:
            new.take_place_of(old)

    def stepped(self) -> None:
        if self._optimizer is None:
            self._optimizer = self._recorder.new_optimizer("optimizer")
        self._recorder.optimizer_stepped(self._optimizer)
        self._has_gradients = False
        self._release()

    def close(self) -> None:
        self.backward_ends()
        self.apply_update()

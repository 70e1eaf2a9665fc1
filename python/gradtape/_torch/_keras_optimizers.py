"""The steps of Keras's optimizers, which are none of PyTorch's, and the updates that its loss scaler skips."""

import contextlib
import functools
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gradtape._imports import when_imported
from gradtape._torch import _tensors
from gradtape._torch._patching import Function, wrapped

if TYPE_CHECKING:
    from gradtape._torch._session import Session


class KerasOptimizers:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._numbers = weakref.WeakKeyDictionary[Any, int]()

    def install(self, undo: contextlib.ExitStack) -> None:
        when_imported("keras", functools.partial(self._patch, undo.enter_context(contextlib.ExitStack())), undo)

    def _patch(self, undo: contextlib.ExitStack, keras: ModuleType) -> None:
        """With a Keras that has moved these, its updates count as written by hand."""
        with contextlib.suppress(AttributeError, KeyError):
            if keras.config.backend() == "torch":
                base = next(kind for kind in keras.Optimizer.__mro__ if "apply" in vars(kind))
                undo.enter_context(wrapped(base, "apply", self._watch_update))
                undo.enter_context(wrapped(keras.optimizers.LossScaleOptimizer, "check_finite", self._watch_check))

    def _stepped(self, optimizer: Any) -> None:
        recorder = self._session.recorder
        if optimizer not in self._numbers:
            self._numbers[optimizer] = recorder.new_optimizer(type(optimizer).__name__, 0)
        recorder.optimizer_stepped(self._numbers[optimizer], [], None)

    def _watch_update(self, original: Function) -> Function:
        def apply(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            with self._session.shielded(), _tensors.own_work():
                self._stepped(optimizer)
            return result

        return apply

    def _watch_check(self, original: Function) -> Function:
        def check_finite(scaler: Any, gradients: Any) -> Any:
            is_finite = original(scaler, gradients)
            # Keras itself waits for the verdict next.
            with self._session.shielded(), _tensors.own_work():
                bad = None if is_finite else next(it for it in gradients if it is not None and not it.isfinite().all())
                self._session.recorder.update_is_checked(bad)
                if bad is not None:
                    self._stepped(scaler.inner_optimizer)
            return is_finite

        return check_finite

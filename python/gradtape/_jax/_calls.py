"""Every computation of JAX is a call of a jaxpr, a lone op too. All pass one function, once its fast path is off."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import pjit

from gradtape import _keras
from gradtape._arrays import _call
from gradtape._arrays._array import Array
from gradtape._arrays._call import Region
from gradtape._arrays._graph import BACKWARD, FORWARD, OPTIMIZER, Node
from gradtape._arrays._memory import Memory, is_finite
from gradtape._arrays._ops import Ops
from gradtape._arrays._recorder import Failure, Open, is_out_of_memory
from gradtape._arrays._step import Backward, Update
from gradtape._arrays._value import Value
from gradtape._jax import _interpreter, _nnx, _places, _waiting
from gradtape._jax._memory import JaxMemory, has_room_for, squares
from gradtape._jax._program import Program
from gradtape._jax._spares import Spares
from gradtape._options import as_text
from gradtape._patching import Function, wrapped

if TYPE_CHECKING:
    from gradtape._jax._session import Session


class Call(_call.Call):
    def __init__(self, region: Region, inputs: Sequence[Array], program: Program, compiled: Function) -> None:
        super().__init__(region, inputs)
        self.program, self._compiled = program, compiled

    def run(self, ops: Ops, inputs: list[Value]) -> list[Value]:
        return _interpreter.run(ops, self.program.block, inputs)

    def squares(self, arrays: list[Any], factors: list[float], constant: float) -> tuple[float, float]:
        return tuple(squares(arrays, np.array([*factors, constant])).tolist())

    def recurs(self) -> bool | None:
        if self.program.has_effects:
            return None
        # Copies, since the call may donate them.
        memories = (array.memory for array in self.inputs)
        copies = [
            jax.device_put(it.on_host().copy(), it.sharding) if isinstance(it, JaxMemory) else it.on_host()
            for it in memories
        ]
        return not all(is_finite(it) for it in self._compiled(*copies)[0])


class Calls:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._interrupt = _waiting.Interrupt()
        self._spares = Spares()
        self._programs = weakref.WeakKeyDictionary[Any, tuple[Program, dict[Any, Region]]]()

    @staticmethod
    def _array_of(opened: Open, value: Any, kind: Any) -> Array:
        if not isinstance(value, jax.Array):
            # The program may change a NumPy array.
            return Array(opened.native, Memory.of(np.array(value, kind.dtype, order="C")))
        array = opened.arrays.get(value) or opened.arrays.add(value, Array(opened.native, JaxMemory(value)))
        array.variable = array.variable or _keras.variable_of(value)
        return array

    def _prepare(self, args: Sequence[Any], params: dict[str, Any], compiled: Function) -> Call | None:
        jaxpr, place = params["jaxpr"], _places.here()
        if not all(
            hasattr(kind, "dtype") and not hasattr(kind, "inner_aval") for kind in (*jaxpr.in_avals, *jaxpr.out_avals)
        ):
            self._session.notice("A function that takes a mutable array or a token is not recorded.")
            return None
        if (known := self._programs.get(jaxpr)) is None:
            known = self._programs[jaxpr] = Program(jaxpr), {}
        program, regions = known
        trains = program.graph.has_backward or place.is_differentiated
        if (opened := self._session.recording(trains=trains, is_of_program=program.is_of_program)) is None:
            return None
        inputs = [self._array_of(opened, value, kind) for value, kind in zip(args, jaxpr.in_avals, strict=True)]
        ports = zip(inputs, program.graph.inputs, strict=True)
        if any(array.variable is None and _nnx.NUMBERED in port.path for array, port in ports):
            variables = _nnx.variables_in_call()
            for array, value in zip(inputs, args, strict=True):
                array.variable = array.variable or variables.get(id(value))
        opened.step.will_read(set(inputs), is_new_step=program.graph.has_backward)
        updates = not trains and any(array.is_of_gradients for array in inputs)
        phase = BACKWARD if place.is_transposed else OPTIMIZER if updates else FORWARD
        if (region := regions.get((place, phase))) is None:
            caller = Node(
                "jax.jit" if program.is_of_program else f"jax.{params['name'].strip('_')}",
                [],
                place.frames(),
                place.path,
                phase,
            )
            region = regions[place, phase] = Region(opened.native, program.graph, caller, program.closed)
            if program.closed:
                self._session.notice(f"gradtape cannot see inside {params['name']}, since {program.closed}.")
        call = Call(region, inputs, program, compiled)
        call.is_of_program, call.is_differentiated = program.is_of_program, place.is_differentiated
        opened.step.will_call(call)
        donated = {
            it.memory: value for it, value, is_it in zip(inputs, args, params["donated_invars"], strict=True) if is_it
        }
        self._preserve({memory: value for memory, value in donated.items() if isinstance(memory, JaxMemory)})
        return call

    def _preserve(self, donated: dict[JaxMemory, Any]) -> None:
        on_device = any(memory.device for memory in donated) and has_room_for(
            list(donated), next(iter(donated.values()))
        )
        for memory in donated:
            memory.preserve(self._spares, on_device=on_device)
        if donated:
            self._spares.free()

    def _failed(self, opened: Open, call: Call, error: Exception) -> None:
        if is_out_of_memory(message := as_text(str(error))):
            # XLA asks for all of a call's temporaries at once, and says nothing of what they are.
            call.record_refusal(opened.native, None, message)
        else:
            opened.step.failed(call, message)
        self._session.recorder.failure = Failure(call.recorded, message)

    def _finish(self, opened: Open, call: Call, results: Sequence[Any]) -> None:
        outputs = [
            None if opened.arrays.get(it) else opened.arrays.add(it, Array(opened.native, JaxMemory(it)))
            for it in results
        ]
        for array in outputs:
            if array is not None and isinstance(array.memory, JaxMemory):
                array.memory.will_be_measured()
        program, inputs = call.program, call.inputs
        updates, backward = [], Backward()
        if call.is_of_program and not call.is_differentiated:
            given = sum(1 << at for at, array in enumerate(inputs) if array.is_of_gradients)
            names = (".".join(port.path) for port in program.graph.inputs)
            named = list(zip(inputs, names, strict=True))
            updates = [
                Update(named[old][0], new, named[old][1]) for old, at in program.updates(given) if (new := outputs[at])
            ]
            gradients = [
                Update(named[old][0], new, named[old][1]) for old, at in program.gradients if (new := outputs[at])
            ]
            backward = Backward(None if program.loss is None else outputs[program.loss], gradients)
        opened.step.called(call, outputs, updates, backward)

    def _watch(self, original: Function) -> Function:
        def execute(*args: Any, **params: Any) -> Any:
            session, call = self._session, None
            if session.is_watching() and not _waiting.is_in_callback():
                self._interrupt.raise_if_put_off()
                with session.own_work():
                    call = self._prepare(args, params, lambda *copies: original(*copies, **params))
            if call is None:
                return original(*args, **params)
            try:
                result = original(*args, **params)
            except jax.errors.JaxRuntimeError as error:
                self._after(call, error, [])
                raise
            self._after(call, _waiting.wait(result[0], self._interrupt), result[0])
            return result

        return execute

    def _after(self, call: Call, error: Exception | None, results: Sequence[Any]) -> None:
        with self._session.own_work():
            if (opened := self._session.recorder.opened) is not None:
                self._finish(opened, call, results) if error is None else self._failed(opened, call, error)
                self._session.hear_news()
        self._interrupt.send_soon()

    def _watch_unseen(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._session.notice("A function that was compiled ahead of time, by lower().compile(), is not recorded.")
            return original(*args, **kwargs)

        return call

    def install(self, undo: contextlib.ExitStack) -> None:
        def only_for_own(original: Function) -> Function:
            return lambda *args, **kwargs: None if self._session.is_watching() else original(*args, **kwargs)

        undo.enter_context(wrapped(pjit, "_pjit_call_impl_python", self._watch))
        undo.enter_context(wrapped(pjit, "_get_fastpath_data", only_for_own))
        undo.enter_context(wrapped(jax.stages.Compiled, "__call__", self._watch_unseen))
        for cache in (pjit._cpp_pjit_cache_fun_only, pjit._cpp_pjit_cache_explicit_attributes):
            cache.clear()
        undo.callback(self._programs.clear)
        undo.callback(self._spares.close)

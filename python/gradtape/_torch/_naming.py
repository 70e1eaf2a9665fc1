"""Names for modules and their tensors, as `named_modules` of the outermost module gives them."""

import gc
import time
import weakref
from types import FrameType
from typing import Any, cast

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from gradtape import _keras
from gradtape._lines import Frame
from gradtape._torch._tensors import inner_tensors

MODULE_CALL_CODE = nn.Module._wrapped_call_impl.__code__

Member = tuple[weakref.ref[nn.Module], str, str]
"""A module, one of its attributes, and that attribute's full name."""

# Finding a module's parents means looking at every object, so a program that keeps making models gets few searches.
_SEARCH_SECONDS = 1.0
_SEARCH_SHARE_OF_RUN = 0.01


def _without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def _is_member(parameter: torch.Tensor, member: Member | None) -> bool:
    return member is not None and (module := member[0]()) is not None and module._parameters.get(member[1]) is parameter


class Naming:
    def __init__(self) -> None:
        self._paths = WeakIdKeyDictionary()
        # By id, with the module and attribute that vouch for it. swap_tensors refuses a tensor with a weak reference.
        self._parameters: dict[int, Member] = {}
        # FSDP puts a whole parameter in the place of a sharded one while its module runs.
        self._sharded: dict[str, Member] = {}
        self._places_of_strays: set[object] = set()
        self._started = time.monotonic()
        self._searched_seconds = 0.0

    def _outermost(self, module: nn.Module) -> nn.Module:
        """A program may call `model.encoder` and never `model`."""
        began = time.monotonic()
        affordable = self._searched_seconds < _SEARCH_SECONDS + _SEARCH_SHARE_OF_RUN * (began - self._started)
        if not affordable or not (module._modules or module._parameters or module._buffers):
            return module
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
        modules = [found for found in objects if type(found) in kinds]
        parents = {id(child): parent for parent in modules for child in vars(parent).get("_modules", {}).values()}
        while id(module) in parents:
            module = parents.pop(id(module))
        self._searched_seconds += time.monotonic() - began
        return module

    def adopt(self, called: nn.Module) -> tuple[bool, list[tuple[torch.Tensor, bool, str]]]:
        """Names all around a module that the program called directly.

        Returns whether any module got a new name, and each tensor with whether it is a parameter, and its name.
        """
        if _keras.is_layer(called):
            variables = (it for it in cast(Any, called).variables if it.trainable or it.shape)
            return False, [(it.value, it.trainable, it.path) for it in variables]
        top = called if called in self._paths else self._outermost(called)
        renamed, members = False, []
        for path, module in top.named_modules(prefix=self._paths.get(top, "")):
            path = _without_wrappers(path)
            renamed |= self._paths.get(module, path) != path
            self._paths[module] = path
            for attribute, tensor in (module._parameters | module._buffers).items():
                if tensor is not None:
                    members.append((module, attribute, tensor, self.name_member(module, attribute)))
        tensors = []
        # A tied weight keeps the first of its names, so that one goes last.
        for module, attribute, tensor, name in reversed(members):
            tensors += [(inner, attribute in module._parameters, name) for inner in inner_tensors(tensor)]
            self._parameters[id(tensor)] = weakref.ref(module), attribute, name
            if is_traceable_wrapper_subclass(tensor):
                self._sharded[name] = self._parameters[id(tensor)]
        return renamed, tensors

    def name_module(self, module: nn.Module, frame: FrameType | None) -> tuple[str, str, tuple[Frame, ...]] | None:
        """Its path, its class, and for a layer of Keras the line that made it.

        One that belongs to no model counts as part of the module that called it.
        """
        if _keras.is_layer(module) and (own := _keras.module_of(scopes := _keras.running_layers())):
            return *own, _keras.made_at(scopes)
        call = frame and frame.f_back
        place = call and (call.f_code, call.f_lasti, type(module).__name__)
        while module not in self._paths and frame is not None:
            if frame.f_code is MODULE_CALL_CODE and (caller := frame.f_locals["self"]) in self._paths:
                # It may have been added since, as an adapter is. A line that made one for a single call will again.
                if place not in self._places_of_strays:
                    self._name_if_inside(module, caller)
                if module not in self._paths:
                    self._places_of_strays.add(place)
                    module = caller
            frame = frame.f_back
        return (self._paths[module], type(module).__name__, ()) if module in self._paths else None

    def _name_if_inside(self, module: nn.Module, caller: nn.Module) -> None:
        attribute = next((attribute for attribute, child in caller._modules.items() if child is module), None)
        if attribute is not None:
            self._paths[module] = _without_wrappers(f"{self._paths[caller]}.{attribute}".lstrip("."))
        self.adopt(caller if attribute is None else module)

    def name_member(self, module: nn.Module, attribute: str) -> str:
        # A lone layer has no path, and its class says more than a bare "weight".
        owner = self._paths.get(module) or ("" if module._modules else type(module).__name__)
        return f"{owner}.{attribute}".lstrip(".")

    def name_parameter(self, parameter: torch.Tensor) -> tuple[str, bool] | None:
        """Also whether it is one, since Keras makes every variable a `Parameter`. `None` for a metric or a count."""
        if variable := _keras.variable_of(parameter):
            return (variable.path, variable.is_trainable) if variable.is_trainable or parameter.ndim else None
        if not _is_member(parameter, self._parameters.get(id(parameter))):
            # All of them, since a whole block's are put in place together.
            for member in self._sharded.values():
                if (module := member[0]()) is not None:
                    self._parameters[id(module._parameters.get(member[1]))] = member
        known = self._parameters.get(id(parameter))
        return known[2] if known and _is_member(parameter, known) else "", True

"""Which ops a replay may call. A trace is data from strangers, and may name anything."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch

# An op reaches a file or a peer only by being told its name, so text is allowed only where it picks a method.
_TEXT_PARAMETERS = {
    *("UPLO", "activation", "algorithm", "api_name", "approximate", "assert_msg", "driver", "equation", "indexing"),
    *("interpolation", "mode", "norm", "ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode"),
    "side",
}
_FSDP_COPIES = {"all_gather_copy_in", "split_with_sizes_copy", "chunk_cat", "chunk_cat_mixed_dtype"}


class Refusal(Exception):
    """Why an op does not run. It completes the sentence "3 ops did not run: ..."."""


def _registered() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def _importer() -> str:
    """The package whose module body is running innermost."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def _load(module: str) -> None:
    """Takes a module's name, or the path of its file."""
    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    importlib.import_module(os.path.basename(module).removesuffix(".py") if is_file else module)


class AllowedOps:
    def __init__(self, imports: Iterable[str]) -> None:
        # PyTorch defines more ops of its own as its parts load, and some of those read files.
        before, pytorch_namespaces = _registered(), set()
        open_library = torch.library.Library.__init__

        def watch_library(library: torch.library.Library, ns: str, *args: Any, **kwargs: Any) -> None:
            if _importer() == "torch":
                pytorch_namespaces.add(ns)
            open_library(library, ns, *args, **kwargs)

        with mock.patch.object(torch.library.Library, "__init__", watch_library):
            for module in imports:
                try:
                    _load(module)
                except Exception as error:
                    raise ImportError(f"cannot import {module}: {type(error).__name__}: {error}") from error
        self._registered = _registered()
        self._custom = {name for name in self._registered - before if name.split("::")[0] not in pytorch_namespaces}
        self._pytorch_namespaces = pytorch_namespaces | {name.split("::")[0] for name in before} | {"higher_order"}

    def find(self, name: str) -> Any:
        namespace, base, overload = [*name.split(".", 2), "", ""][:3]
        if namespace == "fsdp" and base in _FSDP_COPIES:
            importlib.import_module("torch.distributed.fsdp")
            return getattr(torch.ops.fsdp, base).default
        key = f"{namespace}::{base}" + ("" if overload == "default" else f".{overload}")
        if key not in self._custom and namespace not in self._pytorch_namespaces:
            raise Refusal(f"{name} is a custom op, which runs only if --import loads the module that defines it")
        if namespace == "aten" and key not in self._registered:
            raise Refusal(f"this PyTorch has no tensor op {name}")
        op = getattr(getattr(getattr(torch.ops, namespace), base), overload) if key in self._registered else None
        if key not in self._custom and not (namespace == "aten" and _only_computes(op._schema)):  # type: ignore[union-attr]
            raise Refusal(f"{name} is not a plain tensor op")
        return op


def _only_computes(schema: Any) -> bool:
    kinds = [str(value.type) for value in (*schema.arguments, *schema.returns)]
    texts = {parameter.name for parameter in schema.arguments if "str" in str(parameter.type)}
    return texts <= _TEXT_PARAMETERS and any("Tensor" in kind for kind in kinds) and "Storage" not in kinds

"""The child process of the `torch` replay backend. `debugger/src/replay/torch.rs` drives it."""

import contextlib
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

from gradtape._torch import _alternatives, _environment, _statistics, _tensors
from gradtape._torch._allowed import AllowedOps, Refusal
from gradtape._torch._traits import traits

Json = dict[str, Any]

_STATS_KEYS = "nan", "pos_inf", "neg_inf", "zeros", "min", "max", "mean", "rms"
_CONSTANTS: dict[str, Any] = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.qscheme)
}


def _is_here(device: str) -> bool:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError):
        return False
    return device != "meta"


def _measure(tensor: torch.Tensor) -> Json:
    *figures, digest = _statistics.of(tensor)
    return dict(zip(_STATS_KEYS, figures, strict=True), digest=f"{digest:016x}")


class Replayer:
    """One keyframe's storages, by their ids in the trace."""

    def __init__(self, allowed: AllowedOps, recorded_device: str, device: str, plain: str) -> None:
        self._allowed, self._plain = allowed, plain
        self._recorded_device, self._device = recorded_device, device
        self.storages: dict[int, torch.UntypedStorage] = {}

    def _device_for(self, recorded: str) -> torch.device:
        """What was on the CPU beside a GPU stays there."""
        if recorded == "cpu" and self._recorded_device != "cpu":
            return torch.device("cpu")
        return torch.device(recorded if self._device == self._recorded_device != "cpu" else self._device)

    def _storage(self, id: int, size: int, device: torch.device | None) -> torch.UntypedStorage:
        storage = self.storages.get(id)
        if storage is None or storage.nbytes() < size or (device is not None and storage.device.type != device.type):
            # Doubling keeps a large value, which arrives block by block, from being copied for each.
            old_size = 0 if storage is None else storage.nbytes()
            new_size = old_size if old_size >= size else max(size, 2 * old_size)
            grown = torch.UntypedStorage(new_size, device=device or (storage.device if old_size and storage else "cpu"))
            if storage is not None and old_size:
                grown[:old_size].copy_(storage)
            storage = self.storages[id] = grown
        return storage

    def view(self, view: Json, *, as_stored: bool = False) -> torch.Tensor:
        storage = self._storage(view["storage"], view["end"], self._device_for(view["device"]))
        tensor = _tensors.view(storage, *view["layout"])
        if not as_stored:
            torch._C._set_conj(tensor, view["conjugated"])
            torch._C._set_neg(tensor, view["negated"])
        return tensor

    def write(self, id: int, offset: int, data: bytes) -> None:
        storage = self._storage(id, offset + len(data), None)
        _tensors.view(storage, "u8", [len(data)], [1], offset).copy_(_tensors.from_bytes(data))

    def _argument(self, value: Any, inputs: list[torch.Tensor]) -> Any:
        match value:
            case list():
                return [self._argument(item, inputs) for item in value]
            case {"tensor": index}:
                return inputs[index]
            case {"float": text}:
                return float(text)
            case {"complex": parts}:
                return complex(*self._argument(parts, inputs))
            case {"constant": name} if name in _CONSTANTS:
                return _CONSTANTS[name]
            case {"device": name}:
                return self._device_for(name)
            case {"generator": _}:
                # The default generator is given the recorded one's state.
                return None
            case {"sparse": [layout, described]}:
                shape, coalesced, parts = self._argument(described, inputs)
                if layout == "sparse_coo":
                    return torch.sparse_coo_tensor(
                        parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=False
                    )
                compressed, plain, values = parts
                return torch.sparse_compressed_tensor(
                    compressed, plain, values, shape, layout=_CONSTANTS[layout], check_invariants=False
                )
            case dict():
                raise Refusal(f"an argument is of a kind that a trace cannot hold ({next(iter(value.values()))})")
        return value

    def _adopt(self, output: Json, result: torch.Tensor) -> None:
        """Puts a result where later ops will look for it, in the recorded layout."""
        view = output["view"]
        dtype, shape, strides, offset = view["layout"]
        if (result.dtype, list(result.shape)) != (_tensors.DTYPES[dtype], shape):
            if not output["measured"]:
                self.storages[view["storage"]] = result.untyped_storage()
                return
            raise RuntimeError(f"it gave {result.dtype}{list(result.shape)} in place of {dtype}{shape}")
        storage = result.untyped_storage()
        if (list(result.stride()), result.storage_offset()) == (strides, offset) or not result.numel():
            self.storages[view["storage"]] = storage
        else:
            self.view(view).copy_(result)

    def run(self, call: Json, generator: bytes) -> Json:
        try:
            op = self._allowed.find(call["name"])
            # Growing a storage replaces it, so all are sized before any is viewed.
            for operand in (*call["inputs"], *(output for output in call["outputs"] if not output["fresh"])):
                self._storage(operand["view"]["storage"], operand["view"]["end"], None)
            inputs = [self.view(operand["view"]) for operand in call["inputs"]]
            arguments = {name: self._argument(value, inputs) for name, value in call["arguments"]}
            # Pinning changes no value, and needs a GPU.
            arguments.pop("pin_memory", None)
            if generator and (own := traits(op).generator):
                arguments[own].copy_(_tensors.from_bytes(generator))
            elif generator:
                _seed(_tensors.device_among([*arguments.values(), *inputs]), generator)
        except Refusal as reason:
            return {"refused": str(reason)}
        except Exception as error:
            # The op has not run, so this must not pass for the error that it raised in the recording.
            return {"refused": f"its arguments could not be made again ({error})"}
        try:
            with torch.set_grad_enabled(call["grad"]):
                formula = _alternatives.formula_for(call["name"], self._plain)
                result = formula(arguments) if formula else op._op(**arguments)
            results = list(_tensors.strided_tensors(result))
            for index, output in enumerate(call["outputs"]):
                if formula and index >= len(results):
                    self.view(output["view"]).zero_()
                elif output["fresh"]:
                    self._adopt(output, results[index])
            outputs = call["outputs"]
            return {
                "ran": [
                    _measure(self.view(out["view"], as_stored=True)) if out["measured"] else None for out in outputs
                ]
            }
        except Refusal as reason:
            return {"refused": str(reason)}
        except Exception as error:
            # It had outputs, so it ran where it was recorded.
            if isinstance(error, NotImplementedError) and call["outputs"]:
                return {"refused": f"PyTorch has no {call['name']} for this device"}
            return {"raised": str(error)}


def _seed(device: torch.device, state: bytes) -> None:
    try:
        _tensors.set_generator_state(device, _tensors.from_bytes(state))
    except RuntimeError:
        raise Refusal("the random numbers were drawn on another kind of device") from None


def _begin(request: Json, allowed: AllowedOps) -> tuple[Replayer, Json]:
    recorded, device = request["recorded_device"], request["device"]
    if device is not None and device.startswith("gpu:"):
        accelerator = torch.accelerator.current_accelerator()
        device = device.replace("gpu", "cuda" if accelerator is None else accelerator.type)
    if device is not None and not _is_here(device):
        raise ValueError(f"PyTorch has no device {request['device']} on this machine")
    device = device or (recorded if _is_here(recorded) else "cpu")
    differences = [
        f"The setting {name} could not be restored." for name in _environment.restore_settings(request["settings"])
    ]
    for name, here in _environment.build().items():
        if (there := request["environment"].get(name, here)) != here:
            differences.append(f"The recording's {name} was {there}, and here it is {here}.")
    if device != recorded:
        differences.append(f"The recording ran on {recorded}.")
    return Replayer(allowed, recorded, device, request["settings"].get("replay.plain", "")), {
        "device": device,
        "differences": differences,
    }


def _requests() -> Iterator[tuple[Json, bytes]]:
    """Ends when the parent does."""
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        request = json.loads(line)
        yield request, sys.stdin.buffer.read(request["bytes"])


def _send(answers: BinaryIO, reply: Json, data: bytes = b"") -> None:
    # A notebook's interrupt stops a replay that is under way, and spares one that waits.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers.write(json.dumps(reply).encode() + b"\n" + data)
    answers.flush()


def _answer(answers: BinaryIO) -> None:
    allowed = replayer = None
    for request, payload in _requests():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        answer, data = None, b""
        if request["do"] == "greet":
            _send(answers, {})
            continue
        try:
            if request["do"] == "begin" or replayer is None:
                allowed = allowed or AllowedOps(request["imports"])
                replayer, answer = _begin(request, allowed)
            for id in request["free"]:
                replayer.storages.pop(id, None)
            if request["do"] == "write":
                replayer.write(request["storage"], request["offset"], payload)
            elif request["do"] == "run":
                answer = replayer.run(request["call"], payload)
            elif request["do"] == "read":
                data = _tensors.to_bytes(replayer.view(request["view"]))
            reply: Json = {"answer": answer, "bytes": len(data)}
        except Exception as error:
            reply = {"error": str(error)}
        _send(answers, reply, data)


def serve() -> None:
    # Whatever an imported module prints must not land among the answers.
    channel = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    with contextlib.suppress(OSError), os.fdopen(channel, "wb") as answers:
        _answer(answers)

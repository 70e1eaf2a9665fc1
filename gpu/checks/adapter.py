"""Checks of the engine and the PyTorch front end on a GPU. Each runs as `adapter.py NAME`, in a process of its own."""

import argparse
import contextlib
import functools
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradtape


def command(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "gradtape", *words], capture_output=True, encoding="utf-8")


def require(condition: object, problem: object) -> None:
    if not condition:
        raise AssertionError(problem)


class Checks:
    def __init__(self, device: str, width: int) -> None:
        self.device, self.width, self.trace = torch.device(device), width, "run.tape"

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def recorded(self, program: Callable[[], Any], memory_limit: int | None = None) -> gradtape.Trace:
        with gradtape.record(self.trace, quiet=True, memory_limit=memory_limit):
            program()
        trace = gradtape.open(self.trace)
        info = trace.info()
        require(info["complete"] and not info["notes"], info["missing"] + info["notes"])
        return trace

    def train(self, steps: int, fails_at: int | None = None) -> tuple[torch.Tensor, float]:
        """The first layer's weights at the end, and the fastest step's seconds."""
        torch.manual_seed(0)
        width, fastest = self.width, float("inf")
        layers = [nn.Linear(width, 4 * width), nn.BatchNorm1d(4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        model = nn.Sequential(*layers).to(self.device)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            began = time.perf_counter()
            squares = model(torch.randn(2 * width, width, device=self.device)).square()
            loss = (squares * (step != fails_at)).mean().sqrt()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            self.wait()
            fastest = min(fastest, time.perf_counter() - began)
        return layers[0].weight.detach(), fastest

    def engine(self) -> str:
        done = command("devices", "--check", "--device", "cuda:0")
        require(done.returncode == 0, done.stdout + done.stderr)
        return f"\n{done.stdout}{self.matmul_speed(done.stdout)}"

    def statistics(self) -> str:
        dtypes = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
        values = [(torch.randn(self.width + 1, 33) * 9).to(dtype) for dtype in dtypes]

        def digests(tensors: list[torch.Tensor]) -> list[Any]:
            trace = self.recorded(lambda: [tensor[:, ::2].clone() for tensor in tensors])
            return [op.outputs[0].stats.digest for step in trace.steps for op in step.ops() if "clone" in op.name]

        found, expected = digests([tensor.to(self.device) for tensor in values]), digests(values)
        require(found == expected and len(found) == len(dtypes), f"{found} on the GPU, and {expected} on the CPU")
        return f"{len(dtypes)} dtypes have the CPU's digests"

    def a_nan(self) -> str:
        answer = self.recorded(lambda: self.train(4, fails_at=2)).diagnose()
        found = [answer.get(key) for key in ("verdict", "step", "phase", "op")]
        require(found == ["nonfinite", 2, "backward", "aten.div.Tensor"], found)
        done = command("replay", self.trace, "--json")
        require(done.stdout and json.loads(done.stdout)["reproduced"], done.stdout + done.stderr)
        return "named, and reproduced by a replay"

    def streams_and_graphs(self) -> str:
        def program() -> None:
            graph, side, values = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(8, device=self.device)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                values.add_(1)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                values.mul_(2)
            graph.replay()
            require(values.sum().item() == 32, "recording changed the result")

        require(self.recorded(program).diagnose()["verdict"] == "healthy", "it is not called healthy")
        return "a second stream and a CUDA graph run as they do unrecorded"

    def never_waits(self) -> str:
        """While the GPU is kept busy, a forward and a backward pass must be queued behind that."""

        def program() -> None:
            layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).to(self.device)
            optimizer, batch = torch.optim.SGD(layer.parameters()), torch.ones(2, 16, 64, device=self.device)
            for step in range(4):
                if step == 3:
                    torch.cuda._sleep(3_000_000_000)
                    awake = torch.cuda.current_stream().record_event()
                layer(batch).sum().backward()
                require(step < 3 or not awake.query(), "recording waited for the GPU")
                optimizer.step()
                optimizer.zero_grad()

        self.recorded(program)
        return "a transformer layer's forward and backward ran ahead of the GPU"

    def replays_closely(self, loss: Callable[[], torch.Tensor], op: str) -> None:
        trace = self.recorded(lambda: loss().backward())
        require(any(op in it.name for it in trace.ops()), f"no op is a {op}")
        for backend in ["engine", "torch"]:
            done = command("replay", self.trace, "--backend", backend, "--json")
            require(done.returncode == 0 and not json.loads(done.stdout)["substituted"], op + done.stdout + done.stderr)

    def attention_with_dropout(self) -> str:
        kernels = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
        for (op, kernel), is_causal in zip(kernels.items(), [True, False, True], strict=True):
            given = [torch.randn(2, 3, 75, 32, device=self.device).half().requires_grad_() for _ in range(3)]
            attend = functools.partial(nn.functional.scaled_dot_product_attention, *given, None, 0.3, is_causal)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                self.replays_closely(lambda attend=attend: attend().float().square().sum(), op)
        return "flash, efficient and cuDNN attention replay with their masks"

    def recurrent_with_dropout(self) -> str:
        layers = [
            nn.LSTM(5, 24, 3, dropout=0.3, bidirectional=True),
            nn.LSTM(5, 32, 2, dropout=0.5, proj_size=17, batch_first=True),
            nn.GRU(5, 40, 4, dropout=0.2, bias=False).half(),
            nn.RNN(5, 16, 3, dropout=0.2, nonlinearity="relu"),
        ]
        for layer in layers:
            batch = torch.randn(7, 6, 5, device=self.device, dtype=layer.to(self.device).weight_ih_l0.dtype)
            self.replays_closely(lambda layer=layer, batch=batch: layer(batch)[0].float().square().sum(), "cudnn_rnn")
        packed = nn.utils.rnn.pack_padded_sequence(batch, [7, 7, 4, 3, 1, 1])
        self.replays_closely(lambda: layers[0](packed)[0].data.square().sum(), "cudnn_rnn")
        return "an LSTM, a GRU and a plain RNN replay with their masks"

    def same_random_numbers(self) -> str:
        """Drawing a mask again must not have cuDNN seed its RNNs anew."""
        losses: list[float] = []

        def program() -> None:
            torch.manual_seed(0)
            rnn, dropout = nn.LSTM(8, 256, 2, dropout=0.2).to(self.device), nn.Dropout()
            optimizer = torch.optim.SGD(rnn.parameters())
            for _ in range(3):
                rnn.flatten_parameters()
                loss = dropout(rnn(torch.randn(64, 32, 8, device=self.device))[0]).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())

        program()
        self.recorded(program)
        require(losses[:3] == losses[3:], losses)
        return "an LSTM with dropout gives the same losses, recorded or not"

    def a_leak(self) -> str:
        size = 2048 * max(self.width, 32)

        def program() -> None:
            weight, kept = nn.Parameter(torch.ones(1, device=self.device)), []
            optimizer = torch.optim.SGD([weight])
            with contextlib.suppress(torch.OutOfMemoryError):
                for _ in range(64):
                    kept.append(torch.zeros(size, device=self.device))
                    weight.sum().backward()
                    optimizer.step()

        torch.cuda.empty_cache()
        answer = self.recorded(program, memory_limit=torch.cuda.memory_reserved() + 64 * size).diagnose()
        require(answer.get("cause") == "leak" and "kept" in answer["holders"][0]["source"], answer)
        done = command("replay", self.trace, "--json")
        require(done.stdout and json.loads(done.stdout)["reproduced"], done.stdout + done.stderr)
        return "named, and its allocations fail at the same op in a replay"

    def a_bad_index(self) -> str:
        """In a process of its own, which loses the GPU."""
        program = Path(self.trace).with_name("bad_index.py")
        table = f"torch.nn.Embedding(10, 4).to('{self.device}')"
        lines = ["import torch", f"rows = {table}(torch.tensor([3, 12]).to('{self.device}'))", "print(rows @ rows.T)"]
        program.write_text("\n".join(lines), encoding="utf-8")
        command("record", "-o", self.trace, str(program))
        answer = gradtape.open(self.trace).diagnose()
        require(answer.get("op") == "aten.embedding.default" and "12" in answer["explanation"], answer)
        return str(answer["explanation"])

    def recording_speed(self) -> str:
        results = [self.train(10)]
        self.recorded(lambda: results.append(self.train(10)))
        (weights, plain), (recorded_weights, recorded) = results
        require(torch.equal(weights, recorded_weights), "recording changed the weights")
        return f"a step takes {recorded / plain:.2f}x its {plain * 1e3:.1f} ms, and gives the same weights"

    def matmul_speed(self, report: str) -> str:
        found = re.search(r"([\d.]+) GFLOP/s at (\d+)", report)
        if not found:
            raise AssertionError("the engine's speed is not known")
        ours, size, fastest = float(found[1]), int(found[2]), float("inf")
        matrix = torch.ones(size, size, device=self.device)
        for _ in range(4):
            self.wait()
            began = time.perf_counter()
            matrix.mm(matrix)
            self.wait()
            fastest = min(fastest, time.perf_counter() - began)
        theirs = 2 * size**3 / fastest / 1e9
        return f"the engine has {ours / theirs:.2f}x the speed of torch.mm's {theirs:.0f} GFLOP/s in f32"


NAMES = ["statistics", "a_nan", "streams_and_graphs", "never_waits", "a_leak", "a_bad_index"]
NAMES += ["attention_with_dropout", "recurrent_with_dropout", "same_random_numbers"]
TIMED = ["engine", "recording_speed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES + TIMED)
    parser.add_argument("--device", default="cuda:0", help="where PyTorch's tensors go")
    parser.add_argument("--width", type=int, default=2048, help="of the model that is timed")
    options = parser.parse_args()
    print(getattr(Checks(options.device, options.width), options.name)())


if __name__ == "__main__":
    main()

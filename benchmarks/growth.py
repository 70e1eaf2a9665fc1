"""Whether recording costs the same for each op, however large the program is.

    python benchmarks/growth.py

Each program runs at one size and at ten times that. The figure is how many times longer the large one takes for each
unit of its size, recorded and not. About 1 is right, and 10 means that something is scanned once for each unit.
"""

import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import gradtape

Program = Callable[[int], Callable[[], object]]
PROGRAMS: dict[str, tuple[Program, int]] = {}


def program(size: int) -> Callable[[Program], Program]:
    def add(prepare: Program) -> Program:
        PROGRAMS[prepare.__name__.replace("_", " ")] = prepare, size
        return prepare

    return add


def step(model: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], **options: bool) -> Callable[[], object]:
    def run() -> None:
        optimizer = torch.optim.Adam(model.parameters(), **options)
        for _ in range(2):
            forward(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    return run


@program(2000)
def rows_to_numpy(size: int) -> Callable[[], object]:
    data = torch.rand(size, 64)
    return lambda: [(row.numpy(), row.sum()) for row in data]


@program(400)
def rows_from_numpy(size: int) -> Callable[[], object]:
    data = np.ones((size, 64), np.float32)
    return lambda: [row.sum() for row in torch.from_numpy(data)]


@program(2000)
def rows_written_by_numpy(size: int) -> Callable[[], object]:
    return lambda: [(row.numpy().fill(1), row.sum()) for row in torch.zeros(size, 64)]


@program(2000)
def columns_to_numpy(size: int) -> Callable[[], object]:
    data = torch.rand(64, size)
    return lambda: [(column.numpy(), column.sum()) for column in data.T]


@program(5000)
def rows_filled_in_any_order(size: int) -> Callable[[], object]:
    order = torch.randperm(size).tolist()

    def run() -> None:
        table = torch.empty(size, 4)
        for row in order:
            table[row] = 1

    return run


@program(2000)
def rows_of_a_parameter_read_and_then_written(size: int) -> Callable[[], object]:
    table = nn.Parameter(torch.rand(size, 4), requires_grad=False)
    return lambda: ([row.sum() for row in table], [row.mul_(2) for row in table])


@program(2000)
def rows_of_a_table_with_a_nan(size: int) -> Callable[[], object]:
    data = torch.rand(size, 64)
    data[0, 0] = torch.nan
    return lambda: [row.sum().item() for row in data * 2]


@program(2000)
def results_kept_in_a_list(size: int) -> Callable[[], object]:
    model = nn.Linear(4, 4)
    return lambda: torch.cat([model(torch.ones(1, 4)) for _ in range(size)]).sum().backward()


@program(100)
def modules_made_in_forward(size: int) -> Callable[[], object]:
    class Model(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for layer in self:
                x = nn.ReLU()(layer(x))
            return x

    model = Model(*(nn.Linear(4, 4) for _ in range(size)))
    return step(model, model)


@program(100)
def layers_called_one_by_one(size: int) -> Callable[[], object]:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size)))
    return step(model, model.forward)


@program(100)
def foreach_optimizer_on_nans(size: int) -> Callable[[], object]:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size)))
    return step(model, lambda x: model(x * torch.nan), foreach=True)


def seconds(prepare: Program, size: int, is_recorded: bool) -> float:
    run = prepare(size)
    if not is_recorded:
        start = time.process_time()
        run()
        return time.process_time() - start
    with tempfile.TemporaryDirectory() as folder, gradtape.record(folder, quiet=True):
        start = time.process_time()
        run()
        return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'program':44}{'size':>8}{'plain':>8}{'recorded':>10}")
    for name, (prepare, size) in PROGRAMS.items():
        small, large = (
            [min(seconds(prepare, n, way) for _ in range(2)) for way in (False, True)] for n in (size, size * 10)
        )
        plain, recorded = (big / little / 10 for little, big in zip(small, large, strict=True))
        print(f"{name:44}{size:8}{plain:8.1f}{recorded:10.1f}", flush=True)


if __name__ == "__main__":
    main()

"""`%%gradtape`, which records a notebook's cell."""

import argparse
import ast
import os
import shlex
from typing import Any, NoReturn

from gradtape._recording import record


class _Flags(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__("%%gradtape", add_help=False, argument_default=argparse.SUPPRESS)
        self.add_argument("trace", nargs="?")
        self.add_argument("-o", "--output")
        self.add_argument("-q", "--quiet", action="store_true")
        self.add_argument("--stop-on-harm", action="store_true")
        self.add_argument("--eager", action="store_true")
        self.add_argument("--recheck", type=float)
        self.add_argument("--memory-limit")
        self.add_argument("--max-size")
        for listed in ("--harmless", "--keep"):
            self.add_argument(listed, action="extend", type=lambda text: text.split(","))

    def error(self, message: str) -> NoReturn:
        from IPython.core.error import UsageError

        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _options(line: str) -> dict[str, Any]:
    words = shlex.shlex(line, posix=True)
    # A backslash is part of a path on Windows.
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    flags = _Flags()
    try:
        options = vars(flags.parse_args(list(words)))
    except ValueError as reason:
        flags.error(str(reason))
    path = options.pop("output", options.pop("trace", "run.tape"))
    return options | {"path": os.path.expanduser(path)}


def load_ipython_extension(shell: Any) -> None:
    """Adds `%%gradtape`. Importing gradtape in a notebook does that too."""

    def gradtape(line: str, cell: str) -> Any:
        """Records this cell, and shows what became of it. It takes the flags of `gradtape record`.

        %%gradtape lora.tape --stop-on-harm
        """
        # The cell's first line is the magic itself, and IPython drops the blank ones after it.
        source = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n")) + shell.transform_cell(cell)
        count = getattr(shell.displayhook.exec_result, "execution_count", None) or shell.execution_count
        name = shell.compile.cache(source, count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";")
        last = tree.body.pop() if has_value else None
        body, value = (
            shell.compile(tree, name, "exec"),
            last and shell.compile(ast.Expression(last.value), name, "eval"),
        )
        with record(**_options(line)):
            exec(body, shell.user_global_ns, shell.user_ns)
            return value and eval(value, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(gradtape, "cell")

"""Rust source files do not import each other in a circle, and neither do a crate's top-level modules.

A name leads to the file that defines it, through any re-exports. Methods are not followed.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CRATES = sorted(path.parent.parent.name for path in ROOT.glob("*/src/lib.rs"))

Module = tuple[str, ...]
Graph = dict[Module, set[Module]]

NOT_CODE = re.compile(r"""//[^\n]*|r#".*?"#|'(?:\\.|[^\\'])'|"(?:\\.|[^\\"])*\"""", re.DOTALL)
USE = re.compile(r"(pub(?:\([\w: ]+\))? )?\buse ([^;<]+);")


def code_of(text: str) -> str:
    return NOT_CODE.sub("", text).split("#[cfg(test)]\nmod tests")[0]


def leaves(tree: str) -> Iterator[tuple[Module, str]]:
    """Each path of a `use`, with the name that it gets."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"as \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token.startswith("as "):
            yield prefixes[-1] + path, token[3:]
        elif token not in ",}":
            path += () if token == "self" else (token,)
            continue
        elif path:
            yield prefixes[-1] + path, path[-1]
        if token == "}":
            prefixes.pop()
        path = ()


class Crate:
    def __init__(self, files: dict[str, str]) -> None:
        def module(name: str) -> Module:
            return tuple(part for part in name.removesuffix(".rs").split("/") if part not in ("lib", "mod"))

        self.code = {module(name): code_of(text) for name, text in files.items()}
        self.uses = {
            module: [(path, name, bool(public)) for public, tree in USE.findall(code) for path, name in leaves(tree)]
            for module, code in self.code.items()
        }

    def defines(self, module: Module, name: str) -> bool:
        # The engine's `ops!` defines `ALL`.
        definition = "ops! {" if name == "ALL" else rf"\b(struct|enum|trait|type|fn|const|static|macro_rules!) {name}\b"
        return re.search(definition, self.code[module]) is not None

    def resolve(self, module: Module, path: Module) -> Module | None:
        """The file that a path in `module` leads to. `None` if it lies in another crate."""
        if not path or path[0] == "*":
            return module
        first, rest = path[0], path[1:]
        if first in ("crate", "super"):
            return self.resolve(module[:-1] if first == "super" else (), rest)
        if (*module, first) in self.code:
            return self.resolve((*module, first), rest)
        if self.defines(module, first):
            return module
        for target, name, public in self.uses[module]:
            if name == first and target[0] != first:
                return self.resolve(module, target + rest)
            if name == "*" and public and (source := self.resolve(module, target)) and self.defines(source, first):
                return source
        return None

    def imports(self, module: Module) -> set[Module]:
        inline = re.findall(r"(?<![\w:])[a-z_]+(?:::\w+)+", USE.sub("", self.code[module]))
        paths = [path for path, _, public in self.uses[module] if not public]
        paths += [tuple(path.split("::")) for path in inline]
        return {found for path in paths if (found := self.resolve(module, path)) not in (None, module)}


def reached(graph: Graph, start: Module) -> set[Module]:
    found, waiting = set(), [start]
    while waiting:
        new = graph.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def in_circles(graph: Graph) -> set[str]:
    return {"/".join(module) or "lib" for module in graph if module in reached(graph, module)}


def graphs(files: dict[str, str]) -> tuple[Graph, Graph]:
    """Of the files, and of the top-level modules."""
    crate = Crate(files)
    of_files = {module: crate.imports(module) for module in crate.code}
    of_modules: Graph = {}
    for module, imported in of_files.items():
        of_modules.setdefault(module[:1], set()).update(other[:1] for other in imported if other[:1] != module[:1])
    return of_files, of_modules


def sources(crate: str) -> dict[str, str]:
    folder = ROOT / crate / "src"
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.rs")}


@pytest.mark.parametrize("crate", CRATES)
def test_no_file_or_module_is_in_a_circle(crate: str) -> None:
    of_files, of_modules = graphs(sources(crate))
    assert (in_circles(of_files), in_circles(of_modules)) == (set(), set())


def test_replay_does_not_depend_on_diagnosis() -> None:
    assert ("diagnose",) not in reached(graphs(sources("debugger"))[1], ("replay",))


def test_no_analysis_depends_on_the_wording() -> None:
    of_files, wording = graphs(sources("debugger"))[0], ("diagnose", "wording")
    users = {module for module, imported in of_files.items() if any(other[:2] == wording for other in imported)}
    # A report keeps the ops that the words mention.
    assert {module for module in users if module[:2] != wording} == {("diagnose",), ("diagnose", "evidence")}


def test_a_circle_is_found_through_a_re_export_and_not_through_a_comment() -> None:
    files = {
        "lib.rs": "mod a; mod b; mod c; pub use a::{inner::Tree as Wood};",
        "a/mod.rs": "pub mod inner;",
        "a/inner.rs": "pub struct Tree(crate::b::Leaf); // crate::c::Bird",
        "b.rs": "use crate::{Wood}; pub struct Leaf(Box<Wood>);",
        "c.rs": "use super::b::Leaf; pub struct Bird(Leaf);",
    }
    assert [in_circles(graph) for graph in graphs(files)] == [{"a/inner", "b"}, {"a", "b"}]

#!/usr/bin/env python3
"""Fail if the folders of a crate import each other in a circle.

    check_imports.py [CRATE_DIR ...]

Every folder is checked, from `src` down. Its subfolders and its files are the nodes, and a subfolder
imports whatever any file in it imports. A re-export is followed to the file that defines the item.
Tests and comments do not count.
"""

import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A module's path from its crate's root, or an item's.
Name = tuple[str, ...]
# For each node, the nodes that it imports, each with one pair of modules that shows it.
Graph = dict[Name, dict[Name, tuple[Name, Name]]]

NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
TEST_ONLY = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]")
ATTRIBUTE = re.compile(r"#!?\[[^\]]*\]")
VISIBILITY = r"(?:pub(?:\([^)]*\))?\s+)?"
USE = re.compile(rf"\b{VISIBILITY}use\s+([^;<]+);")
MODULE = re.compile(rf"\b{VISIBILITY}mod\s+(\w+)\s*([;{{])")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def without_tests(code: str) -> str:
    """Drops each item that `#[cfg(test)]` marks."""
    while marker := TEST_ONLY.search(code):
        depth = 0
        for end in range(marker.end(), len(code)):
            depth += {"{": 1, "}": -1}.get(code[end], 0)
            if depth == 0 and code[end] in ";}":
                break
        code = code[: marker.start()] + code[end + 1 :]
    return code


def imports_in(tree: str) -> Iterator[tuple[str, Name]]:
    """The local name and the path of each leaf of a `use` tree."""
    prefixes: list[Name] = [()]
    words: list[str] = []
    for token in [*re.findall(r"\w+|[*{},]", tree), ","]:
        if token == "{":
            prefixes.append((*prefixes[-1], *words))
            words = []
        elif token in ",}":
            if words:
                source = words[: words.index("as")] if "as" in words else words
                path = (*prefixes[-1], *(source if source != ["self"] else []))
                yield (words[-1] if "as" in words else path[-1]), path
            words = []
            if token == "}":
                prefixes.pop()
        else:
            words.append(token)


class Module:
    def __init__(self, file: Path) -> None:
        self.file = file
        code = ATTRIBUTE.sub("", without_tests(NOT_CODE.sub("", file.read_text())))
        self.children = [name for name, end in MODULE.findall(code) if end == ";"]
        self.imports = [leaf for tree in USE.findall(code) for leaf in imports_in(tree)]
        body = MODULE.sub("", USE.sub("", code))
        self.words = set(re.findall(r"\w+", body))
        # A facade only declares modules and re-exports their items.
        self.is_facade = not self.words
        self.paths = [path for _, path in self.imports]
        imported = dict(self.imports)
        for first, *rest in (path.split("::") for path in PATH.findall(body)):
            self.paths.append((*imported.get(first, (first,)), *rest))


class Crate:
    def __init__(self, folder: Path) -> None:
        self.modules: dict[Name, Module] = {}
        library = folder / "src/lib.rs"
        self.add((), library if library.exists() else folder / "src/main.rs", folder / "src")

    def add(self, name: Name, file: Path, folder: Path) -> None:
        self.modules[name] = Module(file)
        for child in self.modules[name].children:
            flat = folder / f"{child}.rs"
            self.add((*name, child), flat if flat.exists() else folder / child / "mod.rs", folder / child)

    def resolve(self, origin: Name, path: Name, followed: tuple[Name, ...] = ()) -> Name | None:
        """The module whose file a path written in `origin` leads to, if it is in this crate.

        `followed` has the re-exports on the way here, since an inline module can import from its own file.
        """
        if path[0] not in ("crate", "super", "self", *self.modules[origin].children):
            return None
        here = origin
        for index, word in enumerate(path):
            module = self.modules[here]
            if word in ("crate", "super", "self"):
                here = {"crate": (), "super": here[:-1], "self": here}[word]
            elif word in module.children:
                here = (*here, word)
            elif (export := dict(module.imports).get(word)) and (*here, word) not in followed:
                return self.resolve(here, export + path[index + 1 :], (*followed, (*here, word)))
            elif module.is_facade:
                return self.resolve_through_globs(here, path[index:])
            else:
                break
        return here

    def resolve_through_globs(self, facade: Name, path: Name) -> Name | None:
        """The module that defines an item which `facade` re-exports with a `*`."""
        globs = [source[:-1] for local, source in self.modules[facade].imports if local == "*"]
        targets = [target for source in globs if (target := self.resolve(facade, source + path))]
        return next((target for target in targets if path[0] in self.modules[target].words), None)

    def imported_by(self, name: Name) -> set[Name]:
        module = self.modules[name]
        if module.is_facade:
            return set()
        targets = (self.resolve(name, path) for path in module.paths)
        return {target for target in targets if target is not None and target != name}

    def graph(self) -> Graph:
        """Each import, as an edge between the two siblings under which its ends lie.

        A module's own file is one more sibling of its children. Its node ends in `self`.
        """
        graph: Graph = {}
        for source in self.modules:
            for target in sorted(self.imported_by(source)):
                start, end = (*source, "self"), (*target, "self")
                depth = next(index for index, word in enumerate(start) if word != end[index]) + 1
                graph.setdefault(start[:depth], {}).setdefault(end[:depth], (source, target))
        return graph

    def circles(self) -> Iterator[str]:
        """Describes a shortest circle through each node that no earlier circle has named."""
        graph = self.graph()
        named: set[Name] = set()
        for start in graph:
            if start not in named and (circle := shortest_circle(graph, start)):
                named.update(circle)
                lines = [" -> ".join("::".join(node) for node in circle)]
                for node, following in pairwise(circle):
                    source, target = (self.file_of(name) for name in graph[node][following])
                    lines.append(f"    {source} imports {target}")
                yield "\n".join(lines)

    def file_of(self, name: Name) -> Path:
        return self.modules[name].file.relative_to(self.modules[()].file.parent)


def shortest_circle(graph: Graph, start: Name) -> list[Name] | None:
    routes = [[start]]
    seen = set()
    for route in routes:
        for target in graph.get(route[-1], {}):
            if target == start:
                return [*route, start]
            if target not in seen:
                seen.add(target)
                routes.append([*route, target])
    return None


def main() -> None:
    folders = [Path(folder) for folder in sys.argv[1:]] or sorted(ROOT.glob("crates/*/"))
    found = [f"{folder.name}: {circle}" for folder in folders for circle in Crate(folder).circles()]
    if found:
        sys.exit("\n".join(["These modules import each other in a circle:", *found]))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Fail if files of a crate import each other in a circle.

    check_imports.py [CRATE_DIR ...]

A file that only declares modules and re-exports is seen through. Tests and comments do not count.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A module's path from its crate's root, or an item's.
Name = tuple[str, ...]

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
                own = words[: words.index("as")] if "as" in words else words
                path = (*prefixes[-1], *(own if own != ["self"] else []))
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
        self.is_facade = not re.search(r"\w", body)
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

    def resolve(self, origin: Name, path: Name) -> Name | None:
        """The module whose file a path written in `origin` leads to, if it is in this crate."""
        if path[0] not in ("crate", "super", "self", *self.modules[origin].children):
            return None
        here = origin
        for index, word in enumerate(path):
            module = self.modules[here]
            if word in ("crate", "super", "self"):
                here = {"crate": (), "super": here[:-1], "self": here}[word]
            elif word in module.children:
                here = (*here, word)
            elif module.is_facade:
                exports = dict(module.imports)
                target = exports.get(word) or exports.get("*")
                return self.resolve(here, target + path[index + 1 :]) if target else None
            else:
                break
        return here

    def imported_by(self, name: Name) -> set[Name]:
        module = self.modules[name]
        if module.is_facade:
            return set()
        targets = (self.resolve(name, path) for path in module.paths)
        return {target for target in targets if target is not None and target != name}

    def circles(self) -> Iterator[list[Path]]:
        """A shortest circle through each file that no earlier circle has named."""
        graph = {name: sorted(self.imported_by(name)) for name in self.modules}
        named: set[Name] = set()
        for start in graph:
            if start not in named and (circle := shortest_circle(graph, start)):
                named.update(circle)
                yield [self.modules[name].file for name in circle]


def shortest_circle(graph: dict[Name, list[Name]], start: Name) -> list[Name] | None:
    routes = [[start]]
    seen = set()
    for route in routes:
        for target in graph[route[-1]]:
            if target == start:
                return [*route, start]
            if target not in seen:
                seen.add(target)
                routes.append([*route, target])
    return None


def main() -> None:
    folders = [Path(folder) for folder in sys.argv[1:]] or sorted(ROOT.glob("crates/*/"))
    found = [
        f"{folder.name}: " + " -> ".join(str(file.relative_to(folder / "src")) for file in circle)
        for folder in folders
        for circle in Crate(folder).circles()
    ]
    if found:
        sys.exit("\n".join(["These files import each other in a circle:", *found]))


if __name__ == "__main__":
    main()

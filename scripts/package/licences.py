"""The licence texts of every library in the binary, and in the copy of MLX that an archive has."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cargo_build import ROOT, Build

TEXTS = ROOT / "scripts/package/licenses"
NOTICE = re.compile(r"(un)?licen[cs]e|copying|notice|copyright", re.IGNORECASE)
SOURCE_SUFFIXES = {".c", ".h", ".py", ".rs"}
# MLX's own files, and those that its Linux wheels bundle, by the start of their names.
OF_MLX = ("libmlx", "libjaccl", "mlx")
BUNDLED = {
    "libblas": ("BSD-3-Clause", ["lapack.txt"]),
    "liblapack": ("BSD-3-Clause", ["lapack.txt"]),
    "libgfortran": ("GPL-3.0-or-later WITH GCC-exception-3.1", ["gcc.txt", "GPL-3.0.txt"]),
    "libquadmath": ("LGPL-2.1-or-later", ["gcc.txt", "LGPL-2.1.txt"]),
}
# Crates that are published without their repository's licence.
OF_REPOSITORY = {
    "https://github.com/Nugine/simd": "simd.txt",
    "https://github.com/Stranger6667/jsonschema": "jsonschema.txt",
    "https://github.com/tmke8/math-core": "math-core.txt",
}
INSIDE_MLX = ("fmt", "gguf-tools", "nlohmann-json")
# These headers are other people's work, and hold their terms.
OTHERS_COPYRIGHT = re.compile(r"Copyright (©|\([cC]\)) (?!.*Apple)")


@dataclass
class Library:
    name: str
    licence: str
    folder: str
    # Each text's source, by its path in `folder`.
    texts: dict[str, Path]


def ours(*names: str) -> dict[str, Path]:
    return {name: TEXTS / name for name in names}


def notices(folder: Path) -> dict[str, Path]:
    """The licence files at any depth, since C code that a crate compiles has its own."""
    return {
        str(file.relative_to(folder)): file
        for file in sorted(folder.rglob("*"))
        if NOTICE.match(file.name) and file.is_file() and file.suffix not in SOURCE_SUFFIXES
    }


def crate(package: dict[str, Any]) -> Library:
    name, licence = f"{package['name']}-{package['version']}", package["license"] or "see its text"
    folder = Path(package["manifest_path"]).parent
    texts = notices(folder) if package["source"] else {"LICENSE": ROOT / "LICENSE"}
    if named := package.get("license_file"):
        texts[Path(named).name] = folder / named
    if not texts and package["repository"] in OF_REPOSITORY:
        texts = ours(OF_REPOSITORY[package["repository"]])
    if all(os.sep in path for path in texts):
        # Apache's text names no holder, so it serves any crate that offers it. MIT's would not.
        offered = [] if " AND " in licence else re.split(r"\s*(?:\bOR\b|/)\s*", licence)
        texts = texts | ours("Apache-2.0.txt") if "Apache-2.0" in offered else {}
    return Library(name, licence, f"crates/{name}", texts)


def rust(sysroot: Path) -> Library:
    texts = {}
    for listing in sysroot.glob("share/doc/*/COPYRIGHT-library.html"):
        texts = {file.name: file for file in [listing, *listing.parent.glob("licenses/*")]}
    return Library("rust-std", "MIT OR Apache-2.0, and others that its listing names", "rust-std", texts)


def mlx_texts(build: Build) -> dict[str, Path]:
    texts = notices(build.mlx_info / "licenses")
    # On Linux this names the packages that the bundled libraries come from, and so their source.
    return texts | {listing.name: listing for listing in build.mlx_info.glob("sboms/*") if texts}


def in_binary(build: Build) -> Iterator[Library]:
    """MLX is among these, as the wrapper compiles in code from its headers."""
    yield from map(crate, build.crates)
    yield rust(build.sysroot)
    yield Library("mlx-c", "MIT", "mlx-c", notices(build.wrapper_source))
    yield Library("mlx", "MIT", "mlx", mlx_texts(build))
    include = build.mlx_library.parent / "include"
    headers = notices(include) | ours("Apache-2.0.txt")
    for file in sorted(include.rglob("*.h")):
        if OTHERS_COPYRIGHT.search(file.read_text(errors="replace")):
            headers[str(file.relative_to(include))] = file
    yield Library("mlx-third-party", "see each file", "mlx-third-party", headers)


def in_mlx(build: Build, archive: Path) -> Iterator[Library]:
    """Each file under the archive's lib/, and what is compiled into MLX."""
    for file in sorted(file for file in (archive / "lib").rglob("*") if file.is_file()):
        name, stem = str(file.relative_to(archive)), re.split(r"[-.]", file.name)[0]
        licence, texts = BUNDLED.get(stem, ("unknown", []))
        yield (
            Library(name, "MIT", "mlx", mlx_texts(build))
            if stem in OF_MLX
            else Library(name, licence, stem, ours(*texts))
        )
    for name in INSIDE_MLX:
        yield Library(name, "MIT", name, ours(f"{name}.txt"))


def copy(libraries: list[Library], folder: Path) -> None:
    """Also writes index.tsv, which has each library, its licence and the folder of its texts."""
    bare = [
        f"  {library.name} ({library.licence})"
        for library in libraries
        if not library.texts or not all(text.is_file() for text in library.texts.values())
    ]
    if bare:
        advice = (
            "Add each one's text to scripts/package/licenses, and name it in scripts/package/licences.py."
        )
        sys.exit("\n".join(["no licence text was found for:", *bare, advice]))
    for library in libraries:
        for path, source in library.texts.items():
            target = folder / library.folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    lines = sorted(f"{library.name}\t{library.licence}\t{library.folder}\n" for library in libraries)
    (folder / "index.tsv").write_text("".join(lines))

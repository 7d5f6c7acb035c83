"""Reads and changes what a binary tells the system's loader."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from cargo_build import Build
from macholib import mach_o
from macholib.MachO import MachO


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{Path(command[0]).name} failed:\n{done.stderr}")
    return done.stdout


def load_commands(file: Path, kind: int) -> list[tuple[Any, bytes]]:
    (header,) = MachO(str(file)).headers
    return [(fields, data) for command, fields, data in header.commands if command.cmd == kind]


def copy(build: Build, target: Path, mlx_folders: list[str]) -> None:
    """The copy looks for MLX in these folders, relative to its own, and no longer where the build had it."""
    target.parent.mkdir(parents=True)
    shutil.copy(build.executable, target)
    if not build.is_mac:
        run("patchelf", "--set-rpath", ":".join(f"$ORIGIN/{folder}" for folder in mlx_folders), target)
        return
    for _, path in load_commands(target, mach_o.LC_RPATH):
        run("install_name_tool", "-delete_rpath", path.rstrip(b"\0").decode(), target)
    for folder in mlx_folders:
        run("install_name_tool", "-add_rpath", f"@executable_path/{folder}", target)
    # Apple Silicon kills a program that has changed since it was signed.
    run("codesign", "--force", "--sign", "-", target)


def oldest_macos(build: Build) -> tuple[int, int]:
    """The build takes the newest MLX that its own Mac can load, which an older Mac may not."""
    files = [build.executable, *build.mlx_library.glob("*.dylib")]
    needed = max(fields.minos for file in files for fields, _ in load_commands(file, mach_o.LC_BUILD_VERSION))
    return needed >> 16, needed >> 8 & 0xFF

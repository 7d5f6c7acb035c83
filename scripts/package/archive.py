"""The archive: the binary with its own copy of MLX."""

import shutil
import tarfile
from pathlib import Path

import binary
import licences
from cargo_build import ROOT, Build

MLX_FOLDER = "lib/mlxcel/mlx/lib"


def copy_mlx(library: Path, target: Path) -> None:
    """Keep the wheel's layout, since its libraries find each other by relative paths."""
    shutil.copytree(library, target, ignore=shutil.ignore_patterns("cmake"))
    for bundled in library.parent.parent.glob("*.libs"):
        shutil.copytree(bundled, target.parent.parent / bundled.name)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Unpacked by root, a file would belong to whoever has the builder's user id."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def write(build: Build, work: Path, out: Path) -> Path:
    system = "-macos{}.{}".format(*binary.oldest_macos(build)) if build.is_mac else ""
    folder = work / f"mlxcel-{build.package['version']}-{build.target}{system}"
    binary.copy(build, folder / "bin/mlxcel", [f"../{MLX_FOLDER}"])
    copy_mlx(build.mlx_library, folder / MLX_FOLDER)
    licences.copy([*licences.in_binary(build), *licences.in_mlx(build, folder)], folder / "licenses")
    for file in (ROOT / "LICENSE", ROOT / "README.md", ROOT / "scripts/package/mlxcel.toml"):
        shutil.copyfile(file, folder / file.name)
    archive = out / f"{folder.name}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=6) as packed:
        packed.add(folder, folder.name, filter=without_owner)
    return archive

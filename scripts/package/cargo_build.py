"""What cargo built, and what it was built from."""

import json
import sys
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Build:
    target: str
    sysroot: Path
    executable: Path
    # Cargo's metadata, of the command's own crate and of all that were compiled.
    package: dict[str, Any]
    crates: list[dict[str, Any]]
    wrapper_source: Path
    # `mlx/lib` and the `.dist-info` folder of the wheel that the binary was linked against.
    mlx_library: Path
    mlx_info: Path

    @property
    def is_mac(self) -> bool:
        return self.target.endswith("-darwin")

    @property
    def mlx(self) -> Distribution:
        return Distribution.at(self.mlx_info)


def wrapper_source(build_folder: Path) -> Path:
    """The wrapper is compiled from one file, which includes each of its sources by path."""
    source = (build_folder / "mlx-c.cpp").read_text().splitlines()[-1].split('"')[1]
    return Path(source).parents[2]


def read(work: Path, target: str, sysroot: Path) -> Build:
    """`work` holds cargo's messages in build.json, and its metadata in metadata.json."""
    messages = [json.loads(line) for line in (work / "build.json").read_text().splitlines()]
    packages = json.loads((work / "metadata.json").read_text())["packages"]
    built = {message.get("package_id") for message in messages}
    linker = next(message for message in messages if "dylib=mlx" in message.get("linked_libs", []))
    folders = [Path(path.removeprefix("native=")) for path in linker["linked_paths"]]
    library = next(folder for folder in folders if any(folder.glob("libmlx.*")))
    described = list(library.parent.parent.glob("mlx*.dist-info"))
    if len(described) != 1:
        sys.exit("only the MLX that the build downloads can be packed; unset MLX_PREFIX")
    return Build(
        target=target,
        sysroot=sysroot,
        executable=Path(next(message["executable"] for message in messages if message.get("executable"))),
        package=next(package for package in packages if package["name"] == "mlxcel-cli"),
        crates=[package for package in packages if package["id"] in built],
        wrapper_source=wrapper_source(Path(linker["out_dir"])),
        mlx_library=library,
        mlx_info=described[0],
    )

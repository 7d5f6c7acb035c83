"""Lay out the release archive in WORK_DIR, from cargo's build.json and metadata.json there.

lay_out_archive.py WORK_DIR TARGET RUST_SYSROOT
"""

import json
import shutil
import sys
from pathlib import Path

import archive_licences as licences

ROOT = Path(__file__).resolve().parents[2]
# The macOS that each of Apple's builds needs, by its platform tag.
OLDEST_MACOS = {"macosx_14_0_arm64": "14.0", "macosx_26_0_arm64": "26.2"}


def copy_mlx(library: Path, archive: Path) -> None:
    """Keep the wheel's layout, since its libraries find each other by relative paths."""
    wheel, target = library.parent.parent, archive / "lib/mlxcel"
    if len(list(wheel.glob("mlx*.dist-info"))) != 1:
        sys.exit("only the MLX that the build downloads can be packed; unset MLX_PREFIX")
    shutil.copytree(library, target / "mlx/lib", ignore=shutil.ignore_patterns("cmake"))
    for bundled in wheel.glob("*.libs"):
        shutil.copytree(bundled, target / bundled.name)


def system_suffix(library: Path) -> str:
    """The build takes the newest MLX that its own Mac can load, which an older Mac may not."""
    platform = library.parent.parent.name.rpartition("-")[2]
    return f"-macos{OLDEST_MACOS[platform]}" if platform in OLDEST_MACOS else ""


def wrapper_source(build_folder: Path) -> Path:
    """The wrapper is compiled from one file, which includes each of its sources by path."""
    source = (build_folder / "mlx-c.cpp").read_text().splitlines()[-1].split('"')[1]
    return Path(source).parents[2]


def main() -> None:
    work, target, sysroot = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    messages = [json.loads(line) for line in (work / "build.json").read_text().splitlines()]
    packages = json.loads((work / "metadata.json").read_text())["packages"]
    built = {message.get("package_id") for message in messages}
    version = next(package["version"] for package in packages if package["name"] == "mlxcel-cli")
    linker = next(message for message in messages if "dylib=mlx" in message.get("linked_libs", []))
    folders = [Path(path.removeprefix("native=")) for path in linker["linked_paths"]]
    library = next(folder for folder in folders if any(folder.glob("libmlx.*")))
    archive = work / f"mlxcel-{version}-{target}{system_suffix(library)}"

    (archive / "bin").mkdir(parents=True)
    shutil.copy(
        next(message["executable"] for message in messages if message.get("executable")), archive / "bin"
    )
    copy_mlx(library, archive)
    libraries = [
        *(licences.crate(package) for package in packages if package["id"] in built),
        *licences.mlx(library.parent.parent, archive),
        licences.wrapper(wrapper_source(Path(linker["out_dir"]))),
        licences.rust(sysroot),
    ]
    licences.copy(libraries, archive / "licenses")
    for file in ("LICENSE", "README.md"):
        shutil.copyfile(ROOT / file, archive / file)
    print(archive.name)


if __name__ == "__main__":
    main()

"""The wheel: the binary as the environment's command, which loads MLX from Apple's wheel beside it.

No Python stands before the binary, so it starts as fast as any other copy, gets its own signals,
and needs no loader variable that its children would inherit.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import binary
import licences
from cargo_build import ROOT, Build
from packaging.version import Version

# The path from bin/ to site-packages names the Python, so the binary lists one for each minor version
# below this. Apple's wheels of the pinned MLX stop well before it.
PYTHON_LIMIT = 20


def python_minors(build: Build) -> range:
    required = build.mlx.metadata["Requires-Python"]
    oldest = re.fullmatch(r">=3\.(\d+)", required)
    if not oldest:
        sys.exit(f"MLX requires Python `{required}`, and only the form `>=3.N` is understood")
    return range(int(oldest[1]), PYTHON_LIMIT)


def mlx_folders(build: Build) -> list[str]:
    # A free-threaded Python's folder ends in `t`.
    pythons = [f"python3.{minor}{suffix}" for minor in python_minors(build) for suffix in ("", "t")]
    return [f"../lib/{python}/site-packages/mlx/lib" for python in pythons]


def metadata(build: Build, version: str, licence_files: list[Path]) -> str:
    minors = python_minors(build)
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", "mlxcel"),
        ("Version", version),
        ("Summary", build.package["description"]),
        ("Keywords", ",".join(build.package["keywords"])),
        ("License", f"{build.package['license']}, with libraries under the licences that index.tsv names"),
        *(("License-File", file) for file in licence_files),
        ("Requires-Python", f">=3.{minors.start},<3.{minors.stop}"),
        # MLX's C++ interface may change in any release. On a Mac, `mlx` brings its library unasked.
        ("Requires-Dist", f"{'mlx' if build.is_mac else 'mlx[cpu]'}=={build.mlx.version}"),
        ("Description-Content-Type", "text/markdown"),
    ]
    header = "".join(f"{name}: {value}\n" for name, value in fields)
    return f"{header}\n{(ROOT / 'README.md').read_text(encoding='utf-8')}"


def pack(folder: Path, info: Path, platform: str, out: Path) -> Path:
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: mlxcel\nRoot-Is-Purelib: false\nTag: py3-none-{platform}\n"
    )
    binary.run(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", out)
    return out / f"{info.stem}-py3-none-{platform}.whl"


def linux_platform(build: Build, draft: Path) -> str:
    """The newer of what MLX needs, and what the binary takes from this machine's glibc and libstdc++."""
    audit = json.loads(binary.run(sys.executable, "-m", "auditwheel", "show", "--json", draft))
    if others := sorted(set(audit["external_libs"]) - {"libmlx.so"}):
        sys.exit(f"the binary links {', '.join(others)}, which a user's system need not have")
    mlx_wheel = build.mlx.read_text("WHEEL") or ""
    tags = [re.search(r"manylinux_2_(\d+)_\w+", text) for text in (audit["sym_tag"], mlx_wheel)]
    if None in tags:
        sys.exit(f"no manylinux tag fits this build: auditwheel gives `{audit['sym_tag']}`")
    return max(filter(None, tags), key=lambda tag: int(tag[1]))[0]


def write(build: Build, work: Path, out: Path) -> Path:
    version = str(Version(build.package["version"]))
    folder = work / "wheel"
    info = folder / f"mlxcel-{version}.dist-info"
    binary.copy(build, folder / f"mlxcel-{version}.data/scripts/mlxcel", mlx_folders(build))
    texts = info / "licenses"
    licences.copy(list(licences.in_binary(build)), texts)
    shutil.copyfile(ROOT / "LICENSE", texts / "LICENSE")
    files = sorted(file.relative_to(texts) for file in texts.rglob("*") if file.is_file())
    (info / "METADATA").write_text(metadata(build, version, files), encoding="utf-8")
    if build.is_mac:
        # Installers know a macOS by its major version alone.
        return pack(folder, info, f"macosx_{binary.oldest_macos(build)[0]}_0_arm64", out)
    draft = pack(folder, info, f"linux_{build.target.partition('-')[0]}", work)
    return pack(folder, info, linux_platform(build, draft), out)

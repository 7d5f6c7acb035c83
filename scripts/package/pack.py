"""Write the archive and the wheel, from cargo's build.json and metadata.json in WORK_DIR.

pack.py WORK_DIR OUT_DIR TARGET RUST_SYSROOT
"""

import sys
from pathlib import Path

import archive
import cargo_build
import python_wheel


def main() -> None:
    work, out, target, sysroot = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
    build = cargo_build.read(work, target, sysroot)
    print(archive.write(build, work, out))
    print(python_wheel.write(build, work, out))


if __name__ == "__main__":
    main()

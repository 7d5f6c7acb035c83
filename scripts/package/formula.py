"""Print the Homebrew formula for the archives of a release."""

import argparse
import hashlib
import sys
from pathlib import Path
from string import Template

# The end of each archive's name, by its name in the template.
SYSTEMS = {
    "linux": "x86_64-unknown-linux-gnu",
    "mac": "aarch64-apple-darwin-macos14.0",
    "new_mac": "aarch64-apple-darwin-macos26.2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the archive of every system")
    parser.add_argument("--version", required=True)
    parser.add_argument("--homepage", required=True)
    parser.add_argument("--downloads", required=True, help="the URL under which the archives will be")
    arguments = parser.parse_args()

    values = {"version": arguments.version, "homepage": arguments.homepage}
    for key, system in SYSTEMS.items():
        archive = arguments.folder / f"mlxcel-{arguments.version}-{system}.tar.gz"
        if not archive.is_file():
            sys.exit(f"the formula needs {archive}, which is missing")
        values[f"{key}_url"] = f"{arguments.downloads}/{archive.name}"
        values[f"{key}_sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    template = Template(Path(__file__).with_name("formula.rb.in").read_text())
    print(template.substitute(values), end="")


if __name__ == "__main__":
    main()

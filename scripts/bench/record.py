"""A machine's record: each measure's rows, and the code that they were measured on."""

import dataclasses
import datetime
import hashlib
import json
import os
import re
from pathlib import Path

from harness import ROOT, Json, Row, run

RESULTS = ROOT / "benchmark_results"
# The sources of the binary and the criterion benchmarks.
SOURCES = ["Cargo.toml", "Cargo.lock", "crates", ":(exclude,glob)crates/*/tests/**", ":(exclude)*.md"]


def code() -> str:
    """A digest of the sources, unchanged by a commit to the docs, the scripts or the test folders."""
    return hashlib.sha256(run("git", "ls-files", "--stage", "--", *SOURCES).encode()).hexdigest()[:12]


def uncommitted() -> str:
    return run("git", "--no-optional-locks", "status", "--porcelain", "-unormal", "--", *SOURCES)


def replace(path: Path, text: str) -> None:
    """A kill at any moment leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@dataclasses.dataclass
class Record:
    machine: Json
    date: str = ""
    versions: Json = dataclasses.field(default_factory=dict)
    # For each measure, the digest of its code and the commit. A measure with no entry is of earlier code.
    sources: Json = dataclasses.field(default_factory=dict)
    measures: dict[str, list[Json]] = dataclasses.field(default_factory=dict)
    command: str = "scripts/benchmark"

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls(**json.loads(path.read_text()))

    @classmethod
    def of(cls, machine: Json) -> "Record":
        path = cls(machine).path
        return dataclasses.replace(cls.read(path), machine=machine) if path.exists() else cls(machine)

    @property
    def path(self) -> Path:
        # Virtual machines give one name to several generations of a processor.
        name = re.sub(r"\(\w+\)", "", f"{self.machine['cpu']} {self.machine['kernels']}")
        return RESULTS / ("-".join(re.findall(r"\w+", name)).lower() + ".json")

    def has(self, name: str, digest: str) -> bool:
        return self.sources.get(name, {}).get("code") == digest

    def save(self, name: str, rows: list[Row], source: Json) -> None:
        self.measures[name] = [dataclasses.asdict(row) for row in rows]
        self.sources[name] = source
        self.date = str(datetime.date.today())
        replace(self.path, json.dumps(dataclasses.asdict(self), indent=1) + "\n")

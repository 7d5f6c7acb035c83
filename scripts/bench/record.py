"""The record of one kind of processor: each measure's rows, with the commit that they were taken on."""

import dataclasses
import datetime
import json
import os
import re
from functools import cache
from pathlib import Path

import sources
from harness import ROOT, Json, Row, run
from measures import Measure

RESULTS = ROOT / "benchmark_results"
# Pages ask for each digest many times, and a run stops if the sources change under it.
digest = cache(sources.digest)


def replace(path: Path, text: str) -> None:
    """A kill at any moment leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def processor_of(machine: Json) -> str:
    """Virtual machines give one name to several generations of a processor, which rustc tells apart."""
    name = re.sub(r"\(\w+\)", "", machine["cpu"])
    if machine["device"] == "metal":
        return name
    (generation,) = re.findall(r"host \(currently (\S+)\)", run("rustc", "--print", "target-cpus"))
    return f"{name} ({generation.replace('znver', 'Zen ')})"


@dataclasses.dataclass
class Record:
    processor: str
    machine: Json
    # Each has its `rows`, and the `commit`, `sources`, `date`, `processor` and `versions` of its run.
    measures: dict[str, Json] = dataclasses.field(default_factory=dict)

    @classmethod
    def all(cls) -> list["Record"]:
        return [cls(**json.loads(path.read_text())) for path in sorted(RESULTS.glob("*.json"))]

    @classmethod
    def of(cls, machine: Json) -> "Record":
        processor = processor_of(machine)
        earlier = (record.measures for record in cls.all() if record.processor == processor)
        return cls(processor, machine, next(earlier, {}))

    @property
    def path(self) -> Path:
        return RESULTS / ("-".join(re.findall(r"\w+", self.processor)).lower() + ".json")

    def is_fresh(self, measure: Measure) -> bool:
        return self.measures.get(measure.name, {}).get("sources") == digest(measure.parts)

    def rows(self, name: str) -> list[Json]:
        return self.measures.get(name, {}).get("rows", [])

    def save(self, measure: Measure, rows: list[Row], commit: str, versions: Json) -> None:
        self.measures[measure.name] = {
            "commit": commit,
            "sources": digest(measure.parts),
            "date": str(datetime.date.today()),
            "processor": self.processor,
            "versions": versions,
            "rows": [dataclasses.asdict(row) for row in rows],
        }
        replace(self.path, json.dumps(dataclasses.asdict(self), indent=1) + "\n")

"""A record's own page, with every row of every measure."""

import re
import statistics
import sys
import tomllib
from collections.abc import Iterator

import measures
from harness import Json
from measures import Measure
from record import RESULTS, Record, replace

TABLE_HEAD = (
    "| Measure | mlxcel | Baseline | Ratio | Middle half of the pairs | Target |\n|---|--:|---|--:|--:|---|"
)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    if ratio < 0.2:
        return f"1/{1 / ratio:.0f}"
    return f"{ratio:.4g}×" if ratio < 1.5 else f"{number(ratio)}×"


def is_met(row: Json) -> bool:
    return (row["at_least"] or 0) <= row["ratio"] <= (row["at_most"] or float("inf"))


def spread(row: Json) -> str:
    """The middle half of the pairs' ratios, where there are enough to have one."""
    ratios = [a / b for a, b in zip(row["ours"], row["baseline"], strict=True)]
    if len(ratios) < 4:
        return ""
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    return f"{number(low)}–{number(high)} of {len(ratios)}"


def figure(row: Json, side: str) -> str:
    return f"{number(statistics.median(row[side]))} {row['unit']}".strip()


def line(row: Json) -> str:
    target = ", ".join(
        f"{sign} {times(row[key])}" for sign, key in [("≥", "at_least"), ("≤", "at_most")] if row[key]
    )
    cells = [
        row["title"] + " †" * row["random_weights"],
        figure(row, "ours"),
        f"{row['against']}: {figure(row, 'baseline')}",
        times(row["ratio"]),
        spread(row),
        target + ("" if is_met(row) else " **missed**"),
    ]
    return f"| {' | '.join(cells)} |"


def limits(name: str, rows: list[Json]) -> Iterator[str]:
    """What `misses.toml` says of the rows that miss their targets."""
    known = tomllib.loads((RESULTS / "misses.toml").read_text()).get(name, {})
    for row in (row for row in rows if not is_met(row)):
        reasons = [reason for pattern, reason in known.items() if re.search(pattern, row["title"])]
        if not reasons:
            print(f"misses.toml does not say what limits {name}: {row['title']}", file=sys.stderr)
        yield reasons[0] if reasons else f"What limits this is not known yet: {row['title']}."


def section(record: Record, measure: Measure) -> str:
    taken, rows = record.measures[measure.name], record.rows(measure.name)
    origin = f"`{measure.name}` was taken at commit {taken['commit']}, on {taken['date']}."
    staleness = "" if record.is_fresh(measure) else " **The code that it runs has changed since.**"
    table = "\n".join([TABLE_HEAD, *map(line, rows)])
    return "\n\n".join(
        [f"## {measure.title}", origin + staleness, table, *dict.fromkeys(limits(measure.name, rows))]
    )


def write(record: Record) -> None:
    machine, possible = record.machine, measures.of_machine(record.machine)
    threads = f" and {machine['threads']} threads" if machine["threads"] else ""
    opening = [
        f"This record is from {machine['os']}, with the `{machine['kernels']}` kernels{threads}. `scripts/benchmark` writes this page from",
        f"[a file]({record.path.name}) that has every sample and version. [Method](method.md) explains the measures and their targets.",
        "A † marks random weights, which show speed and memory and nothing about quality.",
    ]
    parts = [f"# {record.processor}", "\n".join(opening)]
    parts += [section(record, measure) for measure in possible if measure.name in record.measures]
    if absent := [measure.name for measure in possible if measure.name not in record.measures]:
        parts.append(f"## Not taken on this processor\n\n`{'`, `'.join(absent)}`")
    replace(record.path.with_suffix(".md"), "\n\n".join(parts) + "\n")

"""The tables and the charts of benchmark_results/README.md, from the records beside it."""

import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import measures
from harness import Json
from record import RESULTS, Record, code, replace

START, END = "<!-- records -->", "<!-- end of records -->"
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


def line(row: Json) -> str:
    ours, baseline = (
        f"{number(statistics.median(row[side]))} {row['unit']}".strip() for side in ("ours", "baseline")
    )
    target = ", ".join(
        f"{sign} {times(row[key])}" for sign, key in [("≥", "at_least"), ("≤", "at_most")] if row[key]
    )
    cells = [
        row["title"] + " †" * row["random_weights"] + " ‡" * row.get("is_earlier", False),
        ours,
        f"{row['against']}: {baseline}",
        times(row["ratio"]),
        spread(row),
        target + ("" if is_met(row) else " **missed**"),
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: list[Json], path: Path) -> bool:
    """Speeds only, each as how many times faster than its baseline. Says whether there were any."""
    timed = [row for row in reversed(rows) if row["unit"] in ("tokens/s", "sentences/s", "s", "ms")]
    gains = [row["ratio"] if row["unit"].endswith("/s") else 1 / row["ratio"] for row in timed]
    if not timed:
        return False
    labels = [
        f"{row['title']}{' †' * row['random_weights']}, against {row['against']}".replace("`", "")
        for row in timed
    ]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mlxcel", "font.size": 9})
    figure, axes = plt.subplots(figsize=(5, 0.27 * len(timed) + 0.5))
    colours = ["#2b6cb0" if is_met(row) else "#c05621" for row in timed]
    bars = axes.barh(labels, [gain - 1 for gain in gains], left=1, color=colours)
    axes.bar_label(bars, [f"{number(gain)}×" for gain in gains], padding=3)
    axes.set(
        xscale="log", xlim=(0.4, 3 * max(gains)), xlabel="times as fast as the baseline († random weights)"
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, bbox_inches="tight", facecolor="white", metadata={"Date": None, "Creator": None})
    return True


def records() -> list[Record]:
    return [Record.read(path) for path in sorted(RESULTS.glob("*.json"))]


def lacking(record: Record, digest: str) -> list[str]:
    return [name for name in measures.of_machine(record.machine) if not record.has(name, digest)]


def rows_of(record: Record, digest: str) -> list[Json]:
    return [
        row | {"is_earlier": not record.has(name, digest)}
        for name in measures.of_machine(record.machine)
        for row in record.measures.get(name, [])
    ]


def standing(record: Record, digest: str) -> str:
    """Whether the record is whole, and of what code."""
    names, left = list(measures.of_machine(record.machine)), lacking(record, digest)
    current = [name for name in names if name not in left]
    earlier = [name for name in left if name in record.measures]
    absent = [name for name in left if name not in record.measures]
    if not current:
        sentences = ["**All of this record is from earlier code** (‡)."]
    else:
        commit = record.sources[current[-1]]["commit"]
        share = f"{len(current)} of its {len(names)}" if left else f"The record is whole: all {len(names)}"
        sentences = [f"{share} measures are of the sources at commit {commit}."]
        if earlier:
            sentences.append(f"**It mixes code:** from earlier code (‡) are `{'`, `'.join(earlier)}`.")
    if absent:
        sentences.append(f"**It lacks** `{'`, `'.join(absent)}`.")
    return "\n".join(sentences)


def section(record: Record, digest: str) -> str:
    machine, rows, chart = record.machine, rows_of(record, digest), record.path.with_suffix(".svg")
    threads = f", {machine['threads']} threads" if machine["threads"] else ""
    return "\n".join(
        [
            f"## {machine['cpu']}, `{machine['kernels']}` kernels",
            "",
            f"{machine['os']}{threads}, {record.date}. [The record]({record.path.name}) has every sample and version.",
            standing(record, digest),
            "",
            TABLE_HEAD,
            *map(line, rows),
            "",
            "† Random weights. They show speed and memory, and nothing about quality.",
            *(["", f"![The speed ratios of the table]({chart.name})"] if draw(rows, chart) else []),
        ]
    )


def replace_between(path: Path, start: str, end: str, text: str) -> None:
    whole = path.read_text()
    if whole.count(start) != 1 or whole.count(end) != 1:
        sys.exit(f"{path} must hold `{start}` and `{end}`, once each")
    replace(path, whole.split(start)[0] + start + text + end + whole.split(end)[1])


def write() -> None:
    found, digest = records(), code()
    parts = [section(record, digest) for record in found]
    if all(record.machine["device"] != "metal" for record in found):
        parts.insert(
            0, "**No Apple Silicon record exists yet.** Nothing here tells how fast mlxcel is on a Mac."
        )
    replace_between(RESULTS / "README.md", START, END, "\n\n".join(["", *parts, ""]))

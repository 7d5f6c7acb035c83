"""The tables and the charts of benchmark_results/README.md, from the records beside it."""

import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from harness import ROOT, Json

RESULTS = ROOT / "benchmark_results"
START, END = "<!-- records -->", "<!-- end of records -->"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    if ratio < 0.2:
        return f"1/{1 / ratio:.0f}"
    return f"{ratio:.4g}×" if ratio < 1.5 else f"{number(ratio)}×"


def is_met(row: Json) -> bool:
    return (row["at_least"] or 0) <= row["ratio"] <= (row["at_most"] or float("inf"))


def line(row: Json) -> str:
    ours, baseline = (
        f"{number(statistics.median(row[side]))} {row['unit']}".strip() for side in ("ours", "baseline")
    )
    target = ", ".join(
        f"{sign} {times(row[key])}" for sign, key in [("≥", "at_least"), ("≤", "at_most")] if row[key]
    )
    cells = [
        row["title"] + (" †" if row["random_weights"] else ""),
        ours,
        f"{row['against']}: {baseline}",
        times(row["ratio"]),
        target + ("" if is_met(row) else " **missed**"),
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: list[Json], path: Path) -> None:
    """Speeds only, each as how many times faster than its baseline."""
    timed = [row for row in reversed(rows) if row["unit"] in ("tokens/s", "s", "ms")]
    gains = [row["ratio"] if row["unit"] == "tokens/s" else 1 / row["ratio"] for row in timed]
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


def section(path: Path, record: Json) -> str:
    machine, rows = record["machine"], [row for rows in record["measures"].values() for row in rows]
    draw(rows, path.with_suffix(".svg"))
    threads = f", {machine['threads']} threads" if machine["threads"] else ""
    return "\n".join(
        [
            f"## {machine['cpu']}, `{machine['kernels']}` kernels",
            "",
            f"{machine['os']}{threads}, {record['date']}. [The record]({path.name}) has every sample and version.",
            "",
            "| Measure | mlxcel | Baseline | Ratio | Target |",
            "|---|--:|---|--:|---|",
            *map(line, rows),
            "",
            "† Random weights. They show speed and memory, and nothing about quality.",
            "",
            f"![The speed ratios of the table]({path.with_suffix('.svg').name})",
        ]
    )


def write() -> None:
    records = {path: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    parts = [section(path, record) for path, record in records.items()]
    if all(record["machine"]["device"] != "metal" for record in records.values()):
        parts.insert(
            0, "**No Apple Silicon record exists yet.** Nothing here tells how fast mlxcel is on a Mac."
        )
    page = RESULTS / "README.md"
    before, after = page.read_text().split(START)[0], page.read_text().split(END)[1]
    page.write_text("\n\n".join([before + START, *parts, END + after]))

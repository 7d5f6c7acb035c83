"""The figures that other pages show: the benchmarks' opening, the README's, and the manual's table of sizes."""

import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import measures
from harness import ROOT, Json
from measures.calibration import Q4_0
from measures.everyday import MODELS
from measures.everyday_requests import KINDS
from page import figure, number
from record import RESULTS, Record, replace

LLAMA_SERVER, TUNED = "llama.cpp's server", "llama.cpp's server, tuned"
PEERS = re.compile(r"llama\.cpp|mlx-lm|whisper|transformers")
BASELINES = {
    TUNED: "llama.cpp's server with tuned speculation",
    "full logits": "mlxcel computing every row",
    "all": "all experts in memory",
}


@dataclass
class Question:
    """Its answer is the row of `measure` whose title has the pattern `title`, against `baseline`."""

    text: str
    measure: str
    title: str
    baseline: str

    def row(self, record: Record) -> Json | None:
        return find(record, self.measure, self.title, self.baseline)


QUESTIONS = [
    Question("Everyday requests, SmolLM2-1.7B", "everyday", "Whole.*1.7B.*mean", LLAMA_SERVER),
    Question("Everyday requests, SmolLM2-1.7B", "everyday", "Whole.*1.7B.*mean", TUNED),
    Question("Everyday requests, Granite 4.0 350M", "everyday", "Whole.*granite.*mean", LLAMA_SERVER),
    Question("Free chat alone, SmolLM2-1.7B", "everyday", "Whole.*1.7B.*chat", LLAMA_SERVER),
    Question("Editing a file, SmolLM2-1.7B", "mlx_lm_server", "editing", "mlx-lm's server"),
    Question("Free chat, SmolLM2-1.7B", "mlx_lm_server", "chat", "mlx-lm's server"),
    Question("Reading a prompt, 1B shape", "llama_cpp", "Prefill.*1B", "llama.cpp Q4_0"),
    Question("Writing an answer, 1B shape", "llama_cpp", "Decode.*1B", "llama.cpp Q4_0"),
    Question("Reading a prompt, 1B shape", "mlx_lm", "Prefill, batch of 1,.*1B", "mlx-lm"),
    Question("Writing an answer, 1B shape", "mlx_lm", "Decode, batch of 1,.*1B", "mlx-lm"),
    Question("Reading a prompt, 8B shape", "last_row_8b", "Prefill", "full logits"),
    Question("Reading a prompt, 7B shape", "last_row_7b", "Prefill", "full logits"),
    Question("From a new process to the first token, 1B shape", "start", "", "llama.cpp Q4_0"),
    Question("The first token after 1,000 cached ones, SmolLM2-135M", "prefix", "", "a new prefix"),
    Question("Writing eight answers at once, 1B shape", "batch", "", "1 sequence"),
    Question(
        "Writing with half of the experts on the disk, Granite 3.1 1B", "half_of_the_experts", "Decode", "all"
    ),
    Question("KL divergence in 4 bits, calibrated, SmolLM2-135M", "calibration", "KL.*, calibrated", Q4_0),
    Question(
        "KL divergence in 4 bits, calibrated, SmolLM2-360M", "mlx_lm_conversion", "KL", "mlx-lm's conversion"
    ),
]


def find(record: Record, measure: str, title: str, baseline: str) -> Json | None:
    rows = (row for row in record.rows(measure) if row["against"] == baseline)
    return next((row for row in rows if re.search(title, row["title"])), None)


def gain(row: Json) -> float:
    """Above 1 where mlxcel is the better side. More is better of a speed, and less of anything else."""
    return row["ratio"] if row["unit"].endswith(("/s", "real time")) else 1 / row["ratio"]


def times(row: Json | None) -> str:
    return f"{gain(row):.{2 if gain(row) < 10 else 0}f}×" if row else ""


def table(head: list[str], alignment: str, rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [head, *rows]]
    return "\n".join([lines[0], alignment, *lines[1:]])


def hardware(record: Record) -> str:
    threads = record.machine["threads"]
    return f"{threads} cores of an {record.processor}, on Linux" if threads else f"an {record.processor}"


def draw(labels: list[str], rows: list[Json], title: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mlxcel", "font.size": 9})
    chart, axes = plt.subplots(figsize=(4.5, 0.42 * len(rows)))
    gains = list(map(gain, rows))
    colours = ["#2b6cb0" if PEERS.search(row["against"]) else "#a0aec0" for row in rows]
    axes.bar_label(
        axes.barh(labels, [one - 1 for one in gains], left=1, color=colours),
        list(map(times, rows)),
        padding=3,
    )
    axes.set(xscale="log", xlim=(min(gains) / 1.8, max(gains) * 1.8), title=title)
    axes.set_xlabel("times as good: blue against a peer, grey against mlxcel itself")
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20) if min(gains) / 1.8 < tick < max(gains) * 1.8]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, bbox_inches="tight", facecolor="white", metadata={"Date": None, "Creator": None})


def opening(best: Record, records: list[Record]) -> str:
    answers = [(one, row) for one in QUESTIONS if (row := one.row(best))]
    rows, labels = [], []
    for question, row in answers:
        baseline = BASELINES.get(question.baseline, question.baseline)
        rows.append(
            [question.text, figure(row, "ours"), f"{baseline}: {figure(row, 'baseline')}", times(row)]
        )
        labels.append(f"{question.text}\nagainst {baseline}")
    draw(labels, [row for _, row in answers], best.processor, RESULTS / "headline.svg")
    commits = dict.fromkeys(best.measures[question.measure]["commit"] for question, _ in answers)
    has_mac = any(record.machine["device"] == "metal" for record in records)
    links = [f"- [{record.processor}]({record.path.with_suffix('.md').name})" for record in records]
    return "\n\n".join(
        [
            f"These figures are from {hardware(best)}, at commit {', '.join(commits)}."
            + ("" if has_mac else " **No Mac has been measured yet.**"),
            "![A bar for each row of the table below](headline.svg)",
            table(["Work", "mlxcel", "Compared with", "Times as good"], "|---|--:|---|--:|", rows),
            "Each kind of processor has a page with all its figures, and with what limits those that miss their targets:",
            "\n".join(links),
            "## Where a peer wins",
            peer_wins(records),
        ]
    )


def peer_wins(records: list[Record]) -> str:
    rows = [
        [
            row["title"],
            figure(row, "ours"),
            f"{row['against']}: {figure(row, 'baseline')}",
            f"{record.processor}, at commit {taken['commit']}",
        ]
        for record in records
        for taken in record.measures.values()
        for row in taken["rows"]
        if PEERS.search(row["against"]) and gain(row) < 1
    ]
    head = ["Measure", "mlxcel", "The peer", "Measured on"]
    return table(head, "|---|--:|---|---|", rows) if rows else "No peer is ahead in any record."


def everyday(record: Record) -> str:
    def cells(kind: str, baseline: str) -> list[str]:
        return [
            times(find(record, "everyday", f"Whole.*{one.title}, {kind}", baseline))
            for one in MODELS.values()
        ]

    rows = [[kind.capitalize(), *cells(kind, LLAMA_SERVER)] for kind in KINDS.values()]
    rows.append(
        ["**All five kinds** (geometric mean)", *(f"**{cell}**" for cell in cells("geo", LLAMA_SERVER))]
    )
    rows.append(["The same, with llama.cpp's speculation tuned", *cells("geo", TUNED)])
    head = ["Times as fast as llama.cpp's server", *(one.title for one in MODELS.values())]
    lead = (
        f"These figures are from {hardware(record)}. Each request is timed whole, as its client waits for it."
    )
    return f"{lead}\n\n{table(head, '|---|--:|--:|', rows)}"


def last_row(record: Record) -> str:
    llama, qwen = (f"{record.rows(name)[0]['ratio'] - 1:+.1%}" for name in ("last_row_8b", "last_row_7b"))
    return (
        f"Computing only the row that is sampled speeds up the reading of a prompt by **{llama}** at the size of Llama 3.1 8B, and by **{qwen}** at\n"
        f"that of Qwen2.5 7B, with random weights on an {record.processor}. lablup/mlxcel published +7.1% and +7.8% for the same idea, on an M1 Ultra."
    )


def sizes(record: Record) -> str:
    rows = []
    for row in record.rows("sizes"):
        ((flags, bits),) = re.findall(r"(`.*`), (\S+) bits", row["title"])
        plain, calibrated = (
            number(float(f"{statistics.median(row[side]):.2g}")) for side in ("baseline", "ours")
        )
        rows.append([flags, bits, "" if "target" in flags else plain, calibrated])
    head = ["Setting", "Bits a weight", "KL divergence", "With `--calibrate`"]
    return table(head, "|---|--:|--:|--:|", rows)


def fill(path: Path, name: str, text: str) -> None:
    whole, start, end = path.read_text(), f"<!-- {name} -->", f"<!-- end of {name} -->"
    if whole.count(start) != 1 or whole.count(end) != 1:
        sys.exit(f"{path} must hold `{start}` and `{end}`, once each")
    replace(path, f"{whole.split(start)[0]}{start}\n{text}\n{end}{whole.split(end)[1]}")


def write(records: list[Record]) -> None:
    def rank(record: Record) -> tuple[int, str]:
        fresh = sum(map(record.is_fresh, measures.of_machine(record.machine, measures.HEADLINE)))
        return fresh, max(taken["date"] for taken in record.measures.values())

    ranked = sorted(records, key=rank, reverse=True)
    fill(RESULTS / "README.md", "figures", opening(ranked[0], ranked))
    for path, name, needs, text in [
        ("README.md", "everyday", {"everyday"}, everyday),
        ("README.md", "last row", {"last_row_8b", "last_row_7b"}, last_row),
        ("docs/guides/quantisation.md", "sizes", {"sizes"}, sizes),
    ]:
        if best := next((record for record in ranked if needs <= set(record.measures)), None):
            fill(ROOT / path, name, text(best))

"""The headline figures of the project's README, each from the best record that has it."""

import page
from harness import ROOT, Json
from record import Record, code

START, END = "<!-- headline -->", "<!-- end of headline -->"
# Each line has the end of its rows' titles, their baseline, and the prefill gain that lablup/mlxcel published.
LINES = [
    ("Llama 3.1 8B shape, 512 tokens", "full logits", "+7.1%"),
    ("Qwen2.5 7B shape, 512 tokens", "full logits", "+7.8%"),
    ("Llama 3.2 1B shape, 512 tokens", "full logits", None),
    ("Llama 3.2 1B shape", "llama.cpp Q4_0", None),
    ("Llama 3.2 1B shape", "ik_llama.cpp Q4_0", None),
    ("Llama 3.2 1B shape", "mlx-lm", None),
    ("SmolLM2-135M shape", "llama.cpp Q4_0", None),
    ("SmolLM2-135M shape", "ik_llama.cpp Q4_0", None),
    ("SmolLM2 in bf16", "mlx-lm", None),
]


def cell(row: Json | None, published: str | None = None) -> str:
    if not row:
        return ""
    ratio = row["ratio"]
    figure = f"{ratio - 1:+.1%}" if row["against"] == "full logits" else f"{ratio:.{1 + (ratio < 10)}f}×"
    return figure + " ‡" * row["is_earlier"] + (f" (published: {published})" if published else "")


def text(records: list[Record]) -> str:
    """Each line is from the first of `records` that has it. Those are all of one kind of device."""
    is_mac = records[0].machine["device"] == "metal"
    names = {"full logits": "mlxcel with full logits"}
    names |= {} if is_mac else {"mlx-lm": "mlx-lm on MLX's CPU back end"}
    digest = code()
    tables = [{(row["title"], row["against"]): row for row in page.rows_of(one, digest)} for one in records]
    lines = []
    for model, against, published in LINES:
        for record, rows in zip(records, tables, strict=True):
            prefill, decode = (rows.get((f"{phase}, {model}", against)) for phase in ("Prefill", "Decode"))
            if prefill:
                machine = record.machine["cpu"] + ("" if is_mac else f", `{record.machine['kernels']}`")
                figures = [cell(prefill, published), cell(decode)]
                cells = [model.split(",")[0], names.get(against, against), *figures, machine]
                lines.append(f"| {' | '.join(cells)} |")
                break
    return "\n".join(
        [
            *([] if is_mac else ["These figures are from Linux, and say nothing about a Mac."]),
            "[Benchmarks](benchmark_results/README.md) has the method and every figure.",
            "",
            "| Model | Against | Prefill | Decode | Measured on |",
            "|---|---|--:|--:|---|",
            *lines,
            "",
            "A shape has a model's dimensions and random 4-bit weights. The published gains are lablup/mlxcel's, on an M1 Ultra."
            + " ‡ Measured on earlier code." * any("‡" in line for line in lines),
        ]
    )


def write() -> None:
    """Prefers a whole record of this code, then a Mac's, then the newest."""
    digest = code()

    def rank(record: Record) -> tuple[bool, bool, str]:
        return not page.lacking(record, digest), record.machine["device"] == "metal", record.date

    if records := sorted(page.records(), key=rank, reverse=True):
        alike = [one for one in records if one.machine["device"] == records[0].machine["device"]]
        page.replace_between(ROOT / "README.md", START, END, f"\n{text(alike)}\n")

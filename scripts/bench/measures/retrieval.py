"""Embedding sentences, against sentence-transformers."""

import json
import os
import random
from collections.abc import Iterator
from pathlib import Path

from harness import IS_MAC, PAGE, PEER_SCRIPTS, WORK, Row, alternate, column, mlxcel, run, torch_python

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = 1000


def sentences() -> Path:
    """Stretches of the page. Their median is 19 words, and a few have more than 100."""
    words = PAGE.read_text().split()
    chance = random.Random(0)
    lines = []
    for _ in range(SENTENCES):
        count = min(int(chance.lognormvariate(2.9, 0.7)) + 1, 180)
        start = chance.randrange(len(words))
        lines.append(" ".join(words[(start + word) % len(words)] for word in range(count)))
    WORK.mkdir(parents=True, exist_ok=True)
    file = WORK / "sentences.txt"
    file.write_text("\n".join(lines) + "\n")
    return file


def embeddings() -> Iterator[Row]:
    python = torch_python()
    file = sentences()
    threads = os.cpu_count() if IS_MAC else len(os.sched_getaffinity(0))
    # On Metal, MLX chooses the number of threads.
    flags = "" if IS_MAC else f"--threads {threads}"
    script = PEER_SCRIPTS / "with_sentence_transformers.py"
    ours, theirs = alternate(
        6,
        lambda: mlxcel(f"embed {flags}", MINILM, "--file", file),
        lambda: json.loads(run(python, script, MINILM, file, threads)),
    )
    for ours_vector, theirs_vector in zip(ours[0]["embeddings"], theirs[0]["embeddings"], strict=True):
        assert sum(a * b for a, b in zip(ours_vector, theirs_vector, strict=True)) > 0.9999, (
            "the embeddings differ"
        )
    speeds = [[SENTENCES / seconds for seconds in column(side, "seconds")] for side in (ours, theirs)]
    yield Row(
        "Embedding 1,000 sentences of mixed length, all-MiniLM-L6-v2",
        "sentence-transformers on PyTorch",
        "sentences/s",
        speeds[0],
        speeds[1],
        at_least=1.5,
    )

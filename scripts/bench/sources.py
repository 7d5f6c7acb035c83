"""Which sources a measure runs, so that a commit makes only those measures stale that it can affect."""

import hashlib
from fnmatch import fnmatch

from harness import run

# The sources of the binary and the criterion benchmarks.
SOURCES = ["Cargo.toml", "Cargo.lock", "crates"]
SOURCES += [f":(exclude){pattern}" for pattern in ("*/tests/*", "*tests.rs", "*/examples/*", "*.md")]
# What only some measures run, by patterns below crates/. All else is the engine, which every measure
# runs, so a new folder counts for all of them until it is listed here.
PARTS = {
    "text": ["mlxcel-text/*"],
    "server": ["mlxcel-server/src/*", "mlxcel/src/serving/*", "mlxcel-cli/src/commands/serve/*"],
    "vision": ["mlxcel-vision/*", "mlxcel-image/*", "mlxcel-media/*"],
    "speech": ["mlxcel-audio/*", "*/speech/*", "*/speech.rs", "*/transcribe*.rs", "*/transcription.rs"],
    "retrieval": ["*/retrieval/*", "*/retriev*.rs", "*/embedder.rs", "*/reranker.rs"],
    "conversion": ["*/calibration/*", "*/convert/*", "*/convert.rs", "*/perplexity.rs", "*/comparison.rs"],
    "hosts": ["*/distributed/*", "*/hosts/*"],
    "benches": ["*/benches/*"],
    "unmeasured": [
        "mlxcel-hub/*",
        "mlxcel-dispatches/*",
        "*/page/*",
        "*/vendor/*",
        "*/commands/chat/*",
        "*/launch/*",
    ],
}


def runs(path: str, parts: list[str]) -> bool:
    """A file in several parts, such as the server's retrieval, runs only if all of those do."""
    owners = (
        part for part, patterns in PARTS.items() if any(fnmatch(path, f"crates/{one}") for one in patterns)
    )
    return all(owner in parts for owner in owners)


def digest(parts: str) -> str:
    """A digest of the engine's committed sources, and those of the `parts`, which have spaces between them."""
    assert set(parts.split()) <= set(PARTS), parts
    entries = run("git", "ls-files", "--stage", "--", *SOURCES).splitlines()
    used = (entry for entry in entries if runs(entry.split("\t")[1], parts.split()))
    return hashlib.sha256("\n".join(used).encode()).hexdigest()[:12]


def uncommitted() -> str:
    return run("git", "--no-optional-locks", "status", "--porcelain", "-unormal", "--", *SOURCES)

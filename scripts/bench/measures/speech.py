"""Transcription: against whisper.cpp and faster-whisper, in a batch, and over an hour."""

import os
import re
import statistics
import subprocess
import time
import wave
from collections.abc import Callable, Iterator
from functools import partial
from json import loads
from pathlib import Path

from harness import (
    IS_MAC,
    MLXCEL,
    PEER_SCRIPTS,
    ROOT,
    WORK,
    Json,
    Row,
    alternate,
    column,
    converted,
    in_turns,
    peak_resident_bytes,
    peer,
    pulled,
    run,
)

FOLDER = WORK / "speech"
WHISPER_CPP = WORK / "whisper.cpp"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
# For each width of weights: our format, whisper.cpp's file and faster-whisper's type. On a CPU,
# faster-whisper has no floats of 16 bits.
WIDTHS = {"floats": (None, "ggml-model.bin", "float32"), "8 bits": ("8-bit", "q8_0.bin", "int8")}


def speech_python() -> str:
    return peer("SPEECH_PYTHON", "a Python with torch, transformers, faster-whisper and piper-tts")


def threads() -> int:
    return (os.cpu_count() or 1) if IS_MAC else len(os.sched_getaffinity(0))


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower().replace("'", ""))


def script() -> str:
    """The terms of the project's licence, without the numbers, which have several spellings."""
    terms = (ROOT / "LICENSE").read_text().split("1. Definitions.")[1].split("END OF TERMS")[0]
    return " ".join(re.sub(r"\([a-z]+\)|\d+\.?|\"", "", terms).replace("/", " ").split())


def speech() -> Path:
    """About ten minutes of one of Piper's voices, with its noise switched off."""
    file = FOLDER / "speech.wav"
    if not file.exists():
        python = speech_python()
        FOLDER.mkdir(parents=True, exist_ok=True)
        (FOLDER / "script.txt").write_text(script())
        download = [Path(python).with_name("hf"), "download", "rhasspy/piper-voices"]
        run(*download, VOICE, f"{VOICE}.json", "--local-dir", FOLDER)
        manner = "--noise-scale 0 --noise-w-scale 0 --sentence-silence 0.4 --length-scale 1.1".split()
        spoken = FOLDER / "spoken.wav"
        run(python, "-m", "piper", "-m", FOLDER / VOICE, "-i", FOLDER / "script.txt", "-f", spoken, *manner)
        run("ffmpeg", "-i", spoken, "-ar", RATE, file)
    return file


def excerpt(start: int, seconds: int) -> Path:
    """A stretch of the speech, which begins again when it ends."""
    file = FOLDER / f"from-{start}-for-{seconds}.wav"
    with wave.open(str(speech())) as whole, wave.open(str(file), "wb") as part:
        part.setparams(whole.getparams())
        samples = whole.readframes(whole.getnframes())
        end = 2 * RATE * (start + seconds)
        part.writeframes((samples * (end // len(samples) + 1))[2 * RATE * start : end])
    return file


def word_errors(text: str) -> int:
    """The fewest words to add, drop or replace to get the script."""
    heard = words(text)
    costs = list(range(len(heard) + 1))
    for row, word in enumerate(words(script()), 1):
        above, costs = costs, [row]
        for at, other in enumerate(heard):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1]


def timed(*command: object) -> Json:
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout
        text = process.stdout.read()
        peak = peak_resident_bytes(process)
    return {"text": text, "seconds": time.perf_counter() - started, "peak_bytes": peak}


def transcribe(model: Path, *arguments: object) -> Json:
    # On Metal, MLX chooses the number of threads.
    flags = [] if IS_MAC else ["--threads", threads()]
    return timed(MLXCEL, "transcribe", "--model", model, *flags, *arguments)


def peers(size: str, width: str, recording: Path) -> dict[str, Callable[[], Json]]:
    """Each decodes greedily, with timestamps, and detects the language."""
    python, folder, programs = speech_python(), FOLDER / size, WHISPER_CPP / "build/bin"
    if not (programs / "whisper-quantize").exists():
        run(PEER_SCRIPTS / "build_whisper_cpp.sh", WHISPER_CPP)
    if not (folder / "q8_0.bin").exists():
        original = pulled(f"openai/whisper-{size}")
        run(python, PEER_SCRIPTS / "convert_whisper.py", original, WHISPER_CPP / "whisper.cpp", folder)
        run(programs / "whisper-quantize", folder / "ggml-model.bin", folder / "q8_0.bin", "q8_0")
    _, ggml, compute_type = WIDTHS[width]
    flags = f"--threads {threads()} --beam-size 1 --best-of 1 --max-context 0 --language auto --no-prints"

    def whisper_cpp() -> Json:
        result = timed(programs / "whisper-cli", "--model", folder / ggml, *flags.split(), recording)
        return result | {"text": re.sub(r"\[.*?\]", "", result["text"])}

    def faster_whisper(mode: str) -> Json:
        program = PEER_SCRIPTS / "with_faster_whisper.py"
        return loads(run(python, program, folder / compute_type, compute_type, recording, threads(), mode))

    return {
        "whisper.cpp": whisper_cpp,
        "faster-whisper": partial(faster_whisper, "sequential"),
        "faster-whisper in batches": partial(faster_whisper, "batched"),
    }


def ours(size: str, width: str) -> Path:
    original, form = pulled(f"openai/whisper-{size}"), WIDTHS[width][0]
    return converted(original, f"whisper-{size}", form) if form else original


def against_peers(size: str) -> Iterator[Row]:
    recording = speech()
    with wave.open(str(recording)) as file:
        seconds = file.getnframes() / RATE
    for width in WIDTHS:
        sides = peers(size, width, recording)
        # One run on two minutes leaves out the peers that are clearly behind the fastest.
        trial = {name: side()["seconds"] for name, side in peers(size, width, excerpt(0, 120)).items()}
        names = [name for name in sides if trial[name] < 1.15 * min(trial.values())]
        mine, *theirs = in_turns(
            2, [partial(transcribe, ours(size, width), recording), *(sides[name] for name in names)]
        )
        name, fastest = min(
            zip(names, theirs, strict=True), key=lambda side: statistics.mean(column(side[1], "seconds"))
        )
        title = f"Ten minutes of speech, whisper-{size} in {width}"
        speeds = [[seconds / time for time in column(side, "seconds")] for side in (mine, fastest)]
        yield Row(title, name, "× real time", speeds[0], speeds[1], at_least=1.5)
        errors = [[float(word_errors(result["text"])) for result in side] for side in (mine, fastest)]
        yield Row(f"{title}: word errors", name, "words", errors[0], errors[1], at_most=1)


def whisper_base() -> Iterator[Row]:
    yield from against_peers("base")


def whisper_small() -> Iterator[Row]:
    yield from against_peers("small")


def recordings_at_once() -> Iterator[Row]:
    model, files = ours("base", "floats"), [excerpt(60 * minute, 60) for minute in range(8)]
    together, apart = alternate(
        4, lambda: transcribe(model, *files), lambda: transcribe(model, "--batch-size", 1, *files)
    )
    assert IS_MAC or together[0]["text"] == apart[0]["text"], "a batch changed a transcript"
    speeds = [[8 * 60 / time for time in column(side, "seconds")] for side in (together, apart)]
    title = "Eight recordings of a minute at once, whisper-base"
    yield Row(title, "one after another", "× real time", speeds[0], speeds[1], at_least=1.3)


def long_recording() -> Iterator[Row]:
    model, files = ours("tiny", "floats"), [excerpt(0, 3600), excerpt(0, 360)]
    long, short = alternate(2, lambda: transcribe(model, files[0]), lambda: transcribe(model, files[1]))
    title = "An hour's recording, whisper-tiny"
    yield Row(
        f"{title}: time", "six minutes", "s", column(long, "seconds"), column(short, "seconds"), at_most=11
    )
    memory = [column(side, "peak_bytes", 1e-6) for side in (long, short)]
    yield Row(f"{title}: peak memory", "six minutes", "MB", memory[0], memory[1], at_most=1.2)

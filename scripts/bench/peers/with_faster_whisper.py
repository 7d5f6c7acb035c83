"""Transcribes a recording with faster-whisper, and prints the text and the seconds that it took.

Usage: with_faster_whisper.py MODEL TYPE WAV_AT_16_KHZ THREADS sequential|batched
The time includes loading the model and reading the file, but not Python's imports.
"""

import json
import sys
import time
import wave

import numpy
from faster_whisper import BatchedInferencePipeline, WhisperModel


def main() -> None:
    folder, compute_type, path, threads, mode = sys.argv[1:]
    started = time.perf_counter()
    model = WhisperModel(folder, device="cpu", compute_type=compute_type, cpu_threads=int(threads))
    with wave.open(path) as file:
        recording = numpy.frombuffer(file.readframes(file.getnframes()), "int16").astype("float32") / 32768
    greedy = {"beam_size": 1, "best_of": 1, "without_timestamps": False, "condition_on_previous_text": False}
    if mode == "batched":
        segments, _ = BatchedInferencePipeline(model).transcribe(recording, batch_size=8, **greedy)
    else:
        segments, _ = model.transcribe(recording, **greedy)
    text = "".join(segment.text for segment in segments)
    print(json.dumps({"text": text, "seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main()

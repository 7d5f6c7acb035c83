"""Converts a Whisper checkpoint for faster-whisper and for whisper.cpp.

Usage: convert_whisper.py CHECKPOINT WHISPER_CPP_SOURCE FOLDER
"""

import subprocess
import sys
from pathlib import Path

import numpy
from ctranslate2.converters import TransformersConverter
from transformers import WhisperFeatureExtractor


def main() -> None:
    checkpoint, source, folder = map(Path, sys.argv[1:])
    companions = ["tokenizer.json", "preprocessor_config.json"]
    for compute_type in ("float32", "int8"):
        converter = TransformersConverter(str(checkpoint), copy_files=companions)
        converter.convert(str(folder / compute_type), quantization=compute_type, force=True)
    # whisper.cpp's converter looks for the mel filters where OpenAI's package keeps them.
    filters = WhisperFeatureExtractor.from_pretrained(checkpoint).mel_filters.T.astype("float32")
    assets = folder / "whisper/assets"
    assets.mkdir(parents=True, exist_ok=True)
    numpy.savez(assets / "mel_filters.npz", **{f"mel_{len(filters)}": filters})
    script = source / "models/convert-h5-to-ggml.py"
    subprocess.run([sys.executable, script, checkpoint, folder, folder], check=True)


if __name__ == "__main__":
    main()

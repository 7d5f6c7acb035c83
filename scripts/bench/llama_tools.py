"""llama.cpp's programs, its GGUF files of real models, and its server."""

import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from harness import PEER_SCRIPTS, WORK, run, torch_python
from peer_server import peer_server

FOLDER = WORK / "llama.cpp"
# Each has the bits a weight of our format with groups of 64: 4.5 and 8.5.
GGUF_TYPES = {"4-bit": "Q4_0", "8-bit": "Q8_0"}


def llama_program(name: str) -> Path:
    """Builds the program if it is not there."""
    program = FOLDER / "build/bin" / name
    if not program.exists():
        run(PEER_SCRIPTS / "build_llama_cpp.sh", FOLDER, name)
    return program


def gguf_of_floats(original: Path, scratch: Path) -> Path:
    python, floats = torch_python(), scratch / "floats.gguf"
    # Building any program fetches the converter.
    llama_program("llama-quantize")
    # The converter imports sentencepiece even for a model that has another tokenizer.
    run(python, "-m", "pip", "install", "--quiet", "--target", scratch, "sentencepiece")
    converter = FOLDER / "vendor/llama.cpp/convert_hf_to_gguf.py"
    run(python, converter, original, "--outfile", floats, env=os.environ | {"PYTHONPATH": str(scratch)})
    return floats


def gguf(original: Path, name: str, form: str) -> Path:
    file = WORK / f"{name}-{form}.gguf"
    if file.exists():
        return file
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        floats, quantised = gguf_of_floats(original, Path(scratch)), Path(scratch, "quantised.gguf")
        # Without --pure the head would be wider than ours, and so slower.
        run(llama_program("llama-quantize"), "--pure", floats, quantised, GGUF_TYPES[form])
        quantised.replace(file)
    return file


def llama_server(model: Path, *flags: str) -> AbstractContextManager[str]:
    return peer_server(llama_program("llama-server"), "--model", model, *flags)

"""Every measure, in the order of a record's page."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness import Json, Row
from sources import PARTS

from . import (
    adapters,
    calibration,
    engine,
    everyday,
    formats,
    hosts,
    mac,
    peers,
    releases,
    retrieval,
    sampling,
    serving,
    speech,
    streaming,
)


@dataclass
class Measure:
    take: Callable[[], Iterator[Row]]
    title: str
    # The names of the `PARTS` that it runs, beside the engine.
    parts: str = ""
    # The only device that it is for.
    device: str | None = None

    @property
    def name(self) -> str:
        return self.take.__name__


SERVER, CONVERSION = "text server", "text conversion"

HEADLINE = [
    Measure(everyday.everyday, "Everyday requests, beside llama.cpp's server", SERVER, "cpu"),
    Measure(peers.llama_cpp, "Prefill and decode, beside llama.cpp", device="cpu"),
    Measure(mac.mlx_lm_server, "Everyday requests, beside mlx-lm's server", SERVER, "metal"),
    Measure(mac.mlx_lm, "Prefill and decode, beside mlx-lm", device="metal"),
    Measure(engine.last_row_8b, "Computing only the last row, on the 8B shape"),
    Measure(engine.last_row_7b, "Computing only the last row, on the 7B shape"),
    Measure(peers.start, "Starting a process", "text", "cpu"),
    Measure(serving.prefix, "A repeated prefix", SERVER),
    Measure(engine.batch, "A batch of eight"),
    Measure(streaming.half_of_the_experts, "Half of the experts in memory", "text"),
    Measure(calibration.calibration, "Calibrating SmolLM2-135M", CONVERSION, "cpu"),
    Measure(mac.mlx_lm_conversion, "Calibrating, beside mlx-lm's conversion", CONVERSION, "metal"),
]
ON_REQUEST = [
    Measure(peers.ik_llama_cpp, "Prefill and decode, beside ik_llama.cpp", device="cpu"),
    Measure(engine.bandwidth, "Decode, beside the memory's speed"),
    Measure(engine.last_row_1b, "Computing only the last row, on the 1B shape"),
    Measure(engine.families, "Computing only the last row, in Gemma 4", "benches"),
    Measure(everyday.everyday_batches, "Speculative decoding in batches", SERVER),
    Measure(engine.rejected_drafts, "What rejected drafts cost", "text"),
    Measure(sampling.sampling, "What sampling and schemas cost", "text"),
    Measure(calibration.larger_calibrations, "Calibrating larger models", CONVERSION, "cpu"),
    Measure(calibration.calibration_cost, "What calibration costs", CONVERSION),
    Measure(calibration.sizes, "Size against quality", CONVERSION),
    Measure(formats.formats, "The speed of each quantised format"),
    Measure(formats.rounding, "What `--dtype auto` rounds, in each format", CONVERSION),
    Measure(engine.perplexity, "A quantised KV cache", CONVERSION),
    Measure(engine.memory, "Resident memory"),
    Measure(engine.memory_limit, "A memory limit", "text"),
    Measure(streaming.cold_experts, "Experts from a cold disk", "text", "cpu"),
    Measure(streaming.mapped_experts, "Experts from the disk, beside llama.cpp", "text", "cpu"),
    Measure(mac.mlx_lm_experts, "Experts from the disk, beside mlx-lm", device="metal"),
    Measure(streaming.table_on_disk, "An embedding table on the disk", "text"),
    Measure(peers.vision, "Images, beside transformers", "text vision"),
    Measure(retrieval.embeddings, "Embeddings, beside sentence-transformers", "text retrieval"),
    Measure(speech.whisper_base, "whisper-base, beside its peers", "text speech", "cpu"),
    Measure(speech.whisper_small, "whisper-small, beside its peers", "text speech", "cpu"),
    Measure(speech.recordings_at_once, "Several recordings at once", "text speech"),
    Measure(speech.long_recording, "A long recording", "text speech"),
    Measure(serving.restart, "The prefix cache after a restart", SERVER),
    Measure(serving.ollama_route, "Ollama's API, beside OpenAI's", SERVER),
    Measure(serving.soak, "A server under many clients, good and bad", SERVER),
    Measure(adapters.adapter_swap, "Swapping an adapter", SERVER),
    Measure(adapters.adapter_decode, "Several adapters in one batch", SERVER),
    Measure(hosts.hosts, "Two hosts", f"{SERVER} hosts"),
    Measure(engine.layers, "Each kind of layer, beside a Llama's", "benches"),
    Measure(engine.criterion, "Costs that must not grow", "benches"),
    # This leaves the release's binary for the next.
    Measure(releases.cold_build, "A cold build", " ".join(PARTS)),
    Measure(releases.release, "Beside the last release"),
]
MEASURES = HEADLINE + ON_REQUEST


def of_machine(machine: Json, among: list[Measure] = MEASURES) -> list[Measure]:
    return [one for one in among if one.device in (None, machine["device"])]

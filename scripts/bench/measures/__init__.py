"""The measures of a whole record, in the order of its table."""

from collections.abc import Callable, Iterator

from harness import Json, Row

from . import (
    adapters,
    agents,
    batches,
    calibration,
    engine,
    everyday,
    formats,
    hosts,
    peers,
    releases,
    retrieval,
    rollouts,
    sampling,
    serving,
    speech,
    streaming,
)

Measure = Callable[[], Iterator[Row]]

MEASURES: list[Measure] = [
    engine.last_row_8b,
    engine.last_row_7b,
    engine.last_row_1b,
    # This leaves the release's binary for the next two.
    releases.cold_build,
    releases.release,
    releases.release_batch,
    peers.llama_cpp,
    peers.ik_llama_cpp,
    peers.start,
    peers.mlx_lm,
    batches.mlx_lm_batches,
    peers.graph,
    peers.vision,
    retrieval.embeddings,
    speech.whisper_base,
    speech.whisper_small,
    speech.recordings_at_once,
    speech.long_recording,
    engine.bandwidth,
    formats.formats,
    formats.rounding,
    calibration.calibration,
    calibration.larger_calibrations,
    calibration.calibration_cost,
    calibration.sizes,
    engine.memory,
    engine.memory_limit,
    streaming.half_of_the_experts,
    streaming.cold_experts,
    streaming.mapped_experts,
    streaming.table_on_disk,
    engine.perplexity,
    sampling.sampling,
    engine.lookup,
    engine.rejected_drafts,
    everyday.everyday,
    engine.batch,
    serving.prefix,
    serving.soak,
    serving.ollama_route,
    agents.conversation,
    agents.restart,
    adapters.adapter_swap,
    adapters.adapter_decode,
    rollouts.rollouts,
    rollouts.rollouts_in_transformers,
    hosts.hosts,
    engine.families,
    engine.layers,
    engine.criterion,
]
# The llama.cpp builds are for the CPU, and mlx-lm takes too long over a batch there.
ONLY_ON = {
    "llama_cpp": "cpu",
    "ik_llama_cpp": "cpu",
    "start": "cpu",
    "everyday": "cpu",
    "calibration": "cpu",
    "whisper_base": "cpu",
    "whisper_small": "cpu",
    "cold_experts": "cpu",
    "mapped_experts": "cpu",
    "mlx_lm_batches": "metal",
}


def of_machine(machine: Json) -> dict[str, Measure]:
    device = machine["device"]
    return {one.__name__: one for one in MEASURES if ONLY_ON.get(one.__name__, device) == device}

"""Writes one drafter's checkpoint with mlx-vlm, and its logits beside it, for make_drafters.py.

mlx_vlm_drafters.py SCRATCH FOLDER BITS

If FOLDER has a config, that is a DFlash drafter's. If not, SCRATCH has a model with a prediction layer.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_vlm.speculative.drafters import load_drafter
from mlx_vlm.speculative.drafters.mtp_split import get_mtp_splitter
from mlx_vlm.utils import get_model_and_args

GUESSES = 3
GROUP_SIZE = 32


def read(path: Path) -> Any:
    return mx.load(str(path))


def split_layer(source: Path, folder: Path, bits: int) -> None:
    config = json.loads((source / "config.json").read_text())
    # The splitter reads every safetensors file in the folder.
    (source / "inputs.safetensors").unlink()
    text = config.get("text_config", config)
    # Qwen3-Next has one axis of positions, and text has the same position on all three.
    pairs = int(text["head_dim"] * text["rope_parameters"]["partial_rotary_factor"]) // 2
    text["rope_parameters"].setdefault("mrope_section", [pairs, 0, 0])
    (source / "config.json").write_text(json.dumps(config))
    options = {"q_bits": bits, "q_group_size": GROUP_SIZE} if bits else {}
    get_mtp_splitter(source_config=config).split(str(source), str(folder), **options)


def save_dflash(folder: Path, bits: int) -> None:
    config = json.loads((folder / "config.json").read_text())
    family, _ = get_model_and_args(config)
    model = family.Model(family.ModelConfig.from_dict(config))
    random = []
    for name, x in tree_flatten(model.parameters()):
        noise = mx.random.normal(x.shape)
        is_small = x.ndim == 1 or name.endswith("base_kernel")
        scale = 1.0 if "codebook" in name else x.shape[-1] ** -0.5
        random.append((name, (1 + 0.2 * noise if is_small else scale * noise).astype(mx.bfloat16)))
    model.load_weights(random)
    if bits:
        nn.quantize(model, GROUP_SIZE, bits)
        config["quantization"] = {"group_size": GROUP_SIZE, "bits": bits}
        (folder / "config.json").write_text(json.dumps(config) + "\n")
    # The originals store each codebook as a bare tensor.
    tensors = tree_flatten(model.parameters())
    stored = {name.replace("codebook.weight", "codebook"): x for name, x in tensors}
    mx.save_safetensors(str(folder / "model.safetensors"), stored)


def record(drafter: Any, inputs: Any, length: str) -> dict[str, Any]:
    tokens, hidden = inputs[f"{length}.tokens"], inputs[f"{length}.hidden"]
    first = tokens[0, -1].item()
    rows: list[Any] = []

    def head(hidden: Any) -> Any:
        return hidden @ inputs["head"].T

    def choose(logits: Any) -> Any:
        rows.append(logits.reshape(-1, logits.shape[-1]))
        return mx.argmax(logits, axis=-1)

    target = SimpleNamespace(
        embed_tokens=lambda ids: inputs["embedding"][ids],
        lm_head=head,
        config={"hidden_size": hidden.shape[-1], "vocab_size": len(inputs["head"])},
        layers=inputs[f"{length}.layers"],
        rollback_speculative_cache=None,
    )
    cache = drafter.reset(target)
    if hasattr(drafter, "prefill_from_target_hidden"):
        drafter.prefill_from_target_hidden(tokens[:, :-1], hidden, first, choose, greedy=False)
        drafter.draft_block(first, hidden[:, -1:], None, GUESSES + 1, choose, greedy=False)
    else:
        taps = mx.concatenate([target.layers[index] for index in drafter.config.target_layer_ids], -1)
        sampler: Any = choose
        sampler.sample_proposal = choose
        drafter.draft_block(first, taps, cache, GUESSES + 1, sampler)
    logits = mx.concatenate(rows)
    # DFlash 2 shows its sampler only each position's candidates, in no order.
    if hasattr(drafter, "candidate_selector"):
        logits = mx.sort(logits, axis=-1)
    return {f"{length}.tokens": tokens, f"{length}.logits": logits}


def main(scratch: Path, folder: Path, bits: int) -> None:
    mx.random.seed(0)
    inputs = read(scratch / "inputs.safetensors")
    mx.eval(inputs)
    if (folder / "config.json").exists():
        save_dflash(folder, bits)
    else:
        split_layer(scratch, folder, bits)
    drafter: Any = load_drafter(str(folder))[0]
    drafter.set_dtype(mx.float32)
    recorded: dict[str, Any] = {}
    for length in (name.removesuffix(".tokens") for name in inputs if name.endswith(".tokens")):
        recorded |= record(drafter, inputs, length)
    mx.save_safetensors(f"{folder}.safetensors", recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))

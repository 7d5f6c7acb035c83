"""mlx-vlm's logits for a checkpoint's prediction layer, for make_predictions.py.

mlx_vlm_predictions.py CHECKPOINT SCRATCH OUT GUESSES
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel


def read(path: Path) -> Any:
    return mx.load(str(path))


def main(checkpoint: Path, scratch: Path, out: str, guesses: int) -> None:
    inputs = read(scratch / "inputs.safetensors")
    text = json.loads((scratch / "config.json").read_text())
    # Qwen3-Next has one axis of positions, and text has the same position on all three.
    pairs = int(text["head_dim"] * text["rope_parameters"]["partial_rotary_factor"]) // 2
    text["rope_parameters"].setdefault("mrope_section", [pairs, 0, 0])
    drafter = Qwen3_5MTPDraftModel(Qwen3_5MTPConfig.from_dict({"text_config": text}))
    stored = read(checkpoint / "model.safetensors")
    own = {name: x.astype(mx.float32) for name, x in stored.items() if name.startswith("mtp.")}
    drafter.load_weights(list(drafter.sanitize(own).items()))
    drafter.eval()

    rows: list[Any] = []

    def head(hidden: Any) -> Any:
        rows.append(hidden[0] @ inputs["head"].T)
        return rows[-1][None]

    target = SimpleNamespace(embed_tokens=lambda ids: inputs["embedding"][ids], lm_head=head)
    recorded: dict[str, Any] = {}
    for length in (name.removesuffix(".tokens") for name in inputs if name.endswith(".tokens")):
        tokens, hidden = inputs[f"{length}.tokens"], inputs[f"{length}.hidden"]
        first = tokens[0, -1].item()
        rows.clear()
        drafter.reset(target)
        drafter.prefill_from_target_hidden(tokens[:, :-1], hidden, first, None, greedy=True)
        drafter.draft_block(first, hidden[:, -1:], None, guesses + 1, None, greedy=True)
        recorded |= {f"{length}.tokens": tokens, f"{length}.logits": mx.concatenate(rows)}
    mx.save_safetensors(out, recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))

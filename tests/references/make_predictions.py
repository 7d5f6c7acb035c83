#!/usr/bin/env python3
"""Record the logits of Qwen's prediction layers and of Gemma 4's assistants.

    make_predictions.py FIXTURES --mlx-python PYTHON

Writes FIXTURES/predictions. Hidden states, keys and values are transformers' in float32, as are the
assistants' logits. The prediction layers' are mlx-vlm's, so PYTHON is an interpreter that has it.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers as hf
from common import Json, load, random_prompt, read_json, write_json
from recipe import around_defaults
from safetensors.torch import save_file

GUESSES = 3
# Within the models' sliding windows, and far past them.
PROMPT_LENGTHS = [3, 40]
QWEN = {
    "qwen3_5-other": hf.AutoModelForImageTextToText,
    "qwen3_5_moe-other": hf.AutoModelForImageTextToText,
    "qwen3_next-other": hf.AutoModelForCausalLM,
}
ASSISTANTS: dict[str, Json] = {
    "gemma4_text": {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3},
    "gemma4_text-moe": {"tie_word_embeddings": False},
}


def record_qwen(folder: Path, out: Path, mlx_python: str) -> None:
    config = hf.AutoConfig.from_pretrained(folder)
    config.get_text_config().hidden_act = "silu"  # mlx-vlm has no other
    model = QWEN[folder.name].from_pretrained(folder, config=config, dtype=torch.float32).eval()
    inputs: dict[str, torch.Tensor] = {}
    for length in PROMPT_LENGTHS:
        prompt = torch.tensor([random_prompt(length)])
        hidden = model.model(input_ids=prompt).last_hidden_state
        first = model.lm_head(hidden[:, -1:]).argmax(-1)
        inputs |= {f"{length}.tokens": torch.cat([prompt, first], 1).int(), f"{length}.hidden": hidden}
    inputs["embedding"] = model.get_input_embeddings().weight.clone()
    inputs["head"] = model.lm_head.weight.clone()
    with tempfile.TemporaryDirectory() as scratch:
        save_file(inputs, Path(scratch) / "inputs.safetensors")
        write_json(Path(scratch) / "config.json", model.config.get_text_config().to_dict())
        oracle = Path(__file__).with_name("mlx_vlm_predictions.py")
        subprocess.run([mlx_python, oracle, folder, scratch, out, str(GUESSES)], check=True)


def save_assistant(target: Json, own: Json, folder: Path) -> hf.PreTrainedModel:
    text = target | {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2 * target["num_attention_heads"],
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "tie_word_embeddings": own.get("tie_word_embeddings", True),
    }
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": target["hidden_size"]}
    config |= own | {"text_config": text}
    folder.mkdir()
    write_json(folder / "config.json", config)
    model = hf.Gemma4AssistantForCausalLM(hf.AutoConfig.from_pretrained(folder))
    around_defaults(model)
    if model.masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))
    model.to(torch.bfloat16).save_pretrained(folder)
    write_json(folder / "config.json", config)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return load(hf.Gemma4AssistantForCausalLM, folder)


def record_gemma(folder: Path, out: Path) -> None:
    model = load(hf.AutoModelForCausalLM, folder)
    assistant_folder = out.with_name(f"{folder.name}-assistant")
    assistant = save_assistant(read_json(folder / "config.json"), ASSISTANTS[folder.name], assistant_folder)
    recorded: dict[str, torch.Tensor] = {}
    for length in PROMPT_LENGTHS:
        tokens = random_prompt(length)
        output = model(torch.tensor([tokens]), output_hidden_states=True, return_shared_kv_states=True)
        hidden = output.hidden_states[-1][:, -1:]
        tokens.append(int(output.logits[0, -1].argmax()))
        # What transformers' cache keeps of a window for the next token.
        kept = model.config.sliding_window - 1
        seen = dict(output.shared_kv_states)
        seen["sliding_attention"] = tuple(x[:, :, -kept:] for x in seen["sliding_attention"])
        token, rows = torch.tensor([tokens[-1:]]), []
        for _ in range(GUESSES):
            both = torch.cat([model.get_input_embeddings()(token), hidden], -1)
            guess = assistant(
                inputs_embeds=both, position_ids=torch.tensor([[length]]), shared_kv_states=seen
            )
            token, hidden = guess.logits.argmax(-1), guess.last_hidden_state
            rows.append(guess.logits[0])
        recorded |= {f"{length}.tokens": torch.tensor([tokens]).int(), f"{length}.logits": torch.cat(rows)}
    save_file(recorded, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("--mlx-python", required=True)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    out = args.fixtures / "predictions"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for name in [*QWEN, *ASSISTANTS]:
        torch.manual_seed(0)
        folder, recorded = args.fixtures / "checkpoints" / name, out / f"{name}.safetensors"
        if name in QWEN:
            record_qwen(folder, recorded, args.mlx_python)
        else:
            record_gemma(folder, recorded)
    with_tower = read_json(args.fixtures / "checkpoints/gemma4/config.json")["text_config"]
    save_assistant(with_tower, {}, out / "gemma4-assistant")


if __name__ == "__main__":
    main()

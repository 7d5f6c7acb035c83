#!/usr/bin/env python3
"""Save an adapter for every family with PEFT, and record what PEFT computes with it in float32.

    make_adapters.py FIXTURES [NAME ...]

Writes FIXTURES/adapters/peft-*. Needs torch, transformers and peft; make_mlx_adapters.py writes mlx-lm's.
"""

import argparse
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import transformers as hf
from common import (
    Forward,
    Json,
    greedy,
    ids_flag,
    in_chunks,
    load,
    longest,
    random_prompt,
    read_json,
    with_scores,
    write_json,
)
from recipes import RECIPES

TOLERANCE = 2e-3
NOT_TEXT = re.compile(r"vision|visual|audio|projector|connector")


@dataclass
class Adapter:
    """Without `target_modules`, it adapts every matrix of the text model but those that `skips` finds."""

    base: str
    settings: Json = field(default_factory=dict)
    skips: str = "^$"
    # transformers reads some weights past their modules, so that only a merge adapts them.
    is_merged: bool = False


def dora(base: str, skips: str = "^$") -> Adapter:
    """PEFT has no DoRA for parameters, and mlxcel none for embeddings."""
    return Adapter(base, {"use_dora": True, "target_parameters": None}, f"embed_tokens|lm_head|{skips}")


FAMILIES = [
    *("cohere2", "deepseek_v3", "gemma2", "gemma3", "gemma4", "gemma4_text-moe", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "idefics3", "lfm2", "lfm2_moe", "llama", "llama4_text", "llava", "minimax_m2", "ministral3"),
    *(
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5_moe",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
    ),
    *("granite", "granitemoe"),
    *("cohere2_moe", "flint", "kimi_k25", "lfm3", "mistral4", "prism_hadamard_qwen35", "smollm3"),
    *("bailing_hybrid", "glm5_next_text", "glm_moe_dsa", "qwen4_text"),
    "qwen3_next-other",
    "qwen3_vl_moe",
]
ADAPTERS = {name: Adapter(name) for name in FAMILIES} | {
    "jamba": Adapter("jamba", is_merged=True),
    "nemotron_h": Adapter("nemotron_h", skips="out_proj"),
    "granitemoehybrid": Adapter("granitemoehybrid", skips="out_proj"),
    # PEFT misses the shared experts' tensors when it reads its own file back.
    "laguna": Adapter("laguna", skips="shared_experts"),
    # PEFT adds an update after the norm of these embeddings, but merges it before.
    "muse_glimmer": Adapter("muse_glimmer_text", skips="embed_tokens"),
    "inkling2_loop_text": Adapter("inkling2_loop_text", skips="embed_tokens|sconv"),
    "qwen4_exp_text": Adapter("qwen4_exp_text", skips="ngram_embedding"),
    "deepseek_v4": Adapter("deepseek_v4-other"),
    "dora-joined": dora("granitemoehybrid-dense", "out_proj"),
    "dora-biases": dora("qwen2"),
    "dora-interleaved": dora("qwen3_next", "mlp"),
    "dora-latent": dora("deepseek_v3", "mlp"),
    "patterns": Adapter(
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\.down_proj": 5, "proj": 7},
            "alpha_pattern": {"v_proj": 6, r"^model\.layers\.0\.mlp\.(gate|up)_proj": 1},
        },
        "embed_tokens|lm_head|k_proj",
    ),
    "biases": Adapter(
        "qwen2", {"target_modules": ["q_proj", "v_proj"], "bias": "lora_only", "lora_bias": True}
    ),
    "tied": Adapter("gemma2", {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True}),
    "tied-saved": Adapter(
        "qwen2", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"], "ensure_weight_tying": True}
    ),
    "mica": Adapter("llama", {"target_modules": ["o_proj", "v_proj"], "init_lora_weights": "mica"}),
    "velora": Adapter("llama", {"target_modules": ["o_proj", "v_proj"], "velora_config": {"num_groups": 4}}),
    "monteclora": Adapter("llama", {"target_modules": ["o_proj", "v_proj"], "monteclora_config": {}}),
    "saved-head": Adapter("qwen3", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}),
    "saved-embedding": Adapter("llama", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}),
}


def load_base(folder: Path) -> hf.PreTrainedModel:
    if folder.name in RECIPES:
        return RECIPES[folder.name].reload(folder)
    sees = "vision_config" in read_json(folder / "config.json")
    return load(hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM, folder)


def every_matrix(model: torch.nn.Module, skips: str) -> Json:
    def is_wanted(name: str) -> bool:
        return not (NOT_TEXT.search(name) or re.search(skips, name))

    def is_plain(module: torch.nn.Module) -> bool:
        return type(module) is torch.nn.Linear or isinstance(module, torch.nn.Embedding)

    modules = [name for name, module in model.named_modules() if is_plain(module) and is_wanted(name)]
    parameters = [
        name
        for name, _ in model.named_parameters()
        if re.search(r"\.experts\.\w+_proj$|\.(gate|router)\.weight$", name)
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        and is_wanted(name)
    ]
    return {"target_modules": "|".join(map(re.escape, modules)), "target_parameters": parameters or None}


def save(adapter: Adapter, base: Path, folder: Path) -> None:
    model = load_base(base)
    targets = {} if "target_modules" in adapter.settings else every_matrix(model, adapter.skips)
    config = peft.LoraConfig(**({"r": 2, "lora_alpha": 3} | targets | adapter.settings))
    model = peft.get_peft_model(model, config)
    for name, p in model.named_parameters():
        if re.search(r"lora_B|lora_embedding", name):
            p.copy_(0.15 * torch.randn(p.shape))
        elif "lora_A" in name and not p.any():
            p.copy_(0.15 * torch.randn(p.shape))
        elif p.requires_grad and "lora_A" not in name:
            p.mul_(1 + 0.2 * torch.randn(p.shape))
    model.peft_config["default"].base_model_name_or_path = adapter.base
    with tempfile.TemporaryDirectory() as saved:
        model.to(torch.bfloat16).save_pretrained(saved, save_embedding_layers=False)
        folder.mkdir(parents=True)
        shutil.copy(Path(saved, "adapter_model.safetensors"), folder)
        write_json(folder / "adapter_config.json", read_json(Path(saved, "adapter_config.json")))


def forward_of(model: torch.nn.Module) -> Forward:
    return lambda ids: model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def make_cases(base: Path, folder: Path, is_merged: bool) -> list[Json]:
    model = peft.PeftModel.from_pretrained(load_base(base), folder).eval()
    forward = forward_of(model.merge_and_unload() if is_merged else model)
    common = {"base": f"../../checkpoints/{base.name}", "tolerance": TOLERANCE}
    prompts = (random_prompt(23) for _ in range(8))
    case = longest({"prompt": ids, "expect": greedy(forward, ids, 4)} for ids in prompts)
    prompt = case.pop("prompt")
    case |= common | {"args": ids_flag(prompt)}
    moved = (forward(prompt) - forward_of(load_base(base))(prompt)).abs().median()
    assert moved > 25 * TOLERANCE, f"{folder.name} moves the median logit by only {moved}"
    return [case, in_chunks(with_scores(case, forward, prompt))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in args.names or ADAPTERS:
        adapter = ADAPTERS[name]
        base, folder = (
            args.fixtures / "checkpoints" / adapter.base,
            args.fixtures / "adapters" / f"peft-{name}",
        )
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        save(adapter, base, folder)
        write_json(folder / "cases.json", make_cases(base, folder, adapter.is_merged))


if __name__ == "__main__":
    main()

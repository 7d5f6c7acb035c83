#!/usr/bin/env python3
"""Count on Linux the dispatches and barriers that Metal would run for a decode layer, beside mlx-lm's.

It fails if a layer takes more dispatches than its limit, or more barriers than mlx-lm's. It needs g++, and
a Python with .ci/requirements.txt. The models are random, in 4 bits, with real head widths.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/checkpoints"
BARRIER = "|"
# A step is the difference between two runs of these lengths, and a layer between two models of these depths.
TOKENS = (4, 5)
DEPTHS = (1, 3)

Json = dict[str, Any]
HEADS = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
# For the families that take a head's width from the model's.
WIDE = {"hidden_size": 512, "head_dim": 64}
UNSCALED = {"rope_scaling": None}
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}


@dataclass
class Layer:
    """A kind of layer: the fixture that has it, the changes to its config, and its most dispatches alone."""

    fixture: str
    changes: Json
    limit: int


def layers(depth: int) -> dict[str, Layer]:
    """Each kind, in a model with `depth` such layers before its last."""

    def of_type(kind: str) -> Json:
        return {"layer_types": [kind] * depth + ["full_attention"]}

    plain = HEADS | {"num_hidden_layers": depth + 1}
    mixture = plain | EXPERTS | {"num_experts": 16}
    balanced = plain | EXPERTS | {"n_routed_experts": 16, "first_k_dense_replace": 0}
    local = plain | EXPERTS | {"num_local_experts": 16, "intermediate_size": 64}
    delta = of_type("linear_attention") | {
        "head_dim": 256,
        "full_attention_interval": depth + 1,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 64,
    }
    gemma = of_type("sliding_attention") | {
        "intermediate_size": 128,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
    }
    mamba = {
        "hybrid_override_pattern": "M" * depth + "*-",
        "num_hidden_layers": depth + 2,
        "ssm_state_size": 128,
        "mamba_head_dim": 64,
        "moe_intermediate_size": 64,
    }
    oss = of_type("sliding_attention") | {"head_dim": 64, "sliding_window": 128}
    lfm2 = of_type("conv") | {"block_dim": 512, "block_multiple_of": 64}
    pair = {
        "layer_types": ["linear_attention", "full_attention"] * depth,
        "full_attention_interval": 2,
        "num_hidden_layers": 2 * depth,
    }
    latent = {
        "num_key_value_heads": 8,
        "q_lora_rank": 64,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    jamba = {
        "attn_layer_period": depth + 1,
        "attn_layer_offset": depth,
        "mamba_dt_rank": 64,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    }
    laguna = of_type("sliding_attention") | {
        "sliding_window": 512,
        "num_attention_heads_per_layer": None,
        "mlp_layer_types": ["sparse"] * (depth + 1),
        "shared_expert_intermediate_size": 64,
    }
    muse = of_type("sliding_attention") | {"sliding_window": 512, "layer_rope_theta": [5e5] * depth + [0]}
    kda = {
        "layer_group_size": depth + 1,
        "first_k_dense_replace": 0,
        "moe_shared_expert_intermediate_size": 64,
    }
    # Every prompt is longer than this budget.
    indexed = {"index_topk": 2, "index_head_dim": 128, "indexer_types": None, "head_dim": 64}
    windows = {"sliding_window": 512, "sliding_window_pattern": depth + 1}
    return {
        "llama": Layer("llama", plain | UNSCALED, 13),
        "phi3": Layer("phi3", plain | WIDE | UNSCALED, 16),
        "cohere2": Layer("cohere2", plain | WIDE | windows, 12),
        "qwen3": Layer("qwen3", plain | UNSCALED, 16),
        "qwen3_moe": Layer("qwen3_moe", mixture | UNSCALED | {"mlp_only_layers": []}, 20),
        "qwen3_5_moe": Layer("qwen3_5_moe_text", mixture | delta, 28),
        # A delta layer and an attention layer, since mlx-lm builds no model with more of the latter.
        "qwen3_5_moe_pair": Layer("qwen3_5_moe_text", mixture | delta | pair, 54),
        "gemma3": Layer("gemma3_text", plain | windows | UNSCALED, 18),
        "gemma4": Layer("gemma4_text", plain | gemma, 19),
        "gemma4_moe": Layer("gemma4_text-moe", mixture | gemma | {"top_k_experts": 4}, 34),
        "gpt_oss": Layer("gpt_oss", local | oss, 25),
        "deepseek_v3": Layer("deepseek_v3", balanced | latent, 42),
        "glm4_moe": Layer("glm4_moe", balanced, 28),
        "granitemoe": Layer("granitemoe", local | WIDE, 17),
        "minimax_m2": Layer("minimax_m2", local | {"rotary_dim": 64}, 23),
        "laguna": Layer("laguna", mixture | laguna, 28),
        "mistral4": Layer("mistral4", balanced | latent, 35),
        "muse_glimmer": Layer("muse_glimmer", plain | muse, 19),
        "kda": Layer("bailing_hybrid", mixture | latent | kda, 42),
        "glm_moe_dsa": Layer("glm_moe_dsa", balanced | latent | indexed, 59),
        "mamba1": Layer("jamba", plain | WIDE | jamba, 25),
        "mamba2": Layer("nemotron_h", plain | mamba, 16),
        "lfm2": Layer("lfm2", plain | WIDE | lfm2, 14),
    }


def make_model(layer: Layer, folder: Path) -> Path:
    config = json.loads((FIXTURES / layer.fixture / "config.json").read_text())
    # As mlx-lm's conversions have it, with the text model's fields at the top.
    config = config.get("text_config", config) | {"model_type": config["model_type"]} | layer.changes
    if config["model_type"] == "qwen3_5_moe_text":
        config = {"model_type": "qwen3_5_moe", "text_config": config, "tie_word_embeddings": False}
    model_class, arguments = _get_classes(config)
    # mlx-lm edits the config that it is given.
    model = model_class(arguments.from_dict(json.loads(json.dumps(config))))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=64, bits=4)
    folder.mkdir()
    mx.save_safetensors(
        folder / "model.safetensors", dict(tree_flatten(model.parameters())), {"format": "mlx"}
    )
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "llama" / file, folder)
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": 64, "bits": 4}}))
    return folder


def build_counters(binary: Path, scratch: Path) -> tuple[Path, Path]:
    """The counter for mlxcel and for mlx-lm, each of which links its own copy of MLX."""
    linked = re.findall(r"=> (\S+)/lib/libmlx\.so", subprocess.check_output(["ldd", binary], text=True))[0]
    source, unit = ROOT / "crates/mlxcel-dispatches/src/counter.cpp", scratch / "counter.o"
    flags = ["-std=c++20", "-DNDEBUG", "-fPIC", f"-I{linked}/include"]
    subprocess.run(["g++", *flags, "-c", source, "-o", unit], check=True)

    def link(name: str, mlx: Path) -> Path:
        flags = [f"-L{mlx}/lib", "-lmlx", f"-Wl,-rpath,{mlx}/lib"]
        subprocess.run(["g++", "-shared", unit, "-o", scratch / name, *flags], check=True)
        return scratch / name

    return link("ours.so", Path(linked)), link("theirs.so", Path(mx.__file__).parent)


@dataclass
class Run:
    """One generation, whose dispatches go to a log for each engine."""

    model: Path
    batch: int
    tokens: int

    def prompts(self) -> list[list[int]]:
        """They differ in length, so that a batch needs a mask and a position for each row."""
        return [list(range(20 + row, 23 + row + row % 3)) for row in range(self.batch)]

    def log(self, engine: str) -> Path:
        return self.model / f"{engine}-{self.batch}-{self.tokens}.log"


def run_mlxcel(binary: Path, counter: Path, run: Run) -> None:
    flags = f"--batch - --ignore-eos --temp 0 --no-speculation -n {run.tokens}".split()
    env = {"MLXCEL_KERNELS": "mlx", "MLXCEL_COMPILE": "1", "LD_PRELOAD": str(counter)}
    done = subprocess.run(
        [binary, "generate", "-m", run.model, *flags],
        input="\n".join(json.dumps({"prompt_ids": ids}) for ids in run.prompts()),
        env=os.environ | env | {"DISPATCH_LOG": str(run.log("mlxcel"))},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def run_mlx_lm(counter: Path, runs: list[Run]) -> None:
    jobs = [[str(run.model), run.prompts(), run.tokens, str(run.log("mlx-lm"))] for run in runs]
    script = ROOT / "scripts/check/decode_with_mlx_lm.py"
    env = os.environ | {"LD_PRELOAD": str(counter)}
    subprocess.run([sys.executable, script], input=json.dumps(jobs), env=env, text=True, check=True)


def in_one_layer(engine: str, models: list[Path], batch: int) -> dict[str, float]:
    """How often each dispatch, and a barrier, occurs in one layer of one step."""
    words = Counter[str]()
    for model, model_sign in zip(models, (-1, 1), strict=True):
        for tokens, sign in zip(TOKENS, (-model_sign, model_sign), strict=True):
            for word in Run(model, batch, tokens).log(engine).read_text().split():
                words[word] += sign
    return {word: count / (DEPTHS[1] - DEPTHS[0]) for word, count in sorted(words.items()) if count}


def report(name: str, models: list[Path], batch: int, lists_names: bool) -> list[str]:
    """Prints a row of the table, and returns its faults."""
    counts = [in_one_layer(engine, models, batch) for engine in ("mlxcel", "mlx-lm")]
    barriers = [count.pop(BARRIER, 0) for count in counts]
    dispatches = [sum(count.values()) for count in counts]
    cells = [f"{launched:g} / {waits:g}" for launched, waits in zip(dispatches, barriers, strict=True)]
    if lists_names:
        cells += [", ".join(f"{times:g} {word}" for word, times in count.items()) for count in counts]
    print("|", " | ".join([name, str(batch), *cells]), "|")
    limit = layers(1)[name].limit
    checks = [
        (min(barriers) > 0, "an engine was not counted"),
        (batch > 1 or dispatches[0] <= limit, f"more than {limit} dispatches"),
        (barriers[0] <= barriers[1], "more barriers than mlx-lm"),
    ]
    return [f"{name}, batch of {batch}: {fault}" for holds, fault in checks if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, nargs="?", default=ROOT / "target/release/mlxcel")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8], help="the batch sizes")
    parser.add_argument("--only", nargs="+", choices=list(layers(1)), default=list(layers(1)))
    parser.add_argument("--names", action="store_true", help="also list each engine's dispatches")
    args = parser.parse_args()
    binary = args.binary.resolve()
    if sys.platform != "linux":
        parser.error("the counter runs on Linux only")
    if not binary.is_file():
        parser.error(f"there is no {binary}; run `cargo build --release`")
    if min(args.batch) < 1:
        parser.error("a batch has at least one sequence")
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = build_counters(binary, Path(scratch))
        models = {
            name: [make_model(layers(depth)[name], Path(scratch, f"{name}-{depth}")) for depth in DEPTHS]
            for name in args.only
        }
        folders = [folder for pair in models.values() for folder in pair]
        runs = [Run(folder, batch, tokens) for folder in folders for batch in args.batch for tokens in TOKENS]
        for run in runs:
            run_mlxcel(binary, ours, run)
        run_mlx_lm(theirs, runs)

        titles = ["Layer", "Batch", "mlxcel", "mlx-lm"] + ["mlxcel's dispatches", "mlx-lm's"] * args.names
        print("Dispatches / barriers in one decode layer\n")
        print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
        rows = [
            report(name, pair, batch, args.names) for name, pair in models.items() for batch in args.batch
        ]
    sys.exit("\n".join(fault for faults in rows for fault in faults) or None)


if __name__ == "__main__":
    main()

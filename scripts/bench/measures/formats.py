"""Each way to quantise, against bf16."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlx.core as mx
from harness import FORMATS, PAGE, SMOLLM2_360M, WORK, Row, bench, column, converted, in_turns, mlxcel, pulled

EXPERTS = {
    "model_type": "mixtral",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": True,
}


def mixture() -> Path:
    """A bf16 model with random weights, nearly all of them in experts."""
    folder = WORK / "experts"
    if (folder / "config.json").exists():
        return folder
    shapes = {"model.embed_tokens": (4096, 1024), "model.norm": (1024,)}
    for layer in (f"model.layers.{index}" for index in range(4)):
        shapes |= {f"{layer}.{name}_layernorm": (1024,) for name in ("input", "post_attention")}
        outputs = {"q": 1024, "k": 256, "v": 256, "o": 1024}
        shapes |= {f"{layer}.self_attn.{name}_proj": (size, 1024) for name, size in outputs.items()}
        shapes[f"{layer}.block_sparse_moe.gate"] = (16, 1024)
        for name in ("gate", "up", "down"):
            shapes[f"{layer}.block_sparse_moe.switch_mlp.{name}_proj"] = (16, 1024, 1024)
    noise = {shape: (mx.random.normal(shape) / 32).astype(mx.bfloat16) for shape in set(shapes.values())}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{name}.weight": noise[shape] for name, shape in shapes.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(EXPERTS))
    return folder


def formats() -> Iterator[Row]:
    for title, name, original in [
        ("SmolLM2-360M", "smollm2-360m", pulled(SMOLLM2_360M)),
        ("4 of 16 experts", "experts", mixture()),
    ]:
        models = [original, *(converted(original, name, form) for form in FORMATS)]
        baseline, *others = in_turns(6, [partial(bench, model, 256, 32) for model in models])
        for phase, target in [("decode", 1.3), ("prefill", 0.8)]:
            for form, results in zip(FORMATS, others, strict=True):
                speeds = column(results, f"{phase}_tps"), column(baseline, f"{phase}_tps")
                yield Row(
                    f"{phase.capitalize()}, {title}, {form}",
                    "bf16",
                    "tokens/s",
                    *speeds,
                    at_least=target,
                    random_weights=name == "experts",
                )


def rounding() -> Iterator[Row]:
    for form in FORMATS:
        model = converted(pulled(SMOLLM2_360M), "smollm2-360m", form)
        auto, exact = (
            [mlxcel(f"perplexity --dtype {dtype}", model, PAGE)["perplexity"]] for dtype in ("auto", "f32")
        )
        yield Row(
            f"Perplexity, SmolLM2-360M, {form}, `--dtype auto`",
            "`f32`",
            "",
            auto,
            exact,
            at_least=0.99,
            at_most=1.01,
        )

"""LoRA adapters in a server: swapping one in, and decoding with several at once."""

import json
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
from harness import ROOT, SHAPES, WORK, Json, Row, alternate, column, twin

from .serving import post, server

SHAPE = "llama-3.2-1b"
FOLDER = WORK / "adapters"
RANK = 16
ADAPTERS = 4
SEQUENCES = 8
TOKENS = 64


def base() -> Path:
    """A random-weight model, with a tokenizer so that it can be served."""
    folder = FOLDER / "base"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "tests/fixtures/checkpoints/llama/tokenizer.json", folder)
    for file in twin(SHAPE).iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return folder


def adapter(seed: int) -> Path:
    """Random factors for all seven projections of each layer, in f32 as PEFT saves them."""
    folder = FOLDER / f"rank-{RANK}-{seed}"
    if (folder / "adapter_config.json").exists():
        return folder
    config = json.loads((twin(SHAPE) / "config.json").read_text())
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (keys, width) for name in "kv"}
    shapes |= {
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    mx.random.seed(seed)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.01 * mx.random.normal((RANK, inputs))
            tensors[f"{module}.lora_B.weight"] = 0.01 * mx.random.normal((outputs, RANK))
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), tensors)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK})
    )
    return folder


def complete(address: str, model: str | None, first_token: int, count: int) -> None:
    body: Json = {"prompt": [first_token], "max_tokens": count, "temperature": 0, "ignore_eos": True}
    reply = post(address, "/v1/completions", body | ({"model": model} if model else {}))
    assert reply and json.loads(reply)["usage"]["completion_tokens"] == count


def adapter_swap() -> Iterator[Row]:
    """Both sides end when the server has the new policy and could take a request."""
    model, folders = base(), [adapter(seed) for seed in range(ADAPTERS)]
    turns = iter(folders * 4)
    with server("--allow-updates-from", str(FOLDER), model=model) as (address, _):

        def swap() -> Json:
            started = time.perf_counter()
            assert post(
                address, "/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": str(next(turns))}
            )
            seconds = time.perf_counter() - started
            complete(address, "policy", 100, 1)
            return {"seconds": seconds}

        def restart() -> Json:
            started = time.perf_counter()
            with server("--adapter", f"policy={folders[0]}", model=model) as (fresh, _):
                seconds = time.perf_counter() - started
                complete(fresh, "policy", 100, 1)
            return {"seconds": seconds}

        swapped, restarted = alternate(8, swap, restart)
    yield Row(
        f"Swapping in an adapter of rank {RANK}, {SHAPES[SHAPE]}",
        "a restart",
        "ms",
        column(swapped, "seconds", 1e3),
        column(restarted, "seconds", 1e3),
        at_most=0.1,
        random_weights=True,
    )


def adapter_decode() -> Iterator[Row]:
    flags = [f"--adapter=lora-{seed}={adapter(seed)}" for seed in range(ADAPTERS)]
    # The rounds repeat their prompts, so earlier answers would draft every token.
    flags.append("--no-speculation")
    with server(*flags, model=base()) as (address, _), ThreadPoolExecutor(SEQUENCES) as clients:

        def decode(models: list[str | None]) -> Json:
            """Prompts of one token, so that all the time is decoding."""
            started = time.perf_counter()
            list(clients.map(lambda row: complete(address, models[row], 100 + row, TOKENS), range(SEQUENCES)))
            return {"rate": SEQUENCES * TOKENS / (time.perf_counter() - started)}

        mixed: list[str | None] = [f"lora-{row % ADAPTERS}" for row in range(SEQUENCES)]
        adapted, plain = alternate(4, lambda: decode(mixed), lambda: decode([None] * SEQUENCES))
    yield Row(
        f"Decode of {SEQUENCES} sequences with {ADAPTERS} adapters of rank {RANK}, {SHAPES[SHAPE]}",
        "no adapter",
        "tokens/s",
        column(adapted, "rate"),
        column(plain, "rate"),
        at_least=0.8,
        random_weights=True,
    )

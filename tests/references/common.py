"""What every kind of reference checkpoint is made with."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf

Json = dict[str, Any]
Forward = Callable[[list[int]], "torch.Tensor"]
Randomize = Callable[["torch.nn.Module"], None]

SPECIALS = [
    "<pad>",
    "<s>",
    "</s>",
    "<unk>",
    "<image>",
    "<[MASK]>",
    "<start_of_image>",
    "<end_of_image>",
    "<image_soft_token>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    "<|image|>",
    "<|image_start|>",
    "<|image_end|>",
    "<|patch|>",
    "<|tile_x_separator|>",
    "<|tile_y_separator|>",
    *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)),
]
ID = {token: i for i, token in enumerate(SPECIALS)}
ORDINARY = range(len(SPECIALS), len(SPECIALS) + 256)
MOST_DECODED = 12
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}"
    "{{ m.content }}{% else %}{% for c in m.content %}{% if c.type == 'image' %}IMAGE"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}|{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def make_tokenizer(**extra: Any) -> hf.PreTrainedTokenizerFast:
    """One token a byte; adds <s> itself, as the template does, so a doubled one shows."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(SPECIALS + alphabet)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    core.add_special_tokens(SPECIALS)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=TEMPLATE,
        **extra,
    )


def randomize(model: torch.nn.Module) -> None:
    """Default initialisation (norms of one, biases of zero) would hide most mistakes."""
    for name, p in model.state_dict().items():
        if not p.is_floating_point():
            continue
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        noise = torch.randn(p.shape)
        if "A_log" in name or "running_var" in name:
            p.copy_(torch.rand(p.shape) + 0.5)
        elif p.ndim == 1 or "layer_scale" in name:
            scales = "Norm" in owner and name.endswith("weight") and not owner.startswith("Gemma")
            p.copy_((0.02 if "timm" in name and name.endswith("bias") else 0.2) * noise + scales)
        else:
            gain = 1.4 if "timm" in name else 1.0  # keeps the image alive through a deep conv stack
            p.copy_(gain * noise / (p.shape[-1] if "experts" in name else p[0].numel()) ** 0.5)


def load(auto: Any, folder: Path, dtype: torch.dtype = torch.float32) -> hf.PreTrainedModel:
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def save_random(auto: Any, config: Json, folder: Path, fill: Randomize = randomize) -> hf.PreTrainedModel:
    """Save bf16 weights, the config as given and as transformers 5 spells it; reload in f32."""
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    model = auto.from_config(hf.AutoConfig.from_pretrained(folder))
    fill(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").rename(folder / "config.v5.json")
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    return load(auto, folder)


def greedy(forward: Forward, prompt: list[int], limit: int = MOST_DECODED) -> Json:
    """Decode with no cache; stop before a near tie or a special token."""
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < limit:
        best, ids = forward(prompt + tokens)[-1].log_softmax(-1).topk(2)
        if best[0] - best[1] < 0.05 or int(ids[0]) not in ORDINARY:
            break
        tokens.append(int(ids[0]))
        logprobs.append(round(float(best[0]), 5))
    return {"token_ids": tokens, "logprobs": logprobs}


def longest(cases: Iterable[Json]) -> Json:
    """Of several attempts, the one that decodes furthest."""
    best = max(cases, key=lambda case: len(case["expect"]["token_ids"]))
    assert best["expect"]["token_ids"], "every attempt began with a near tie: try another seed"
    return best


def random_prompt(length: int) -> list[int]:
    return torch.randint(ORDINARY.start, ORDINARY.stop, (length,)).tolist()


def ids_flag(prompt: list[int]) -> list[str]:
    return ["--prompt-ids", ",".join(map(str, prompt))]


def with_scores(case: Json, forward: Forward, prompt: list[int]) -> Json:
    """The case, asking also for the score of each token of its prompt."""
    scores = forward(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    return case | {
        "args": case["args"] + ["--prompt-logprobs"],
        "expect": case["expect"] | {"prompt_logprobs": [None] + [round(s, 5) for s in scores.tolist()]},
    }


def in_chunks(case: Json) -> Json:
    return case | {"args": case["args"] + ["--prefill-step-size", "5"]}


def with_variants(case: Json) -> list[Json]:
    return [case, in_chunks(case), case | {"config": "config.v5.json"}]

#!/usr/bin/env python3
"""Write tiny random embedders and rerankers, and what sentence-transformers gives for them in float32.

    make_retrieval.py OUT_DIR

OUT_DIR/cases.json holds `texts` and `cases`. A case names a `folder` beside it or a `model` of the Hub.
Its `files` replace the folder's own JSON files, or delete them where they are null. It expects the
texts' `embeddings`, or their `scores` for a `query`; which were `truncated`; and the `tokens` read.
Needs: torch, sentence-transformers 6.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
from sentence_transformers.sentence_transformer import modules

Json = dict[str, Any]

WIDTH = 32
LIMIT = 48
LONG = " ".join(f"On day {day} the keeper saw {day * day} Geese." for day in range(12))
TEXTS = ["The cat saw Paris.", "", "Où est le CAFÉ? 東京", LONG, "the dog", "the cat", " a <pad> b\n"]
QUERIES = ["Who saw the cat?", LONG[:200], LONG + " And then?"]
PROMPTS = {"query": "Find: ", "document": "the text is "}
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SHAPE | {
    "vocab_size": 260,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
CONFIGS: dict[str, Json] = {
    "bert": SHAPE | {"vocab_size": 160, "max_position_embeddings": 64},
    "xlm-roberta": SHAPE | {"vocab_size": 120, "max_position_embeddings": LIMIT + 2, "type_vocab_size": 1},
    "qwen3": DECODER,
    "gemma3_text": DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 6,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 24,
    },
}
POOLING = {"bert": "mean", "xlm-roberta": "cls", "qwen3": "lasttoken", "gemma3_text": "mean"}
OLDER_FLAGS = {
    "cls": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
WORDS = "the cat dog saw day keeper is".split()


def make_tokenizer(family: str) -> Any:
    letters = [chr(code) for code in range(33, 127)]
    if family == "bert":
        pieces = [f"##{letter}" for letter in letters if letter.islower() or letter.isdigit()]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *pieces]
        return hf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    if family == "xlm-roberta":
        scored = [(piece, -5 - i / 100) for i, piece in enumerate([*(f"▁{w}" for w in WORDS), *letters, "▁"])]
        specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        return hf.XLMRobertaTokenizer(vocab=[*specials, *scored, ("<mask>", 0.0)])
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(["<pad>", "<eos>", "<bos>", *alphabet])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    form = "$A <eos>" if family == "qwen3" else "<bos> $A <eos>"
    core.post_processor = tokenizers.processors.TemplateProcessing(form, None, [("<eos>", 1), ("<bos>", 2)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>"
    )


def randomize(model: Any, family: str) -> None:
    """Large enough that every weight matters, and exact in bfloat16."""
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        is_gain = name.endswith("weight") and family != "gemma3_text"
        parameter.copy_(0.2 * noise + is_gain if parameter.ndim == 1 else noise / parameter.shape[1] ** 0.5)
    model.to(torch.bfloat16)


def make_embedder(family: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as base:
        hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **CONFIGS[family])).save_pretrained(base)
        make_tokenizer(family).save_pretrained(base)
        steps = [modules.Transformer(base, max_seq_length=LIMIT), modules.Pooling(WIDTH, POOLING[family])]
        if family == "gemma3_text":
            steps += [modules.Dense(WIDTH, 40), modules.Dense(40, 24, False, torch.nn.Identity())]
        if family != "bert":
            steps.append(modules.Normalize())
        model = st.SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu")
        randomize(model, family)
        model.save(str(folder), create_model_card=False)


def make_reranker(family: str, folder: Path) -> None:
    config = hf.AutoConfig.for_model(family, **CONFIGS[family], num_labels=1)
    model = hf.AutoModelForSequenceClassification.from_config(config)
    randomize(model, family)
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(family)
    tokenizer.model_max_length = LIMIT
    tokenizer.save_pretrained(folder)


def pooled(folder: str, settings: Json, **more: Any) -> Json:
    files = {"1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | settings}
    return {"folder": folder, "files": files, **more}


def list_cases(out: Path) -> list[Json]:
    cases: list[Json] = [{"folder": family} for family in CONFIGS]
    for mode in OLDER_FLAGS:
        flags = {f"pooling_mode_{flag}": own == mode for own, flag in OLDER_FLAGS.items()}
        cases.append(pooled("bert", flags))
        cases.append(pooled("bert", {"pooling_mode": mode, "include_prompt": False}, prompt_name="query"))
    settings = json.loads((out / "qwen3/config_sentence_transformers.json").read_text())
    gemma = json.loads((out / "gemma3_text/config.json").read_text())
    unbounded = {"activation_fn": "torch.nn.modules.linear.Identity"}
    reranker = json.loads((out / "bert-reranker/config.json").read_text())
    return [
        *cases,
        pooled("bert", {"pooling_mode": ["lasttoken", "cls"]}),
        pooled("bert", {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}),
        pooled("gemma3_text", {"pooling_mode": "lasttoken"}, prompt_name="document"),
        pooled("qwen3", {"pooling_mode": "weightedmean"}),
        {"folder": "bert", "files": {"modules.json": None}},
        {"folder": "gemma3_text", "files": {"config.json": gemma | {"use_bidirectional_attention": False}}},
        {
            "folder": "qwen3",
            "files": {
                "config_sentence_transformers.json": settings | {"default_prompt_name": "query"},
                "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
            },
        },
        *(
            {"folder": f"{family}-reranker", "query": q}
            for family in ("bert", "xlm-roberta")
            for q in QUERIES
        ),
        {
            "folder": "bert-reranker",
            "query": QUERIES[0],
            "files": {"config.json": reranker | {"sentence_transformers": unbounded}},
        },
        {"model": "sentence-transformers/all-MiniLM-L6-v2"},
        {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "query": QUERIES[0]},
    ]


def expect(case: Json, source: str) -> Json:
    """One text at a time, so that padding plays no part."""
    options = {"device": "cpu", "model_kwargs": {"dtype": "float32", "attn_implementation": "eager"}}
    if "query" in case:
        model = st.CrossEncoder(source, **options)
        inputs = [(case["query"], text) for text in TEXTS]
        results = {"scores": [round(x, 5) for x in model.predict(inputs, batch_size=1).tolist()]}
        # As lists, since transformers takes a lone empty text for none.
        lengths = [len(model.tokenizer([query], [text])["input_ids"][0]) for query, text in inputs]
    else:
        model = st.SentenceTransformer(source, **options)
        rows = model.encode(TEXTS, batch_size=1, prompt_name=case.get("prompt_name")).tolist()
        results = {"embeddings": [[round(x, 5) for x in row] for row in rows]}
        prompt = model.prompts.get(case.get("prompt_name", model.default_prompt_name), "")
        lengths = [len(model.tokenizer(prompt + text)["input_ids"]) for text in TEXTS]
    limit = model.max_seq_length
    truncated = [index for index, length in enumerate(lengths) if length > limit]
    return case | results | {"truncated": truncated, "tokens": sum(min(n, limit) for n in lengths)}


def run(case: Json, out: Path) -> Json:
    if "model" in case:
        return expect(case, case["model"])
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(out / case["folder"], copy, dirs_exist_ok=True)
        for name, content in case.get("files", {}).items():
            if content is None:
                Path(copy, name).unlink()
            else:
                Path(copy, name).write_text(json.dumps(content))
        return expect(case, copy)


def main() -> None:
    out = Path(sys.argv[1])
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for family in CONFIGS:
        make_embedder(family, out / family)
    for family in ("bert", "xlm-roberta"):
        make_reranker(family, out / f"{family}-reranker")
    cases = [run(case, out) for case in list_cases(out)]
    text = json.dumps({"texts": TEXTS, "cases": cases}, ensure_ascii=False, separators=(",", ":"))
    (out / "cases.json").write_text(text + "\n")


if __name__ == "__main__":
    main()

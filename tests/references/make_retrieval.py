#!/usr/bin/env python3
"""Write tiny random embedders and rerankers, and what sentence-transformers gives for them in float32.

    make_retrieval.py OUT_DIR

OUT_DIR/cases.json holds `texts` and `cases`. A case names a `folder` beside it or a `model` of the Hub.
Its `files` replace the folder's own JSON files, or delete them where they are null. It expects the
texts' `embeddings`, or their `scores` for a `query`; which were `truncated`; and the `tokens` read.
A Qwen3 reranker's scores come from transformers, with the prompt and the cut of Qwen3-Reranker's model card.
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
WORDPIECE = {"vocab_size": 160, "pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3}
MODERNBERT = SHAPE | WORDPIECE | {"bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 64}
GEMMA2 = DECODER | {
    "intermediate_size": 24,
    "head_dim": 8,
    "num_key_value_heads": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 12,
    "embedding_dim": 24,
}
# By the names of their folders, which begin with the family's.
LATER_CONFIGS: dict[str, Json] = {
    "gemma3_text-plain-dense": CONFIGS["gemma3_text"] | {"head_dim": 8, "intermediate_size": 16},
    "modernbert": MODERNBERT | {"num_hidden_layers": 4, "intermediate_size": 16, "local_attention": 10},
    "modernbert-reranker": MODERNBERT
    | {"local_attention": 7, "global_attn_every_n_layers": 2, "local_rope_theta": 50.0, "norm_eps": 1e-2}
    | {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "classifier_pooling": "mean"},
    "nomic_bert": SHAPE | {"vocab_size": 160, "max_position_embeddings": 64, "intermediate_size": 24},
    "mpnet": SHAPE | {"vocab_size": 160, "max_position_embeddings": LIMIT + 2},
    "embedding_gemma2_text": GEMMA2 | {"num_hidden_layers": 3, "sliding_window": 5},
    "qwen3-reranker": DECODER | {"vocab_size": 400, "head_dim": 16, "tie_word_embeddings": True},
    "qwen3-untied-reranker": DECODER
    | {"vocab_size": 400, "head_dim": 16, "use_sliding_window": True, "sliding_window": 30}
    | {"max_window_layers": 1, "intermediate_size": 16},
}
POOLING = {"xlm-roberta": "cls", "qwen3": "lasttoken", "modernbert": "cls"}
JUDGE_LIMIT = 150
JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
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
    if family in ("bert", "modernbert", "nomic_bert", "mpnet"):
        pieces = [f"##{letter}" for letter in letters if letter.islower() or letter.isdigit()]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *pieces]
        if family == "mpnet":
            tokens = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *tokens[5:]]
            return hf.MPNetTokenizer(vocab={token: i for i, token in enumerate(tokens)})
        names = {"model_input_names": ["input_ids", "attention_mask"]} if family == "modernbert" else {}
        return hf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, **names)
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


def config_of(family: str, folder: Path, **more: Any) -> Any:
    return hf.AutoConfig.for_model(family, **(LATER_CONFIGS.get(folder.name) or CONFIGS[family]), **more)


def make_embedder(family: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as base:
        hf.AutoModel.from_config(config_of(family, folder)).save_pretrained(base)
        make_tokenizer(family).save_pretrained(base)
        transformer = modules.Transformer(base, max_seq_length=LIMIT)
        width = 24 if family == "embedding_gemma2_text" else WIDTH
        steps = [transformer, modules.Pooling(width, POOLING.get(family, "mean"))]
        identity = torch.nn.Identity()
        if folder.name == "gemma3_text-plain-dense":
            steps += [
                modules.Dense(a, b, False, identity) for a, b in ((WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
            ]
        elif family == "gemma3_text":
            steps += [modules.Dense(WIDTH, 40), modules.Dense(40, 24, False, identity)]
        if family != "bert":
            steps.append(modules.Normalize())
        model = st.SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu")
        randomize(model, family)
        model.save(str(folder), create_model_card=False)


def make_reranker(family: str, folder: Path) -> None:
    model = hf.AutoModelForSequenceClassification.from_config(config_of(family, folder, num_labels=1))
    randomize(model, family)
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(family)
    tokenizer.model_max_length = LIMIT
    tokenizer.save_pretrained(folder)


def ask(query: str, document: str) -> str:
    return f"<Instruct>: {INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"


def make_judge(folder: Path) -> None:
    """Its tokenizer has Qwen's rules, and merges across the ends of the prompt's parts."""
    model = hf.AutoModelForCausalLM.from_config(config_of("qwen3", folder))
    randomize(model, "qwen3")
    model.save_pretrained(folder)
    corpus = [
        JUDGE_OPENING,
        JUDGE_CLOSING,
        *["yes", "no"] * 9,
        *[ask(QUERIES[0], text) for text in TEXTS[:3]],
    ]
    tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(corpus, 396, show_progress=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.model_max_length = JUDGE_LIMIT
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
        *({"folder": name} for name in LATER_CONFIGS if not name.endswith("reranker")),
        *(pooled(name, {"pooling_mode": "lasttoken"}) for name in ("modernbert", "nomic_bert", "mpnet")),
        pooled("modernbert", {"pooling_mode": "mean"}, prompt_name="query"),
        pooled("embedding_gemma2_text", {"pooling_mode": ["cls", "mean"]}, prompt_name="document"),
        {"folder": "qwen3", "files": {"modules.json": None}},
        *({"folder": "modernbert-reranker", "query": query} for query in QUERIES[:2]),
        *(
            {"folder": name, "query": query}
            for name in ("qwen3-reranker", "qwen3-untied-reranker")
            for query in (QUERIES[0], " the dog ")
        ),
        {"model": "sentence-transformers/all-mpnet-base-v2"},
        {"model": "ibm-granite/granite-embedding-small-english-r2"},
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


def expect_of_judge(case: Json, folder: Path) -> Json:
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    opening, closing = tokenizer.encode(JUDGE_OPENING), tokenizer.encode(JUDGE_CLOSING)
    room = JUDGE_LIMIT - len(opening) - len(closing)
    bodies = [tokenizer.encode(ask(case["query"], text)) for text in TEXTS]
    prompts = [opening + body[:room] + closing for body in bodies]
    answers = tokenizer.convert_tokens_to_ids(["no", "yes"])
    chances = [model(torch.tensor([ids])).logits[0, -1, answers].softmax(-1)[1].item() for ids in prompts]
    return case | {
        "scores": [round(chance, 5) for chance in chances],
        "truncated": [index for index, body in enumerate(bodies) if len(body) > room],
        "tokens": sum(map(len, prompts)),
    }


def run(case: Json, out: Path) -> Json:
    if "model" in case:
        return expect(case, case["model"])
    if case["folder"].startswith("qwen3-"):
        return expect_of_judge(case, out / case["folder"])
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
    for name in LATER_CONFIGS:
        family = name.split("-")[0]
        if family == "qwen3":
            make_judge(out / name)
        else:
            (make_reranker if name.endswith("reranker") else make_embedder)(family, out / name)
    cases = [run(case, out) for case in list_cases(out)]
    text = json.dumps({"texts": TEXTS, "cases": cases}, ensure_ascii=False, separators=(",", ":"))
    (out / "cases.json").write_text(text + "\n")


if __name__ == "__main__":
    main()

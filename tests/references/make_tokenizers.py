#!/usr/bin/env python3
"""Record how transformers encodes and decodes with small tokenizers whose files differ.

make_tokenizers.py FIXTURES_DIR
"""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

Json = dict[str, Any]

TEXTS = [
    "The river's 12345 stones , aren't   they\tcold?\r\n\n1. Yes",
    " a leading space, and one behind ",
    "<s>a</s>b <s> c",
    "Ünïcödé, e\u0301, 語彙 and 🌍\u200d!",
    "a<new>b <new> c <|endoftext|>[PAD] <extra><other>",
    "",
]


def train(model: models.Model, trainer: trainers.Trainer, text: str, **parts: Any) -> Json:
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator([text], trainer)
    return json.loads(tokenizer.to_str())


def byte_level(text: str) -> Json:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"])
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return train(models.BPE(), trainer, text, pre_tokenizer=words, decoder=decoders.ByteLevel())


def sentencepiece(text: str) -> Json:
    """Laid out as Llama 2's file is, which puts a space before every stretch of text."""
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=390, special_tokens=specials + [f"<0x{n:02X}>" for n in range(256)]
    )
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    file = train(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        trainer,
        text,
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence(spaces),
        post_processor=processors.TemplateProcessing("<s> $A", None, [("<s>", 1)]),
    )
    return file | {"added_tokens": file["added_tokens"][: len(specials)]}


def sentencepiece_model(text: str, adds_space: bool) -> str:
    """In base64, with the settings of Llama 2's."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    return base64.b64encode(model.getvalue()).decode()


def word_piece(text: str) -> Json:
    trainer = trainers.WordPieceTrainer(
        vocab_size=150, special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    )
    return train(
        models.WordPiece(unk_token="[UNK]"),
        trainer,
        text,
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def shared_files(text: str) -> dict[str, str]:
    """By the name that variants use; what follows its slash is the file's."""
    pairs, pieces, words = byte_level(text), sentencepiece(text), word_piece(text)
    return {
        "bytes/tokenizer.json": json.dumps(pairs),
        "bytes/vocab.json": json.dumps(pairs["model"]["vocab"]),
        "bytes/merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in pairs["model"]["merges"]),
        "pieces/tokenizer.json": json.dumps(pieces),
        "spaced/tokenizer.model": sentencepiece_model(text, adds_space=True),
        "unspaced/tokenizer.model": sentencepiece_model(text, adds_space=False),
        "words/tokenizer.json": json.dumps(words),
        "words/vocab.txt": "".join(f"{word}\n" for word in words["model"]["vocab"]),
    }


def variant(
    shared: str, name: str, model_type: str = "llama", files: Json | None = None, **settings: Any
) -> Json:
    own = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": {"tokenizer_class": name} | settings,
    }
    return {"shared": shared.split(), "own": own | (files or {})}


def variants() -> dict[str, Json]:
    pairs, pieces, words = "bytes/tokenizer.json", "pieces/tokenizer.json", "words/tokenizer.json"
    older = "bytes/vocab.json bytes/merges.txt"
    plain, llama = "PreTrainedTokenizerFast", "LlamaTokenizer"
    listed = {"330": {"content": "<new>", "lstrip": True, "normalized": False, "special": False}}
    roles = {"special_tokens_map.json": {"eos_token": "<extra>", "additional_special_tokens": ["<other>"]}}
    named: Json = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return {
        "as written": variant(pairs, plain),
        "a token that only the list has": variant(pairs, plain, added_tokens_decoder=listed),
        "added_tokens.json": variant(pairs, plain, files={"added_tokens.json": {"<new>": 330}}),
        "the map outranks the settings": variant(pairs, plain, files=roles, eos_token="<|endoftext|>"),
        "the list outranks the map": variant(pairs, plain, files=roles, added_tokens_decoder=listed),
        "named tokens that are new": variant(
            pairs, plain, pad_token="[PAD]", extra_special_tokens={"a_token": "<new>"}
        ),
        "split special tokens": variant(pairs, plain, split_special_tokens=True),
        "add_bos_token beside tokenizer.json": variant(pairs, "GPT2Tokenizer", add_bos_token=True),
        "a prefix space": variant(pairs, "GPT2Tokenizer", add_prefix_space=True),
        "GPT-2's older files": variant(older, "GPT2Tokenizer", add_bos_token=True),
        "Qwen2's older files": variant(older, "Qwen2Tokenizer", "qwen2", added_tokens_decoder=listed),
        "Llama's class on bytes": variant(pairs, llama, bos_token=None, eos_token=None, unk_token=None),
        "pieces as written": variant(pieces, plain),
        "legacy": variant(pieces, llama, legacy=True),
        "not legacy": variant(pieces, llama, legacy=False),
        "legacy left out": variant(pieces, "LlamaTokenizerFast"),
        "no prefix space": variant(pieces, llama, add_prefix_space=False),
        "a family whose class is disregarded": variant(pieces, llama, "mistral", legacy=False),
        "Llama's tokenizer.model": variant("spaced/tokenizer.model", llama, add_bos_token=True),
        "Mistral's": variant("spaced/tokenizer.model", llama, "mistral", add_bos_token=True, **named),
        "Mistral's, not legacy": variant("spaced/tokenizer.model", llama, "mistral", legacy=False, **named),
        "Gemma's": variant(
            "unspaced/tokenizer.model", "GemmaTokenizer", "gemma2", add_bos_token=True, **named
        ),
        "word pieces": variant(words, "BertTokenizer", "bert"),
        "cased": variant(words, "BertTokenizer", "bert", do_lower_case=False, tokenize_chinese_chars=False),
        "vocab.txt": variant("words/vocab.txt", "BertTokenizer", "bert", clean_up_tokenization_spaces=True),
    }


def record(files: dict[str, str], described: Json) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        for name in described["shared"]:
            content = base64.b64decode(files[name]) if name.endswith(".model") else files[name].encode()
            Path(folder, Path(name).name).write_bytes(content)
        for name, content in described["own"].items():
            Path(folder, name).write_text(json.dumps(content))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.encode(text) for text in TEXTS]
    return described | {
        "ids": ids,
        "decoded": [tokenizer.decode(each) for each in ids],
        "end": tokenizer.eos_token,
    }


if __name__ == "__main__":
    fixtures = Path(sys.argv[1])
    files = shared_files((fixtures / "page.txt").read_text() + TEXTS[0])
    recorded = {name: record(files, described) for name, described in variants().items()}
    whole = {"texts": TEXTS, "files": files, "variants": recorded}
    (fixtures / "tokenizers.json").write_text(json.dumps(whole, ensure_ascii=False) + "\n")

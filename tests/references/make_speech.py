#!/usr/bin/env python3
"""Make the recordings and the tiny Whisper checkpoints, and record what transformers hears, in float32.

make_speech.py FIXTURES_DIR MLX_PYTHON

Needs espeak-ng and ffmpeg, and in MLX_PYTHON the package mlx-whisper. Recordings that exist are kept,
since another version of either program would make other ones.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy
import tokenizers
import torch
import transformers as hf
from common import Json, randomize, write_json
from transformers.models.whisper.tokenization_whisper import LANGUAGES, _combine_tokens_into_words

RATE = 16_000
SPANISH = """El faro está al final de un camino muy largo. Cada tarde el guardián subía la escalera, y cada
mañana escribía el tiempo en un libro grande. Su familia tenía una vaca, unas gallinas y un pequeño jardín
detrás de un muro. En invierno no pasaba nadie durante semanas. Entonces los niños leían junto al fuego, o
contaban los barcos que veían por la ventana. Más tarde llevaron un cable a la isla, y la vieja lámpara
terminó en un armario. Hoy un técnico viaja dos veces al año para limpiar el cristal y revisar las baterías.
Los barcos encuentran su camino con satélites, pero la luz sigue girando, porque a un capitán le gusta ver la
costa con sus propios ojos. Los libros están ahora en la biblioteca de la ciudad. Los científicos han copiado
todas las páginas, ya que pocos lugares fueron observados durante tanto tiempo. En verano llegan muchos
visitantes y toman café en la casa del guardián."""
# Spoken by espeak-ng, the end of this makes whisper-base repeat two words until its context is full.
GERMAN = """Der Leuchtturm steht am Ende einer langen Straße. Jeden Abend stieg der Wärter die Treppe hinauf,
und jeden Morgen schrieb er das Wetter in ein großes Buch. Seine Familie hatte eine Kuh, ein paar Hühner und
einen kleinen Garten hinter einer Mauer. Im Winter kam oft wochenlang kein Mensch vorbei. Dann lasen die
Kinder am Ofen, oder sie zählten die Schiffe, die am Fenster vorüber fuhren. Später brachte man ein Kabel
auf die Insel, und die alte Lampe kam in den Schrank. Heute fährt zweimal im Jahr ein Techniker hinaus,
putzt das Glas und prüft die Batterien. Die Schiffe finden ihren Weg längst mit Satelliten, aber das Licht
dreht sich noch immer, weil ein Kapitän die Küste gern mit eigenen Augen sieht. Die Bücher liegen jetzt in
der Bibliothek der Stadt. Forscher haben jede Seite abgeschrieben, denn kaum ein anderer Ort wurde so lange
und so genau beobachtet. Im Sommer kommen viele Gäste und trinken Kaffee im Haus des Wärters."""
# In each channel, a tone of 440 Hz, and from the middle on one of 1,500 Hz.
TONES = "0.4*sin(2*PI*if(lt(t,0.5),440,1500)*t)"
FORMATS = {
    "memo.m4a": "-ar 48000 -c:a aac -b:a 48k",
    "lossless.m4a": "-ar 8000 -c:a alac -sample_fmt s16p",
    "stereo.mp3": "-ar 44100 -ac 2 -b:a 64k",
    "phone.wav": "-ar 8000 -c:a pcm_mulaw",
    "studio.flac": "-ar 96000 -sample_fmt s16",
    "surround.flac": "-ar 8000 -ac 6 -sample_fmt s16",
    "browser.webm": "-c:a libopus -b:a 32k -live 1",
    "browser.ogg": "-c:a libopus -ac 2 -b:a 48k",
    "safari.mp4": "-c:a aac -ar 44100 -b:a 48k -movflags frag_keyframe+empty_moov",
    "opus.mp4": "-c:a libopus -b:a 32k -strict -2",
    "surround.opus": "-c:a libopus -ac 6 -b:a 96k",
    "vorbis.ogg": "-ar 22050 -c:a libvorbis",
    "message.caf": "-c:a libopus -b:a 32k -vbr off",
    "mac.aiff": "-ar 8000",
    "video.mp4": "-c:v libx264 -c:a aac -ar 44100 -b:a 48k",
    "video.mkv": "-c:v libx264 -c:a libopus -b:a 32k",
}
TINY = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "num_mel_bins": 128,
    "max_source_positions": 100,
    "max_target_positions": 24,
}
STEERING = (
    "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech notimestamps"
)


def ffmpeg(*arguments: object) -> bytes:
    return subprocess.check_output(["ffmpeg", "-v", "error", *map(str, arguments)])


def speak(folder: Path, page: str) -> None:
    texts = {
        "en-short.flac": "The lighthouse stood at the end of a long road. Every evening the keeper went up.",
        "es-short.flac": "El tren para Madrid sale hoy a las ocho. Por favor, suban ahora.",
        "en-long.mp3": " ".join(page.split("\n\n")[:2]) + " Today a technician drives out twice a year.",
        "es-long.mp3": " ".join(SPANISH.split()),
        "de-loop.mp3": " ".join(GERMAN.split()),
    }
    for name, text in texts.items():
        if not (folder / name).exists():
            voice = {"en": "en-us", "es": "es", "de": "de"}[name[:2]]
            spoken = folder / "spoken.wav"
            subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-z", "-w", spoken, text], check=True)
            ffmpeg("-i", spoken, "-ar", RATE, "-b:a", "24k", "-bitexact", folder / name)
            spoken.unlink()


def encode_tones(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, flags in FORMATS.items():
        channels = int(flags.split("-ac ")[1][0]) if "-ac " in flags else 1
        sound = f"aevalsrc='{'|'.join([TONES] * channels)}':s=48000:d=1"
        picture = ["-f", "lavfi", "-i", "color=s=16x16:r=2:d=2"] if name.startswith("video") else []
        if not (folder / name).exists():
            ffmpeg(*picture, "-f", "lavfi", "-i", sound, *flags.split(), "-bitexact", folder / name)
    if not (folder / "mute.mp4").exists():
        ffmpeg("-f", "lavfi", "-i", "color=s=16x16:r=2:d=1", "-bitexact", folder / "mute.mp4")


def samples_of(file: Path) -> Any:
    return numpy.frombuffer(ffmpeg("-i", file, "-f", "f32le", "-"), "float32").copy()


def words_of(tokenizer: Any, segment: Json, language: str) -> list[Json]:
    """As transformers' pipeline times them: from the end of the token before a word to that of its last."""
    ends = segment["token_timestamps"].tolist()
    text = [
        (at, token) for at, token in enumerate(segment["tokens"].tolist()) if token < tokenizer.eos_token_id
    ]
    words, _, places = _combine_tokens_into_words(
        tokenizer, [token for _, token in text], LANGUAGES[language]
    )
    timed: list[Json] = []
    for word, at in zip(words, places, strict=True):
        start, end = round(ends[text[at[0]][0] - 1], 2), round(ends[text[at[-1]][0]], 2)
        # transformers cuts "well-known" and "3.5" in two, and mlxcel cuts only at spaces.
        if timed and not word.startswith(" "):
            timed[-1] |= {"word": timed[-1]["word"] + word, "end": end}
        else:
            timed.append({"word": word.strip(), "start": start, "end": end})
    return timed


def hear(model: Any, tokenizer: Any, extractor: Any, file: Path, flags: list[str]) -> Json:
    samples = samples_of(file)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    inputs = extractor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    options: Json = {"task": "translate" if "--translate" in flags else "transcribe"}
    if "--prompt" in flags:
        prompt = " " + flags[flags.index("--prompt") + 1]
        ids = tokenizer(["<|startofprev|>" + prompt], add_special_tokens=False, return_tensors="pt")
        options["prompt_ids"] = ids["input_ids"][0]
    if "--language" in flags:
        language = flags[flags.index("--language") + 1]
    else:
        first = inputs["input_features"][..., : extractor.nb_max_frames]
        language = tokenizer.convert_ids_to_tokens(model.detect_language(first).item())[2:-2]
    times_words = "--word-timestamps" in flags
    heard = model.generate(
        **inputs,
        **options,
        language=language,
        return_timestamps=True,
        return_segments=True,
        return_token_timestamps=times_words,
        return_dict_in_generate=True,
        output_scores=True,
    )
    first_timestamp = model.generation_config.no_timestamps_token_id + 1
    segments = []
    for segment in heard["segments"][0]:
        tokens, window = segment["tokens"].tolist(), segment["result"]
        # A window's last segment may keep the start of one that was cut short.
        if len(tokens) > 2 and min(tokens[-2:]) >= first_timestamp:
            tokens.pop()
        scores = torch.stack(window["scores"]).log_softmax(-1)
        chosen = window["sequences"][-len(scores) :]
        # transformers goes on into the silence that fills a short recording up.
        if segment["start"] < len(samples) / RATE:
            segments.append(
                {
                    "start": round(float(segment["start"]), 2),
                    "end": round(float(segment["end"]), 2),
                    "text": tokenizer.decode([token for token in tokens if token < tokenizer.eos_token_id]),
                    "tokens": tokens,
                    "avg_logprob": round(scores[range(len(scores)), chosen].mean().item(), 5),
                }
                | ({"words": words_of(tokenizer, segment, language)} if times_words else {})
            )
    return {"file": file.name, "flags": flags, "language": language, "segments": segments}


def real(folder: Path, name: str) -> list[Json]:
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = hf.WhisperProcessor.from_pretrained(name)
    requests = [(file, ["--word-timestamps"]) for file in ("en-short.flac", "es-short.flac", "en-long.mp3")]
    requests += [
        ("es-long.mp3", []),
        ("es-short.flac", ["--translate"]),
        ("es-short.flac", ["--language", "it"]),
    ]
    requests += [("en-long.mp3", ["--prompt", "the lighthouse, its keeper, wick and lens"])]
    requests += [("de-loop.mp3", [])] if name.endswith("base") else []
    return [
        hear(model, processor.tokenizer, processor.feature_extractor, folder / file, flags)
        for file, flags in requests
    ]


def tiny_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([f"<|{name}|>" for name in STEERING.split()])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def tiny_model(tokenizer: Any) -> Any:
    token = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in STEERING.split()}
    ends = {f"{role}_token_id": token["endoftext"] for role in ("bos", "eos", "pad")}
    ends["decoder_start_token_id"] = token["startoftranscript"]
    size = len(tokenizer) + TINY["max_source_positions"] + 1
    config = hf.WhisperConfig(**TINY, **ends, vocab_size=size, begin_suppress_tokens=None)
    model = hf.WhisperForConditionalGeneration(config).eval()
    positions = model.model.encoder.embed_positions.weight.clone()
    randomize(model)
    model.model.encoder.embed_positions.weight.copy_(positions)
    # Sharper logits make text likelier than all the timestamps together, some of the time.
    model.model.decoder.layer_norm.weight *= 3
    model.model.decoder.embed_positions.weight *= 8
    model.generation_config = hf.GenerationConfig(
        **ends,
        max_length=TINY["max_target_positions"],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": token[code] for code in ("en", "de", "fr")},
        task_to_id={task: token[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=token["notimestamps"],
        prev_sot_token_id=token["startofprev"],
        max_initial_timestamp_index=10,
        # Only printable ASCII is left, so that texts compare as strings.
        suppress_tokens=[*range(94, 256), *range(token["startoftranscript"], token["notimestamps"])],
        begin_suppress_tokens=[token["endoftext"]],
    )
    return model.half().float()


def tiny(folder: Path, mlx_python: str) -> dict[str, list[Json]]:
    """One model as transformers stores it, as mlx-whisper does, and as mlx-whisper quantises it."""
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer)
    names = ["whisper", "whisper-mlx", "whisper-mlx-4bit"]
    for name in names:
        shutil.rmtree(folder / name, ignore_errors=True)
        tokenizer.save_pretrained(folder / name)
        model.generation_config.save_pretrained(folder / name)
    model.half().save_pretrained(folder / "whisper")
    unpacked = folder / "unpacked"
    shutil.copytree(folder / "whisper", unpacked)
    script = Path(__file__).with_name("mlx_whisper_layouts.py")
    subprocess.run([mlx_python, script, *(folder / name for name in names), unpacked], check=True)
    extractor = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=TINY["max_source_positions"] // 50)
    requests = [
        ("en-short.flac", []),
        ("es-short.flac", ["--translate", "--language", "fr", "--prompt", "Hi"]),
    ]

    def cases(source: Path) -> list[Json]:
        model = hf.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        return [hear(model, tokenizer, extractor, folder / file, flags) for file, flags in requests]

    whole, quantised = cases(folder / "whisper"), cases(unpacked)
    shutil.rmtree(unpacked)
    return dict(zip(names, [whole, whole, quantised], strict=True))


def main() -> None:
    fixtures, mlx_python = Path(sys.argv[1]), sys.argv[2]
    folder = fixtures / "speech"
    folder.mkdir(exist_ok=True)
    speak(folder, (fixtures / "page.txt").read_text())
    encode_tones(folder / "tones")
    with torch.no_grad():
        write_json(folder / "tiny.json", tiny(folder, mlx_python))
        write_json(
            folder / "real.json",
            {name: real(folder, name) for name in ("openai/whisper-tiny", "openai/whisper-base")},
        )


if __name__ == "__main__":
    main()

"""Transcribe with OpenAI's own client, on a server of whisper-tiny whose key is `secret`.

audio_clients.py BASE_URL SPEECH_FOLDER
"""

import json
import sys
import unittest
from pathlib import Path

import openai
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose

client = openai.OpenAI(base_url=sys.argv[1], api_key="secret", max_retries=0)
FOLDER = Path(sys.argv[2])
CASES = json.loads((FOLDER / "real.json").read_text())["openai/whisper-tiny"]


def case(file, flag=None):
    found = next(one for one in CASES if one["file"] == file and flag in (None, *one["flags"]))
    return found | {"text": "".join(segment["text"] for segment in found["segments"]).strip()}


def transcribe(file, **options):
    return client.audio.transcriptions.create(model="whisper-1", file=FOLDER / file, **options)


def translate(file, **options):
    return client.audio.translations.create(model="whisper-1", file=FOLDER / file, **options)


class Audio(unittest.TestCase):
    def test_json_and_text(self):
        expected = case("en-short.flac")["text"]
        reply = Transcription.model_validate(transcribe("en-short.flac").to_dict())
        self.assertEqual((reply.text, reply.usage.seconds), (expected, 6))
        self.assertEqual(transcribe("en-short.flac", response_format="text"), expected + "\n")

    def test_segments_and_words(self):
        expected = case("es-short.flac", "--word-timestamps")["segments"]
        units = ["word", "segment"]
        reply = transcribe("es-short.flac", response_format="verbose_json", timestamp_granularities=units)
        reply = TranscriptionVerbose.model_validate(reply.to_dict())
        self.assertEqual(reply.language, "spanish")
        segments = [(one.id, one.start, one.end, one.tokens) for one in reply.segments]
        self.assertEqual(
            segments, [(at, one["start"], one["end"], one["tokens"]) for at, one in enumerate(expected)]
        )
        self.assertEqual(
            [word.to_dict() for word in reply.words], [word for one in expected for word in one["words"]]
        )

    def test_subtitles(self):
        first = case("en-short.flac")["segments"][0]
        times = f"00:00:{first['start']:06.3f} --> 00:00:{first['end']:06.3f}"
        srt, vtt = (transcribe("en-short.flac", response_format=kind) for kind in ("srt", "vtt"))
        self.assertTrue(srt.startswith(f"1\n{times.replace('.', ',')}\n{first['text'].strip()}\n\n"), srt)
        self.assertTrue(vtt.startswith(f"WEBVTT\n\n{times}\n{first['text'].strip()}\n\n"), vtt)

    def test_a_stream_with_a_prompt(self):
        expected = case("en-long.mp3", "--prompt")
        *deltas, done = transcribe("en-long.mp3", stream=True, prompt=expected["flags"][1])
        self.assertGreater(len(deltas), 1)
        self.assertEqual({event.type for event in deltas}, {"transcript.text.delta"})
        self.assertEqual((done.type, done.text), ("transcript.text.done", expected["text"]))
        self.assertEqual("".join(event.delta for event in deltas), done.text)

    def test_a_language(self):
        reply = transcribe("es-short.flac", language="it", temperature=0)
        self.assertEqual(reply.text, case("es-short.flac", "--language")["text"])

    def test_translation(self):
        expected = case("es-short.flac", "--translate")["text"]
        self.assertEqual(translate("es-short.flac").text, expected)
        reply = TranslationVerbose.model_validate(
            translate("es-short.flac", response_format="verbose_json").to_dict()
        )
        self.assertEqual((reply.text, reply.language), (expected, "english"))

    def test_a_file_that_is_no_recording(self):
        for stream in (False, True):
            with self.assertRaisesRegex(openai.BadRequestError, "real.json is not a WAV"):
                transcribe("real.json", stream=stream)


unittest.main(argv=sys.argv[:1])

"""Get embeddings with OpenAI's own client, from a server of the tiny BERT whose key is `secret`.

clients.py BASE_URL CASES_FILE
"""

import json
import sys
import unittest
from pathlib import Path

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key="secret", max_retries=0)
recorded = json.loads(Path(sys.argv[2]).read_text())
TEXTS = recorded["texts"]
CASE = next(case for case in recorded["cases"] if case.get("folder") == "bert")


class Embeddings(unittest.TestCase):
    def check(self, reply, expected):
        self.assertEqual([item.index for item in reply.data], list(range(len(expected))))
        for item, vector in zip(reply.data, expected, strict=True):
            self.assertLess(max(abs(a - b) for a, b in zip(item.embedding, vector, strict=True)), 5e-5)

    def test_the_default_is_base64_which_the_client_decodes(self):
        reply = client.embeddings.create(model="any", input=TEXTS)
        self.check(reply, CASE["embeddings"])
        self.assertEqual(reply.usage.total_tokens, CASE["tokens"])
        self.assertEqual(reply.truncated, CASE["truncated"])

    def test_one_text_as_fewer_floats(self):
        reply = client.embeddings.create(model="any", input=TEXTS[0], encoding_format="float", dimensions=4)
        self.check(reply, [CASE["embeddings"][0][:4]])

    def test_a_mistake_is_a_bad_request(self):
        with self.assertRaisesRegex(openai.BadRequestError, "dimensions is 999"):
            client.embeddings.create(model="any", input="a", dimensions=999)


unittest.main(argv=sys.argv[:1])

"""Drive mlxcel on a terminal. The arguments are the binary, a checkpoint, and a folder to write in."""

import json
import os
import pty
import select
import sys
from pathlib import Path

binary, model, folder = sys.argv[1:]
os.environ |= {"XDG_STATE_HOME": folder, "TERM": "xterm"}


class Terminal:
    def __init__(self, *words):
        self.process, self.keys = pty.fork()
        if not self.process:
            os.execv(binary, [binary, *words])
        self.screen = ""

    def expect(self, text):
        """Return what was shown up to the end of `text`."""
        while text not in self.screen:
            assert select.select([self.keys], [], [], 60)[0], (text, self.screen)
            self.screen += os.read(self.keys, 4096).decode(errors="replace")
        shown, self.screen = self.screen.split(text, 1)
        return shown + text

    def type(self, text):
        os.write(self.keys, text.encode())

    def status(self):
        while True:
            try:
                if not os.read(self.keys, 4096):
                    break
            except OSError:
                break
        return os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])


# A template that refuses every message shows what it was sent.
echo = Path(folder, "echo.jinja")
echo.write_text("{{ raise_exception('said ' ~ messages[-1].content | tojson) }}")
CHAT = ["chat", model, "--chat-template", str(echo)]

chat = Terminal(*CHAT)
chat.expect("> ")
chat.type("one\rtwo\rthree\r")
for line in ["one", "two", "three"]:
    chat.expect(f'said "{line}"')
chat.expect("> ")
chat.type("a\tb\r")
chat.expect(r'said "a\tb"')
chat.expect("> ")
chat.type("/b\t\r")
assert chat.status() == 0

chat = Terminal(*CHAT)
chat.expect("> ")
chat.type("\x1b[A\x1b[A\r")
chat.expect(r'said "a\tb"')
chat.expect("> ")
chat.type("\x04")
assert chat.status() == 0

Path(folder, "config.json").write_text(json.dumps({"model_type": "\x1b]0;title\x07"}))
assert "\x1b]" not in Terminal("inspect", folder).expect(r"\u001b]0;title\u0007")
assert "\x1b]" not in Terminal("tokenize", model, "\x1b]\x9b").expect(r"\u001b]\u009b")

reading = Terminal("generate", model, "a" * 100_000, "--context-length", "200000")
reading.expect("reading the prompt: ")
reading.type("\x03")
assert reading.status() != 0

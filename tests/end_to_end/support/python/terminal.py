"""Drive mlxcel on a terminal. The arguments are the binary, a checkpoint, and a folder to write in."""

import json
import os
import pty
import select
import shutil
import socket
import subprocess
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

# Ctrl-C ends the decoding of a video, and not the chat. This ffprobe would never end by itself.
started = Path(folder, "started")
os.mkfifo(started)
reports = os.open(started, os.O_RDWR)
ffprobe = Path(folder, "ffprobe")
ffprobe.write_text(f"#!/bin/sh\necho $$ > '{started}'\nexec sleep 600\n")
ffprobe.chmod(0o755)
os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
media = Path(model).parents[1] / "media"
watcher = shutil.copytree(Path(model).with_name("qwen3_vl"), Path(folder, "watcher"))
case = next(
    case for case in json.loads((media / "cases.json").read_text()) if case["checkpoint"] == "qwen3_vl"
)
for name, section, fields in case["edits"]:
    config = json.loads((watcher / name).read_text())
    (config[section] if section else config).update(fields)
    (watcher / name).write_text(json.dumps(config))
chat = Terminal("chat", str(watcher), "-n", "1")
chat.expect("> ")
chat.type(f"'{media / 'clip.mp4'}' What is it?\r")
chat.expect("[added ")
assert select.select([reports], [], [], 60)[0]
decoder = int(os.read(reports, 64))
chat.type("\x03")
assert "error" not in chat.expect("[stopped, and the message is dropped]")
chat.expect("> ")
assert subprocess.run(["sh", "-c", f"kill -0 {decoder}"], capture_output=True, check=False).returncode
chat.type("Hello\r")
chat.expect("[cut off at the token limit]")
chat.expect("> ")
chat.type("\x04")
assert chat.status() == 0

# Nor does it end the chat during the download of another model. This Hub never answers.
with socket.create_server(("127.0.0.1", 0)) as hub:
    hub.settimeout(60)
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        del os.environ[name]
    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": folder}
    os.environ |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    chat = Terminal(*CHAT)
    chat.expect("> ")
    chat.type("/model test/model\r")
    with hub.accept()[0]:
        chat.type("\x03")
        chat.expect("it was not downloaded")
chat.expect("> ")
chat.type("one\r")
chat.expect('said "one"')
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

"""Run the command in the arguments with a terminal as its stdout, say "Go.", and print what it shows."""

import os
import pty
import subprocess
import sys

screen, output = pty.openpty()
subprocess.run(sys.argv[1:], input=b"Go.\n", stdout=output, env={"TERM": "xterm"}, check=True)
sys.stdout.buffer.write(os.read(screen, 4096))

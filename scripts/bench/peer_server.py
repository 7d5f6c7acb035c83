"""Another engine's server, on a free port of the loopback address."""

import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager


def is_ready(address: str) -> bool:
    try:
        urllib.request.urlopen(f"http://{address}/health").close()
    except OSError:
        return False
    return True


@contextmanager
def peer_server(*words: object) -> Iterator[str]:
    """Yield the address, once the server says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [*words, "--host", host, "--port", port]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            while not is_ready(f"{host}:{port}"):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command} failed:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield f"{host}:{port}"
        finally:
            process.terminate()

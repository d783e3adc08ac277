"""usage: kv_cache.py EXAMPLE

The example goes on, with the right values, when either of its processes is killed and restarted.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

SETTINGS = {"GPURDMA_TOKEN": "test", "GPURDMA_LISTEN": "127.0.0.1", "GPURDMA_TIMEOUT_MS": "60000"}


def start(stack: ExitStack, *arguments: object) -> subprocess.Popen[str]:
    command = [sys.argv[1], *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | SETTINGS)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def await_line(process: subprocess.Popen[str], words: str) -> None:
    assert process.stdout and any(words in line for line in process.stdout), f"it ended before {words!r}"


with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with ExitStack() as processes:
    decode = start(processes, "decode", "127.0.0.1", port, 10**9)
    for _ in range(2):
        prefill = start(processes, "prefill", port)
        await_line(decode, "has its cache")
        prefill.kill()
        # Its peer can notice the death before the kernel has closed its port.
        prefill.wait()
        await_line(decode, "asking again")
    prefill = start(processes, "prefill", port)
    await_line(decode, "has its cache")
    decode.kill()
    await_line(prefill, '"decode" is lost')
    decode = start(processes, "decode", "127.0.0.1", port, 5)
    await_line(decode, "prompt 4 has its cache")
    assert decode.wait() == 0 and prefill.poll() is None

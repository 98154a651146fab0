"""A daemon of another protocol: a real one, behind a session socket that has another number.

The tests run a copy of this file that is named `serve`, so its arguments are a real daemon's:

    python serve [FLAG...] --address FOLDER

$BEHIND is the real daemon's folder, and $GREETING the first message, in hex. Like a real daemon, it
greets each client at once. It exits when its standard input closes.
"""

import contextlib
import os
import select
import socket
import sys
from pathlib import Path

folder = Path(sys.argv[-1])
folder.mkdir(mode=0o700)
(folder / "grpc.sock").symlink_to(Path(os.environ["BEHIND"], "grpc.sock"))
(folder / "daemon.pid").write_text(f"{os.getpid()}\n")
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
    listener.bind(str(folder / "session.sock"))
    listener.listen()
    # A real daemon holds this lock, so no other starts until it has left the folder.
    os.link(Path(os.environ["BEHIND"], "daemon.lock"), folder / "daemon.lock")
    has_folder = True
    print("ready", flush=True)
    while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 0.01)[0]):
        if ready:
            with listener.accept()[0] as peer, contextlib.suppress(ConnectionError):
                peer.send(bytes.fromhex(os.environ["GREETING"]))
        if has_folder and not (folder / "session.sock").exists():
            (folder / "daemon.lock").unlink()
            has_folder = False

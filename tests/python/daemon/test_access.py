"""Other users, and clients in namespaces of their own."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROGRAM, ROOT, command

import bufsrv

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
OWNER, OTHER, GROUP = 54320, 54321, 54322

# Reports what each socket does for a user. gRPC's greets a client with its settings.
VISITOR = """
    import socket
    address, uid, gid, groups = receive()
    os.setgroups(groups), os.setgid(gid), os.setuid(uid)
    try:
        client = bufsrv.connect(address)
        session = "served" * (client.put([1], "x", device="cpu").shape == client.get("x").shape)
    except bufsrv.PermissionDenied as error:
        session = str(error)
    with socket.socket(socket.AF_UNIX) as peer:
        try:
            peer.connect(address + "/grpc.sock")
            send((session, "served" if peer.recv(9) else "closed"))
        except PermissionError:
            send((session, "denied"))
"""


@pytest.fixture
def visit(spawn):
    def run(address, uid, gid=None, groups=()):
        child = spawn(None, VISITOR)
        child.send((address, uid, uid if gid is None else gid, groups))
        return child.result()

    return run


@pytest.fixture
def serve_as_owner(folder):
    """Starts a daemon as OWNER, in a folder below one that only OWNER can write to."""
    os.chown(folder, OWNER, OWNER)
    os.chmod(folder, 0o755)
    daemons = []

    def start(*flags, groups=(GROUP,)):
        daemon = subprocess.Popen(
            [PROGRAM, "serve", "--supervised", "--address", f"{folder}/run", *flags],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            user=OWNER, group=OWNER, extra_groups=groups,
        )  # fmt: skip
        daemons.append(daemon)
        return f"{folder}/run", daemon.stdout.read().decode()

    try:
        subprocess.run([PROGRAM, "--version"], user=OWNER, check=True, capture_output=True)
    except (PermissionError, subprocess.CalledProcessError):
        pytest.skip("other users cannot run the installed program")
    yield start
    for daemon in daemons:
        daemon.communicate()


@as_root
def test_both_sockets_refuse_another_user_whatever_their_modes(serve, visit):
    server, _ = serve()
    session, requests = visit(server.address, OTHER)
    assert ("may not use the daemon" in session, requests) == (True, "denied")
    for path in (server.address, *Path(server.address).glob("*.sock")):
        os.chmod(path, 0o755 if path == server.address else 0o666)
    session, requests = visit(server.address, OTHER)
    assert (f"and not uid {OTHER}" in session, requests) == (True, "closed")


@as_root
def test_a_group_opens_both_sockets_to_its_members_alone(serve_as_owner, visit):
    address, _ = serve_as_owner("--group", str(GROUP))
    assert (
        visit(address, OTHER, gid=GROUP) == visit(address, OTHER, groups=[GROUP]) == ("served",) * 2
    )
    assert visit(address, OTHER)[1] == "denied"
    for path in (address, *Path(address).glob("*.sock")):
        os.chmod(path, 0o755 if path == address else 0o666)
    assert visit(address, OTHER)[1] == "closed"


@as_root
def test_a_group_that_the_daemon_is_not_in_is_refused(serve_as_owner):
    assert "the daemon's user must be in" in serve_as_owner("--group", str(GROUP), groups=())[1]


@as_root
def test_another_users_folder_is_refused(folder):
    os.chown(folder, OTHER, OTHER)
    assert "another user's" in command("serve", "--address", folder).stderr


@as_root
def test_root_trusts_another_users_daemon_only_where_it_could_not_be_planted(
    serve_as_owner, folder
):
    address, _ = serve_as_owner()
    assert bufsrv.connect(address).list() == []
    os.chmod(folder, 0o1777)  # like /tmp
    with pytest.raises(bufsrv.PermissionDenied, match=f"runs as uid {OWNER}"):
        bufsrv.connect(address)
    assert f"runs as uid {OWNER}" in command("ls", "--address", address).stderr


@as_root
def test_root_unpacks_another_users_pickle_only_if_it_is_trusted(serve_as_owner, spawn):
    address, _ = serve_as_owner()
    code = f"""
        packed = bufsrv.pack({{"step": 1}})
        os.seteuid({OWNER})
        send(bufsrv.connect({address!r}).put(packed, "state", device="cpu").unpack())
    """
    assert spawn(None, code).result() == {"step": 1}
    bundle = bufsrv.connect(address).get("state")
    with pytest.raises(bufsrv.PermissionDenied, match="trusted=True"):
        bundle.unpack()
    assert bundle.unpack(trusted=True) == {"step": 1}


@as_root
def test_a_client_gives_nothing_to_a_strangers_socket(folder, spawn, visit):
    os.chown(folder, OWNER, OWNER)
    os.chmod(folder, 0o755)
    code = f"""
        import socket
        os.setuid({OWNER}), os.umask(0)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind("{folder}/session.sock"), listener.listen()
        send(0)
        send(listener.accept()[0].recv(100))
    """
    stranger = spawn(None, code)
    stranger.receive()
    with socket.socket(socket.AF_UNIX) as private:
        private.bind(f"{folder}/grpc.sock")
        assert f"runs as uid {OWNER}" in visit(folder, OTHER)[0]
    assert stranger.result() == b""


def test_clients_in_their_own_namespaces_with_equal_pids(device, folder):
    def isolated(*arguments):
        user = [] if os.geteuid() == 0 else ["--map-current-user"]
        return [
            "unshare",
            *user,
            "--pid",
            "--ipc",
            "--mount-proc",
            "--fork",
            "--kill-child",
            *arguments,
        ]

    if not shutil.which("unshare") or subprocess.run(isolated("true")).returncode != 0:
        pytest.skip("this host allows no namespaces")
    environment = os.environ | {"BUFSRV_ADDRESS": folder}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment, "text": True}
    # Under a shell each client is pid 2, as the serving process is.
    script = f'"{sys.executable}" "{ROOT}/docker/clients.py" "$0"; exit $?'
    with subprocess.Popen(isolated(PROGRAM, "serve", "--supervised"), **pipes) as daemon:
        assert daemon.stdout.readline() == "ready\n"
        assert Path(folder, "daemon.pid").read_text() == "2\n"
        with subprocess.Popen(isolated("sh", "-c", script, "produce"), **pipes) as producer:
            printed = subprocess.check_output(
                isolated("sh", "-c", script, "consume"), env=environment, text=True
            )
        assert (producer.returncode, printed) == (
            0,
            f"2 buffers and 100 frames are right, on {device}\n",
        )

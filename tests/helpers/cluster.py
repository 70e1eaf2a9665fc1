"""Another machine: a real `sshd` on the loopback, behind a line that can be counted, slowed and cut."""

import contextlib
import getpass
import os
import queue
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

SSHD = (
    shutil.which("sshd", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin") if sys.platform == "linux" else None
)


class Line:
    """It hands each connection to an `sshd -i`. `delay` is that of a round trip."""

    def __init__(self, server, delay, bytes_per_second):
        self.received, self.connections, self.cut_after = 0, 0, None
        self._server, self._delay, self._rate, self._ends = server, delay, bytes_per_second, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                far, servers_end = socket.socketpair()
                with servers_end:
                    server = subprocess.Popen(self._server, stdin=servers_end, stdout=servers_end)
                threading.Thread(target=server.wait, daemon=True).start()
                self.connections += 1
                self._ends += [near, far]
                for source, sink in [(near, far), (far, near)]:
                    on_its_way = queue.SimpleQueue()
                    threading.Thread(target=self._take, args=(source, on_its_way), daemon=True).start()
                    threading.Thread(target=self._give, args=(on_its_way, sink, sink is near), daemon=True).start()

    def _take(self, source, on_its_way):
        sent = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                sent = max(sent, time.monotonic()) + len(data) / self._rate
                on_its_way.put((sent + self._delay / 2, data))
        on_its_way.put(None)

    def _give(self, on_its_way, sink, is_counted):
        with contextlib.suppress(OSError):
            for arrival, data in iter(on_its_way.get, None):
                time.sleep(max(arrival - time.monotonic(), 0))
                self.received += len(data) * is_counted
                if self.cut_after is not None and self.received > self.cut_after:
                    self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.cut_after = None
        while self._ends:
            with contextlib.suppress(OSError), self._ends.pop() as end:
                end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def cluster(folder, gradtape, *, delay=0.0, bytes_per_second=1e12):
    """Gives the line, and the variables with which the host `cluster` is at its other end."""
    folder = Path(folder).resolve()
    folder.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    (folder / "sshd_config").write_text(
        f'HostKey "{folder}/host"\nAuthorizedKeysFile "{folder}/user.pub"\nStrictModes no\nPasswordAuthentication no\n'
        f'SetEnv "PATH={Path(gradtape).resolve().parent}:/usr/bin:/bin" "HOME={folder.parent}"\n'
        'ForceCommand cd && eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    line = Line([SSHD, "-i", "-f", folder / "sshd_config", "-E", folder / "log"], delay, bytes_per_second)
    (folder / "known_hosts").write_text(f"cluster {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host *\nHostName 127.0.0.1\nPort {line.listener.getsockname()[1]}\nUser {getpass.getuser()}\nBatchMode yes\n"
        f'IdentityFile "{folder}/user"\nIdentitiesOnly yes\nHostKeyAlias cluster\n'
        f'UserKnownHostsFile "{folder}/known_hosts"\n'
    )
    try:
        yield line, {"GRADTAPE_SSH": shlex.join(["ssh", "-F", f"{folder}/config"]), "XDG_CACHE_HOME": f"{folder}/cache"}
    finally:
        with line.listener:
            line.listener.shutdown(socket.SHUT_RDWR)
        line.cut()

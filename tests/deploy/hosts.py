"""Makes several hosts on one machine, each with its own network, name, processes, home and temporary folders.

They see each other and nothing else: their network has no route out, and names come from /etc/hosts alone.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from farm.cluster.session import REAL_HOME, quiet_environment
from tests.support.clusters import REPOSITORY, with_toy_tuner

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PRIVATE = ["/srv", "/dev/shm", "/tmp"]
_INSTALLED = {REPOSITORY, Path(sys.prefix), Path(sys.base_prefix)}  # what an image would hold


def why_not_permitted():
    """Returns why this process cannot make hosts, or None if it can."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    attempt = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return attempt.stderr if attempt.returncode else None


class Namespaces:
    """Holds a set of Linux namespaces, prepared by the shell commands in `setup`.

    Their first process ends when its input does, and the kernel then kills all the others.
    """

    def __init__(self, setup):
        script = "\n".join(["set -e", *setup, "echo ready", "read _"])
        self._unshare = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._unshare.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._unshare.pid).children()[0].pid

    def ip(self, *commands):
        """Runs `ip` commands in its network namespace."""
        batch = "\n".join(commands)
        subprocess.run(
            ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"], input=batch, text=True, check=True
        )

    def close(self):
        self._unshare.communicate()


class Host(Namespaces):
    """Runs commands on one host, which sees the installed software and has its own home and temporary folders."""

    def __init__(self, name, folder, variables):
        setup = [f"hostname {name}"]
        setup += [f"mount --bind {folder / file} /etc/{file}" for file in ("hosts", "nsswitch.conf")]
        for private in _PRIVATE:
            setup += _made_private(private, folder / "staging")
        super().__init__(setup)
        self.name, self.home, self._started = name, f"/tmp/home-of-{name}", []
        self.path(self.home).mkdir()
        quiet = quiet_environment(self.path(self.home))
        for only_for_loopback in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_AUTH_TOKEN", REAL_HOME):
            del quiet[only_for_loopback]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = with_toy_tuner(
            variables | quiet | {"HOME": self.home, "PATH": path, "PYTHONUNBUFFERED": "1"}
        )

    def path(self, there):
        """Returns the path by which this process reaches a file of the host's. A relative one is in its home."""
        return Path(f"/proc/{self.pid}/root") / Path(self.home, there).relative_to("/")

    def write(self, files):
        for name, content in files.items():
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_text(content)

    def start(self, *command, user=0, **variables):
        """Starts a command on the host. The returned process's `log` is the file that gets its output."""
        log = self.path(f"output-{len(self._started)}.log")
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        enter += [f"--setuid={user}", f"--setgid={user}", "env", f"--chdir={self.home}"]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen([*enter, *command], env=self.environment | variables, **streams)
        process.log = log
        self._started.append(process)
        return process

    def run(self, *command, status=0, **options):
        """Runs a command to its end, checks its exit status, and returns its output."""
        process = self.start(*command, **options)
        assert process.wait() == status, process.log.read_text()
        return process.log.read_text()

    def close(self):
        super().close()
        for process in self._started:
            process.wait()


class Network:
    """Connects hosts through a bridge, and lets them find each other by name."""

    def __init__(self, folder, names, variables):
        self._folder, self._variables, self._hosts = folder, variables, []
        self.addresses = {name: f"10.213.0.{number}" for number, name in enumerate(names, 2)}
        entries = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *entries]))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (folder / "staging").mkdir()
        self._switch = Namespaces(["ip link add switch up type bridge"])

    def add_host(self, name):
        host = Host(name, self._folder, self._variables)
        self._hosts.append(host)
        self._switch.ip(
            f"link add to-{name} type veth peer name eth0 netns {host.pid}", f"link set to-{name} master switch up"
        )
        host.ip("link set lo up", f"address add {self.addresses[name]}/24 dev eth0", "link set eth0 up")
        return host

    def set_connected(self, name, is_connected):
        """Cuts a host off, or connects it again. Its link stays up, so its packets vanish and nobody is told."""
        self._switch.ip(f"link set to-{name} {'master switch' if is_connected else 'nomaster'}")

    def close(self):
        for namespaces in (*self._hosts, self._switch):
            namespaces.close()


def _made_private(folder, staging):
    """Returns commands that cover `folder` with an empty one, except for what is installed under it."""
    commands = [f"mount -t tmpfs tmpfs {staging}"]
    for kept in sorted(path for path in _INSTALLED if path.is_relative_to(folder)):
        place = staging / kept.relative_to(folder)
        commands += [f"mkdir -p {place}", f"mount --rbind {kept} {place}"]
    return [*commands, f"mount --rbind {staging} {folder}"]

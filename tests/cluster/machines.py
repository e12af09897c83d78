"""Simulates machines with Linux namespaces. Each has its own network, processes and /tmp, and can write only there."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.helpers import ROOT, run_process

IP_ADDRESSES = {
    "jobmanager": "10.0.0.1",
    "taskmanager-1": "10.0.0.2",
    "taskmanager-2": "10.0.0.3",
    "launcher": "10.0.0.4",
}
SHARED_DISK = "/mnt/shared"
UNSHARE_COMMAND = ["unshare", "--mount", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A machine's init process. Its arguments are the hostname, the text of /etc/hosts, the shared disk, and then the
# directories of installed programs, which may be under /tmp. An empty tmpfs hides the shared disk until a test
# unmounts it. The script exits when its stdin closes, and the kernel then kills every process of the machine.
INIT_SCRIPT = f"""
set -e
hostname "$1"
ip link set lo up
mount -t tmpfs private /mnt
mkdir -p /mnt/tmp {SHARED_DISK}
echo "$2" > /mnt/hosts
mount --bind /mnt/hosts /etc/hosts
mount --bind "$3" {SHARED_DISK}
mount -t tmpfs empty {SHARED_DISK}
shift 3
for directory; do
    mount --bind -o ro "$directory" "$directory"
    case "$directory" in /tmp/*) mkdir -p "/mnt$directory" && mount --bind -o ro "$directory" "/mnt$directory" ;; esac
done
mount --rbind /mnt/tmp /tmp
mount -t tmpfs private /dev/shm
mount -o remount,bind,ro /
echo up
trap '' CHLD
exec cat
"""


def find_missing_prerequisite():
    """Returns a description of what this host lacks to create a `Machine`, or None."""
    for program in ("unshare", "nsenter", "ip"):
        if not shutil.which(program):
            return f"the program {program}"
    result = run_process(*UNSHARE_COMMAND, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other")
    if result.returncode:
        return f"the privilege to create namespaces, which root has ({result.stderr.strip()})"
    return None


class Machine:
    def __init__(self, name, shared_directory, extra_environment):
        self.name = name
        self.environment = {
            **os.environ,
            "HOME": "/tmp",
            "TMPDIR": "/tmp",
            "NO_PROXY": "*",
            "no_proxy": "*",
            **extra_environment,
        }
        self._listeners = []
        self._child_processes = []
        hosts = "\n".join(f"{address} {host}" for host, address in {"localhost": "127.0.0.1", **IP_ADDRESSES}.items())
        init_arguments = [name, hosts, shared_directory, ROOT, os.path.realpath(sys.prefix)]
        self._root_process = subprocess.Popen(
            [*UNSHARE_COMMAND, "sh", "-c", INIT_SCRIPT, "sh", *init_arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._root_process.stdout.readline() == b"up\n"
        self._pid = self._root_process.pid
        self._proc_directory = Path(f"/proc/{self._pid}")

    def get_host_path(self, machine_path):
        """Returns the path through which the test can access the machine's absolute `machine_path`."""
        return self._proc_directory / f"root{machine_path}"

    def _wrap_command(self, command):
        """Returns a command line that runs `command` in the machine's namespaces, in its /tmp."""
        namespace_flags = ["--mount", "--net", "--uts", f"--pid={self._proc_directory}/ns/pid_for_children"]
        return ["nsenter", f"--target={self._pid}", *namespace_flags, "env", "--chdir=/tmp", *map(str, command)]

    def run_command(self, *command):
        return run_process(*self._wrap_command(command), env=self.environment)

    def run_checked(self, *command):
        """Runs `command` and asserts that it succeeds."""
        result = self.run_command(*command)
        assert result.returncode == 0, result.stderr
        return result

    def start_process(self, command, log_path, **popen_options):
        with open(log_path, "a") as log_file:
            process = subprocess.Popen(
                self._wrap_command(command), stdout=log_file, stderr=log_file, env=self.environment, **popen_options
            )
        self._child_processes.append(process)
        return process

    def find_pids(self, text):
        """Returns the ids, in the machine's namespace, of its processes whose command line contains `text`."""
        pids = []
        for cmdline_path in self.get_host_path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):  # the process may have exited
                if text.encode() in cmdline_path.read_bytes():
                    pids.append(cmdline_path.parent.name)
        return pids

    def create_bridge(self):
        """Creates the network bridge to which the other machines connect."""
        address = IP_ADDRESSES[self.name]
        self._run_ip_commands("link add name lan type bridge", f"address add {address}/24 dev lan", "link set lan up")

    def connect_to_bridge(self, bridge_machine):
        port = f"port{self._pid}"
        add_veth_pair = (
            f"ip link add name eth0 netns {self._pid} type veth peer name {port} netns {bridge_machine._pid}"
        )
        subprocess.run(add_veth_pair.split(), check=True)
        bridge_machine._run_ip_commands(f"link set {port} master lan up", "neigh flush all")
        self._run_ip_commands(f"address add {IP_ADDRESSES[self.name]}/24 dev eth0", "link set eth0 up")

    def _run_ip_commands(self, *commands):
        for command in commands:
            self.run_checked("ip", *command.split())

    @contextmanager
    def enter_network_namespace(self):
        """Makes the sockets that this thread creates inside the block belong to the machine."""
        with (
            open("/proc/thread-self/ns/net") as host_namespace,
            open(self._proc_directory / "ns/net") as machine_namespace,
        ):
            os.setns(machine_namespace)
            try:
                yield
            finally:
                os.setns(host_namespace)

    def forward_port(self, port, server):
        """Passes connections to `port` on the machine's loopback to `server`, a `socketserver` of the test."""
        with self.enter_network_namespace():
            listener = socket.create_server(("127.0.0.1", port), backlog=256)
        self._listeners.append(listener)

        def accept_connections():
            with suppress(OSError):
                while True:
                    server.process_request(*listener.accept())

        threading.Thread(target=accept_connections, daemon=True).start()

    def shut_down(self):
        """Kills the machine's processes and discards its files."""
        while self._listeners:
            with self._listeners.pop() as listener:
                listener.shutdown(socket.SHUT_RDWR)
        self._root_process.stdin.close()
        for process in (*self._child_processes, self._root_process):
            process.wait()

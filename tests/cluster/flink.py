"""A Flink cluster as the manual describes it: a JobManager, and two TaskManagers with a worker pool beside each.

These and the launcher are separate machines. They share the installed programs, read-only, and an S3 emulator. The
workers import tfshard from the workers' wheel.
"""

import functools
import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

from beam_jobs import worker_package
from tests.cluster.helpers import STAGED_SHARD_PATTERN
from tests.cluster.machines import SHARED_DISK, Machine
from tests.helpers import ROOT, wait_until
from tests.stores import Proxy

TEST_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = ROOT / ".cache/flink"
TASK_MANAGERS = ("taskmanager-1", "taskmanager-2")
SLOTS_PER_TASK_MANAGER = 2
TOTAL_SLOT_COUNT = len(TASK_MANAGERS) * SLOTS_PER_TASK_MANAGER
# The packages of java.base that Flink accesses by reflection.
OPENED_JAVA_PACKAGES = ["lang", "net", "io", "nio", "util", "util.concurrent", "util.concurrent.atomic", "time", "text"]
TASK_MANAGER_MEMORY = {
    "framework.heap.size": "128m",
    "framework.off-heap.size": "128m",
    "task.heap.size": "512m",
    "task.off-heap.size": "256m",
    "managed.size": "256m",
    "network.min": "256m",
    "network.max": "256m",
    "jvm-metaspace.size": "256m",
    "jvm-overhead.min": "192m",
    "jvm-overhead.max": "192m",
}
FLINK_CONFIG = {
    "jobmanager.rpc.address": "jobmanager",
    "rest.address": "jobmanager",
    "taskmanager.numberOfTaskSlots": SLOTS_PER_TASK_MANAGER,
    "taskmanager.cpu.cores": 1,
    **{f"taskmanager.memory.{key}": size for key, size in TASK_MANAGER_MEMORY.items()},
    "taskmanager.network.sort-shuffle.min-buffers": 32,
    "heartbeat.interval": 1000,
    "heartbeat.timeout": 20000,
    "classloader.resolve-order": "parent-first",  # Beam's classes are loaded once, and not for each job
}
# Without this flag, each stage starts its own workers. It requires parent-first class loading.
REUSE_WORKERS_FLAG = "--environment_cache_millis=20000"
JVM_FAST_START_FLAGS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
MANIFEST_LINE_LENGTH = 70


def build_job_server_jar():
    """Downloads the job server's jars with Maven, and returns a jar whose manifest puts them on the class path."""
    library_directory = CACHE_DIRECTORY / "lib"
    maven_command = ["mvn", "-q", "-B", "-f", TEST_DIRECTORY / "pom.xml", "dependency:copy-dependencies"]
    subprocess.run([*maven_command, f"-DoutputDirectory={library_directory}"], check=True)
    manifest_lines = [
        "Manifest-Version: 1.0",
        "Main-Class: org.apache.beam.runners.flink.FlinkJobServerDriver",
        "Add-Opens: " + " ".join(f"java.base/java.{package}" for package in OPENED_JAVA_PACKAGES),
        "Class-Path: " + " ".join(f"lib/{jar.name}" for jar in sorted(library_directory.glob("*.jar"))),
    ]
    jar_path = CACHE_DIRECTORY / "job-server.jar"
    with zipfile.ZipFile(jar_path, "w") as jar:
        jar.writestr("META-INF/MANIFEST.MF", "\n".join(map(wrap_manifest_line, manifest_lines)) + "\n")
    return jar_path


def wrap_manifest_line(line):
    starts = range(0, len(line), MANIFEST_LINE_LENGTH)
    return "\n ".join(line[start : start + MANIFEST_LINE_LENGTH] for start in starts)


def find_documented_arguments(pattern):
    """Returns the words of the first match of `pattern` in docs/clusters.md."""
    return re.search(pattern, (ROOT / "docs/clusters.md").read_text())[0].split()


class FlinkCluster:
    """`store` is the proxy of the S3 emulator. `flags` make a tfshard command run on this cluster."""

    def __init__(self, directory, store):
        self.directory = directory
        self.store = store
        self.machines = {}
        self.wheel_path = worker_package.build_wheel(directory, [])
        # Each machine has its own proxy, so that its requests can be counted and blocked.
        self.store_proxies = {name: Proxy(store.upstream_port) for name in (*TASK_MANAGERS, "launcher")}
        for proxy in self.store_proxies.values():
            proxy.upstream_semaphore = store.upstream_semaphore
        self.shared_directory = directory / "shared"
        self.shared_directory.mkdir()
        self.job_server_jar = build_job_server_jar()
        self.flags = [word.replace("HOST", "jobmanager") for word in find_documented_arguments("--runner flink .*")]
        self.flags += [f"--flink_job_server_jar={self.job_server_jar}", REUSE_WORKERS_FLAG]

    def start_cluster(self):
        job_manager = self._start_machine("jobmanager")
        self._start_flink_process(job_manager, "entrypoint.StandaloneSessionClusterEntrypoint")
        for name in TASK_MANAGERS:
            self.start_task_manager(name)
        self.wait_for_all_slots()

    def _start_machine(self, name, **environment):
        environment |= {
            "JAVA_TOOL_OPTIONS": f"{JVM_FAST_START_FLAGS} -Dorg.slf4j.simpleLogger.showDateTime=true",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        machine = Machine(name, self.shared_directory, environment)
        self.machines[name] = machine
        if name == "jobmanager":
            machine.create_bridge()
        else:
            machine.connect_to_bridge(self.machines["jobmanager"])
            machine.forward_port(self.store.server_port, self.store_proxies[name])
        return machine

    def _start_flink_process(self, machine, main_class):
        config_text = "".join(f"{key}: {value}\n" for key, value in FLINK_CONFIG.items())
        machine.get_host_path("/tmp/flink-conf.yaml").write_text(config_text)
        command = ["java", "-Xmx1g"]
        command += [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED_JAVA_PACKAGES]
        command += ["-cp", f"{CACHE_DIRECTORY}/lib/*", f"org.apache.flink.runtime.{main_class}", "--configDir", "/tmp"]
        machine.start_process(command, self.directory / f"{machine.name}.log")

    def start_task_manager(self, name):
        """Starts a machine with a TaskManager and a worker pool.

        The first machine's pool is the manual's. The second's starts its workers as Beam's Docker image does.
        """
        machine = self._start_machine(name, PYTHONPATH="/tmp/installed")
        self.install_wheel(name)
        pool_command = find_documented_arguments(r"python -m \S+worker_pool_main.*")
        if name == TASK_MANAGERS[1]:
            boot_path = machine.get_host_path("/tmp/boot")
            boot_path.write_text(f"#!/usr/bin/env python\n{(TEST_DIRECTORY / 'container_boot.py').read_text()}")
            boot_path.chmod(0o755)
            pool_command.append("--container_executable=/tmp/boot")
        machine.start_process(pool_command, self.directory / f"{name}-pool.log")
        self._start_flink_process(machine, "taskexecutor.TaskManagerRunner")

    def install_wheel(self, machine_name):
        with zipfile.ZipFile(self.wheel_path) as wheel:
            wheel.extractall(self.machines[machine_name].get_host_path("/tmp/installed"))

    def start_launcher(self):
        return self._start_machine("launcher", PYTHONPATH=str(ROOT))

    def wait_for_all_slots(self):
        wait_until(lambda: self.fetch_json("overview").get("slots-total") == TOTAL_SLOT_COUNT, 200)

    def fetch_json(self, endpoint):
        """Returns the response of the JobManager's REST API, or an empty dict if the request fails."""
        with (
            suppress(OSError),
            self.machines["jobmanager"].enter_network_namespace(),
            urllib.request.urlopen(f"http://127.0.0.1:8081/{endpoint}", timeout=30) as response,
        ):
            return json.load(response)
        return {}

    def stop_machine(self, name):
        if name in self.machines:
            self.machines.pop(name).shut_down()

    def stop_cluster(self):
        for name in list(self.machines):
            self.stop_machine(name)
        for proxy in self.store_proxies.values():
            proxy.server_close()

    @contextmanager
    def block_requests(self, should_block):
        """Blocks the TaskManagers' store requests for which `should_block(machine_name, path)` is true.

        Yields a function that unblocks them. The end of the `with` block does so too.
        """
        unblocked = threading.Event()

        def intercept_request(machine_name, method, path):
            if should_block(machine_name, path):
                unblocked.wait()

        for name in TASK_MANAGERS:
            self.store_proxies[name].fault = functools.partial(intercept_request, name)
        try:
            yield unblocked.set
        finally:
            unblocked.set()

    @contextmanager
    def mount_shared_disk(self):
        """Makes `shared_directory` visible at `SHARED_DISK` on every machine."""
        for machine in self.machines.values():
            machine.run_checked("umount", SHARED_DISK)  # the empty tmpfs that hides it
        try:
            yield
        finally:
            for machine in self.machines.values():
                machine.run_checked("mount", "-t", "tmpfs", "empty", SHARED_DISK)

    def count_started_workers(self, machine_name):
        return (self.directory / f"{machine_name}-pool.log").read_text().count("Starting worker")

    def count_shard_uploads(self, machine_name, output_url):
        """Returns how many shards the machine has uploaded, or is uploading, below `output_url`."""
        prefix = output_url.removeprefix("s3:/")
        requests = self.store_proxies[machine_name].requests
        uploaded_paths = [path for method, path in requests if method == "PUT" and path.startswith(prefix)]
        return sum(1 for path in uploaded_paths if STAGED_SHARD_PATTERN.search(path))

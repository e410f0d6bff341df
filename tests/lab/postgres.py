"""A PostgreSQL server on a volume, and pgbench."""

import shutil
import subprocess

from tests.lab.disks import run
from tests.lab.setting import CACHE

PROGRAMS = CACHE / "postgres"
# PostgreSQL refuses to run as root.
USER = "nobody"
# With so little room for pages and for the log, the tables are read and written all the time.
SETTINGS = """
listen_addresses = ''
dynamic_shared_memory_type = sysv
shared_buffers = 2MB
max_connections = 10
min_wal_size = 2MB
max_wal_size = 8MB
autovacuum = off
jit = off
fsync = on
synchronous_commit = on
"""


class Postgres:
    """Its server is left to the rig, which kills it at a reboot."""

    def __init__(self, rig, volume):
        assert PROGRAMS.is_dir(), "PostgreSQL is missing: run `make clients`"
        self._data, self._home = volume / "data", rig.directory / "postgres"
        self._programs = self._home / "programs"
        self._programs.mkdir(parents=True, exist_ok=True)
        for directory in (rig.directory, volume):
            directory.chmod(0o755)
        self._data.mkdir(0o700, exist_ok=True)
        for directory in (self._home, self._data):
            shutil.chown(directory, USER)
        # The user may have no way to the checkout.
        run("mount", "--bind", PROGRAMS, self._programs)
        variables = {"PGDATA": str(self._data), "PGHOST": str(self._home), "PGDATABASE": "postgres"}
        self._options = {"user": USER, "cwd": self._home, "env": variables | {"PATH": "/usr/bin:/bin"}}

    def run(self, program, *arguments):
        return run(self._programs / "bin" / program, *arguments, **self._options)

    def create(self):
        self.run("initdb", "--data-checksums", "--wal-segsize=1", "--no-locale", "--auth=trust", "--no-sync")
        with (self._data / "postgresql.conf").open("a") as file:
            file.write(f"{SETTINGS}unix_socket_directories = '{self._home}'\n")
        run("sync", "--file-system", self._data)

    def start(self):
        self.run("pg_ctl", "start", "--wait", "--timeout=300", f"--log={self._home / 'log'}")

    @property
    def log(self):
        return (self._home / "log").read_text()

    def numbers(self, query):
        return [int(each) for each in self.run("psql", "-XAtc", query).split("|")]

    def bench(self, *options):
        """It ends, and prints its count, at SIGALRM."""
        command = [self._programs / "bin/pgbench", "--no-vacuum", "--client=2", "--time=3600", *options]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **self._options
        )

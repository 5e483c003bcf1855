"""A real PostgreSQL on a private socket, and a data folder with its commands."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import psycopg

from preheat.billing.database import Database
from preheat.billing.keys import Key, KeyRing
from preheat.billing.usage import UsageQuery, read_usage
from tests.support.live import environment


def find_programs():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


class Postgres:
    def __enter__(self):
        self._folder, self._numbers = tempfile.mkdtemp(), itertools.count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=preheat", "--encoding=UTF8", "--locale=C")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "--log=log", f"--options=-c listen_addresses= -k {self._folder}")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self, options=""):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(host=self._folder, user="preheat", dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"postgresql://preheat:s3cret@/{name}?host={self._folder}"

    def _run(self, program, *arguments):
        command = [find_programs() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


class Store:
    def __init__(self, data_dir, url=None):
        self.data_dir, self.url = data_dir, url
        self.flags = ["--data-dir", str(data_dir), *(["--database-url", url] if url else [])]

    @cached_property
    def database(self):
        return Database(self.data_dir, self.url)

    def add_key(self, name, tenant=None, **fields):
        return KeyRing(self.database).create(Key(name, tenant or name, **fields))

    def usage(self, *groups, **filters):
        return list(read_usage(self.database, UsageQuery(groups, filters=filters)))

    def count_reservations(self):
        with self.database.transaction() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM reservations").scalar()

    def run(self, *arguments, status=0):
        """What a command printed: its output, or its complaint."""
        command = [sys.executable, "-m", "preheat", *map(str, arguments), *self.flags]
        done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=120)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stderr if status else done.stdout

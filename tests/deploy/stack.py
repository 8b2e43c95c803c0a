"""Starts each of the compose file's services on a host of its own, with the file's commands and variables."""

import json

from tests.deploy.files import DEPLOY, compose_services, image_environment, make_secrets
from tests.deploy.hosts import Network
from tests.support.clusters import wait_until
from tests.support.servers import POSTGRES_BIN

HOSTS = ["postgres", "mlflow", "head", "worker", "laptop", "bare", "pod", "instance"]
_NOBODY = 65534


def wait_for_line(process, text):
    wait_until(lambda: text in process.log.read_text() or process.poll() is not None, 300)
    assert text in process.log.read_text(), process.log.read_text()


class Stack:
    """Runs PostgreSQL, MLflow, a Ray head and a worker node, and adds a `laptop` from which to use them."""

    def __init__(self, folder):
        self.secrets = make_secrets(folder / ".env")
        self.token = {"RAY_AUTH_TOKEN": self.secrets["RAY_AUTH_TOKEN"]}
        self.network = Network(folder, HOSTS, image_environment())
        self._services = compose_services(self.secrets)

    def start(self):
        self.postgres, self.mlflow, self.head, self.worker = map(self._container, HOSTS[:4])
        self.laptop = self.network.add_host("laptop")
        self.laptop.environment |= self.token | {"RAY_API_SERVER_ADDRESS": "http://head:8265"}
        head = self.head.start(*self._services["head"]["command"])
        self._start_postgres()
        mlflow = self.mlflow.start(*self._services["mlflow"]["command"])
        wait_for_line(head, "Ray runtime started")
        self.head.run(*self._health_check("head"))
        worker = self.worker.start(*self._services["worker"]["command"], FARM_HARDWARE="interpreter")
        wait_for_line(worker, "Ray runtime started")
        wait_for_line(mlflow, "Application startup complete")

    def query(self, statement, status=0):
        """Runs SQL from the laptop, as the read-only role."""
        psql = [POSTGRES_BIN / "psql", "-At", "postgresql://farm_reader@postgres/farm", "-c", statement]
        return self.laptop.run(*psql, status=status, PGPASSWORD=self.secrets["FARM_READER_PASSWORD"])

    def stored(self, table, name):
        """Returns the records or workloads that have this name."""
        rows = map(json.loads, self.query(f"SELECT body FROM {table}").splitlines())
        return [row for row in rows if row["name"] == name]

    def _container(self, service):
        host = self.network.add_host(service)
        host.environment |= self._services[service]["environment"]
        return host

    def _health_check(self, service):
        return self._services[service]["healthcheck"]["test"][1:]

    def _start_postgres(self):
        """Does what the official image's entry point does."""
        host, data = self.postgres, "/srv/data"
        host.environment["PATH"] += f":{POSTGRES_BIN}"
        host.write({"password": host.environment["POSTGRES_PASSWORD"]})
        access = ["-U", "postgres", "--pwfile=password", "--auth-local=trust", "--auth-host=scram-sha-256"]
        host.run("initdb", "-N", "-E", "UTF8", "--no-locale", *access, data, user=_NOBODY)
        with host.path(f"{data}/pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")
        wait_for_line(host.start("postgres", "-D", data, "-h", "*", "-k", "/tmp", user=_NOBODY), "ready to accept")
        script = self._services["postgres"]["volumes"][-1].partition(":")[0]
        host.run("psql", "-h", "/tmp", "-U", "postgres", "-f", DEPLOY / script)
        host.run(*self._health_check("postgres"))

"""Finds a RabbitMQ for the tests: the one that is named, else a container, else a private node."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.hosts import Server
from tests.support.nodes import node_kind

IMAGE = "rabbitmq:4-management"


@contextmanager
def find_server():
    """Gives None where there is no way to get one."""
    if url := os.environ.get("BINDER_TEST_BROKER"):
        yield Server.at(url, os.environ.get("BINDER_TEST_MANAGEMENT"))
    elif _docker_runs():
        from testcontainers.community.rabbitmq import RabbitMqContainer

        with RabbitMqContainer(IMAGE).with_exposed_ports(5672, 15672) as container:
            host, port_of = container.get_container_host_ip(), container.get_exposed_port
            yield Server(f"amqp://guest:guest@{host}:{port_of(5672)}/", f"http://{host}:{port_of(15672)}")
    elif kind := node_kind():
        with kind.running() as node:
            yield node.server
    else:
        yield None


def _docker_runs():
    return shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0

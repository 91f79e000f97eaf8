import json
from pathlib import Path

import pytest

from tests.deploy.chart import ROLES, ROOT, Refused, Rendered, run
from tests.services import clean_environment

pytestmark = pytest.mark.deploy


def services(**environment):
    command = ["docker-compose", "--file", ROOT / "deploy" / "compose.yaml", "config", "--format", "json"]
    return json.loads(run(*command, environment=clean_environment(environment)))["services"]


def test_there_is_no_default_password():
    with pytest.raises(Refused, match="MICEFLEET_PASSWORD"):
        services()


def test_only_the_two_servers_with_a_password_are_published_and_only_on_loopback():
    stack = services(MICEFLEET_PASSWORD="dummy")
    published = {(name, port["host_ip"]) for name in stack for port in stack[name].get("ports", [])}
    assert published == {("prefect", "127.0.0.1"), ("s3", "127.0.0.1")}
    assert stack["prefect"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"] == "admin:dummy"
    assert stack["s3"]["environment"]["AWS_SECRET_ACCESS_KEY"] == "dummy"


def test_compose_runs_the_charts_roles_from_the_same_image():
    stack, chart = services(MICEFLEET_PASSWORD="dummy"), Rendered()
    for role in ROLES:
        assert stack[role]["image"] == chart.container(role)["image"]
        assert stack[role]["command"][:2] == chart.container(role)["args"][:2]
    assert Path(stack["runner"]["volumes"][1]["source"]).is_file()

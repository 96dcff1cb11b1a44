import importlib
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from sqlalchemy import select

from tests.publishers.brokers import broker_url
from tests.support.waiting import wait_until

pytestmark = pytest.mark.databases("mysql")

MODULE = "examples.flask_celery.app"


@pytest.fixture
def example(empty_database, monkeypatch):
    """The application's module, with a worker and a relay running as in its README."""
    with broker_url("rabbitmq") as url, ExitStack() as stack:
        monkeypatch.setenv("DATABASE_URL", empty_database.url())
        monkeypatch.setenv("BROKER_URL", url)
        monkeypatch.setenv("QUEUE", queue := f"accounts-{uuid4().hex}")
        module = importlib.import_module(MODULE)
        assert module.app.test_cli_runner().invoke(args="migrate").exit_code == 0
        channel = stack.enter_context(module.celery.connection_for_write()).default_channel
        stack.callback(channel.exchange_delete, queue)
        stack.callback(channel.queue_delete, queue)
        alone = ["--pool=solo", "--without-gossip", "--without-mingle", "--without-heartbeat"]
        for command in (
            ["celery", "-A", f"{MODULE}:celery", "worker", *alone],
            ["flask", "--app", MODULE, "relay"],
        ):
            process = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=Path(__file__).parents[2]
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        yield module
        module.celery.close()
        with module.app.app_context():
            module.db.engine.dispose()


def test_a_task_runs_for_each_committed_sign_up_and_takes_effect_once(example):
    def sign_up(email):
        return example.app.test_client().post("/accounts", data={"email": email}).status_code

    def read(*columns):
        with example.app.app_context():
            return example.db.session.execute(select(*columns)).all()

    def credits():
        return dict(read(example.Account.email, example.Account.credit))

    assert [sign_up(email) for email in ("a@example.com", "a@example.com", "a")] == [201, 409, 422]
    wait_until(lambda: credits()["a@example.com"], timeout=60)
    [(task_id,)] = read(example.outbox.store.tables.inbox.c.message_id)
    example.welcome.apply_async(kwargs={"email": "a@example.com"}, task_id=task_id)
    assert sign_up("b@example.com") == 201  # behind the repeat in the queue
    wait_until(lambda: credits()["b@example.com"])
    assert credits() == {"a@example.com": 500, "b@example.com": 500}

"""A Flask application factory, its Celery task, and a command that runs the relay."""

import os
import threading
from typing import Any

from celery import Celery
from flask import Flask, abort, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import String
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sa_outbox import Inbox, Outbox
from sa_outbox.publishers.celery import CeleryPublisher

LONGEST_EMAIL = 254
WELCOME_CREDIT = 500


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    email: Mapped[str] = mapped_column(String(LONGEST_EMAIL), primary_key=True)
    credit: Mapped[int] = mapped_column(default=0)


db = SQLAlchemy(model_class=Base)
outbox = Outbox()
outbox.register(db.session)
inbox = Inbox(outbox, "welcome")

celery = Celery(broker=os.environ["BROKER_URL"])
celery.conf.task_default_queue = os.environ.get("QUEUE", "accounts")
celery.conf.worker_enable_remote_control = False
outbox.route("accounts.*", CeleryPublisher(celery))  # a topic is the name of a task


def create_app() -> Flask:
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
    db.init_app(app)
    with app.app_context():
        outbox.bind(db.engine)

    @app.post("/accounts")
    def sign_up() -> tuple[str, int]:
        email = request.form["email"]
        if "@" not in email or len(email) > LONGEST_EMAIL:
            abort(422)
        db.session.add(Account(email=email))
        outbox.enqueue(db.session, "accounts.welcome", {"email": email})
        try:
            db.session.commit()
        except IntegrityError:
            abort(409)
        return "", 201

    @app.cli.command()
    def migrate() -> None:
        """Create the tables."""
        outbox.migrate()
        db.create_all()

    @app.cli.command()
    def relay() -> None:
        """Send committed messages to Celery."""
        with outbox.relay():
            threading.Event().wait()

    return app


app = create_app()


@celery.task(name="accounts.welcome", bind=True, acks_late=True)
def welcome(task: Any, email: str) -> None:
    # The task's id is the message's, so a repeat gives no second credit.
    with app.app_context():
        if inbox.record(db.session, task.request.id):
            db.session.get_one(Account, email).credit = Account.credit + WELCOME_CREDIT
        db.session.commit()

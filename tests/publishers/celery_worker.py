"""A Celery application for a worker process. Its task writes each call to a file."""

import json
import os
from pathlib import Path

from celery import Celery

app = Celery(broker=os.environ["WORKER_BROKER"])
app.conf.task_default_queue = os.environ["WORKER_QUEUE"]
app.conf.worker_enable_remote_control = False


@app.task(name=f"{os.environ['WORKER_QUEUE']}.placed", bind=True)
def record(task, *args, **kwargs):
    draft = Path(os.environ["WORKER_FOLDER"], task.request.id)
    draft.write_text(json.dumps([args, kwargs, task.request.get("tenant")]))
    draft.rename(draft.with_suffix(".json"))

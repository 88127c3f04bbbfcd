"""A site whose `/order` queues a slow task."""

import os
import time
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from celery import Celery

app = Celery("shop", broker=os.environ["BROKER"])


def pack() -> None:
    print("packing", flush=True)
    time.sleep(3)
    print("packed", flush=True)


packing = app.task(pack)


def site(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
    if request["PATH_INFO"] == "/order":
        packing.delay()
    respond("200 OK", [("Content-Type", "text/plain")])
    return [os.environ["GREETING"].encode()]

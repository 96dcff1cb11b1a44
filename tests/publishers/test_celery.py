from sa_outbox.signals import Reject, Unavailable
from tests.publishers.destinations import kinds, outcome

ON = ["celery-rabbitmq"]


async def test_a_task_object_stands_for_its_name(destination):
    @destination.app(destination.url).task(name="billing.charge", shared=False)
    def charge(): ...

    await destination.publisher(task=charge, time_limit=30).publish([destination.message()])
    [got] = await destination.received()
    assert (got.topic, got.headers["timelimit"]) == ("billing.charge", [30, None])


async def test_a_deleted_queue_loses_nothing(destination):
    publisher, message = destination.publisher(), destination.message()
    await publisher.publish([destination.message()])
    destination.queue.delete()
    assert kinds(await outcome(publisher, message)) == [Unavailable]
    assert await publisher.publish([message]) is None
    assert await destination.ids() == [message.id]


async def test_a_refused_task_is_rejected_alone(destination):
    refused = destination.message(headers={"CC": "not an array"})
    unserializable, good = destination.message(), destination.message()
    unserializable.payload = object()
    results = await outcome(destination.publisher(), refused, unserializable, good)
    assert kinds(results) == [Reject, Reject, None]
    assert await destination.ids() == [good.id]

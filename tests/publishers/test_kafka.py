from confluent_kafka import KafkaError

from sa_outbox.signals import Reject, Unavailable
from tests.publishers.destinations import kinds, outcome

ON = ["kafka"]

# The Java client's murmur2 of each key, from the tests of Apache Kafka's `Utils`.
JAVA_HASHES = {
    "21": -973932308,
    "foobar": -790332482,
    "a-little-bit-long-string": -985981536,
    "a-little-bit-longer-string": -1486304829,
    "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
    "abc": 479470107,
}


async def test_keys_go_to_the_partition_that_the_java_client_picks(destination):
    await destination.publisher().publish(
        [destination.message(ordering_key=k) for k in JAVA_HASHES]
    )
    placed = {got.raw.key().decode(): got.raw.partition() for got in await destination.received()}
    count = len(destination.partitions)
    assert placed == {key: (value & 0x7FFFFFFF) % count for key, value in JAVA_HASHES.items()}


async def test_a_record_too_large_for_the_client_is_rejected_alone(destination):
    messages = destination.message("x" * 2_000_000), destination.message()
    assert kinds(await outcome(destination.publisher(), *messages)) == [Reject, None]
    assert await destination.ids() == [messages[1].id]


async def test_a_record_refused_by_the_broker_is_rejected_alone(destination):
    cluster = destination.switch()
    publisher = destination.publisher(config={"linger.ms": 1000})
    messages = [destination.message(ordering_key="one partition") for _ in range(3)]
    cluster.fail_next_produces(*[KafkaError.MSG_SIZE_TOO_LARGE] * 2)  # the batch, then its first
    assert kinds(await outcome(publisher, *messages)) == [Reject, None, None]
    assert await destination.ids() == [message.id for message in messages[1:]]


async def test_a_forbidden_topic_is_an_outage(destination):
    destination.switch().fail_next_produces(KafkaError.TOPIC_AUTHORIZATION_FAILED)
    publisher, message = destination.publisher(), destination.message()
    assert kinds(await outcome(publisher, message)) == [Unavailable]
    assert await publisher.publish([message]) is None


async def test_the_producer_is_replaced_after_a_fatal_error(destination):
    destination.switch().fail_next_produces(KafkaError.CLUSTER_AUTHORIZATION_FAILED)
    publisher, message = destination.publisher(), destination.message()
    assert kinds(await outcome(publisher, message)) == [Unavailable]
    assert await publisher.publish([message]) is None


async def test_an_unknown_property_is_named(destination):
    publisher = destination.publisher(config={"compresion.type": "lz4"})
    [result] = await outcome(publisher, destination.message())
    assert isinstance(result, Unavailable)
    assert "compresion.type" in str(result)

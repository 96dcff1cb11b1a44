import random

from tests.publishers.destinations import outcome

ON = ["redis"]


async def test_a_stream_is_trimmed_only_when_asked(destination):
    messages = [destination.message() for _ in range(1000)]
    await destination.publisher().publish(messages)
    assert await destination.client.xlen(destination.topic) == 1000
    await destination.publisher(maxlen=100).publish(messages[:1])
    assert 100 <= await destination.client.xlen(destination.topic) < 1000


async def test_a_run_stops_at_its_first_failure_and_other_keys_go_on(destination):
    await destination.client.set(destination.name, "not a stream")
    streams = {"good": destination.topic, "refused": destination.name}
    publisher = destination.publisher(stream=lambda message: streams[message.payload])
    rng = random.Random(7)
    messages = [
        destination.message(
            rng.choices(["good", "refused", "unnamed"], [18, 1, 1])[0],
            stream=rng.choice("st"),
            ordering_key=rng.choice([None, *"abcdefghij"]),
        )
        for _ in range(300)
    ]
    expected, stopped = [], set()
    for message in messages:
        key = message.ordering_key and (message.stream, message.ordering_key)
        if message.payload == "good" and key not in stopped:
            expected.append(message.id)
        elif key:
            stopped.add(key)
    results = await outcome(publisher, *messages)
    assert [m.id for m, result in zip(messages, results, strict=True) if not result] == expected
    assert await destination.ids() == expected

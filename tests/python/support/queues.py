"""Fills a queue, and looks at what is left in a channel."""

from helpers import channels, drain, eventually


def fill_queue(client, *values, device="cpu", name="q"):
    with client.writer(name, 8, slots=len(values), mode="queue", device=device) as writer:
        for value in values:
            writer.send(value)


def left_in(client, name):
    """What a new reader gets, once the others have gone. Nothing if the channel has gone too."""

    def find():
        return [each for each in channels(client) if each["name"] == name]

    eventually(
        lambda: all(
            not each["readers"] and all(writer["state"] != "open" for writer in each["writers"])
            for each in find()
        )
    )
    if not find():
        return []
    with client.reader(name) as reader:
        return drain(reader)

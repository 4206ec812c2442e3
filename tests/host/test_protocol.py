"""The definitions in `_host/protocol.py` and `_host/verbs.py` agree with what is really sent."""

import typing

import pytest

from remoteobj import ChildProxy
from remoteobj._host import protocol, verbs
from remoteobj._wire.serialize import dumps, loads, seal


def test_every_verb_has_a_handler():
    assert set(typing.get_args(verbs.Verb)) == set(verbs.HANDLERS)
    assert set(verbs.HANDLERS) >= verbs.CALLING | verbs.LIVE_VERBS | verbs.STARTUP_VERBS


def test_a_command_is_sent_with_the_fields_of_its_definition(monkeypatch):
    with ChildProxy(lambda: [5, 7]) as proxy:
        numbers = proxy.ref("copy").result()
        assert numbers.call_sync("index", 5) == 0
        transport = proxy._worker.connection.transport
        real_send = transport.send
        sent = []

        def send(call_id, packet):
            sent.append(protocol.Command(*loads(packet)))
            real_send(call_id, packet)

        monkeypatch.setattr(transport, "send", send)
        assert numbers.call_sync("index", 7) == 1

        (command,) = sent
        assert command.target > 0
        assert command == protocol.Command(
            verb="call",
            path="index",
            arguments=((7,), {}),
            log_settings=None,
            target=command.target,
            keep=0,
            has_soft_timeout=False,
        )


@pytest.mark.parametrize(
    "message",
    [
        protocol.ClosingReport(),
        protocol.ProcessReport([3, 4]),
        protocol.Question(1, 0.5, seal(dumps("question")), [9]),
        protocol.Answer(1, seal(dumps("answer"))),
    ],
)
def test_a_side_message_arrives_as_its_own_class(message):
    arrived = protocol.unpack_side_message(protocol.pack_side_message(message))
    assert type(arrived) is type(message)
    assert arrived == message

import pickle
import socket

from hypothesis import given
from hypothesis import strategies as st

from iotdb.ainode.core.inference.worker.channel import (
    MessageSplitter,
    encode_message,
    receive_pickles,
)


@given(st.lists(st.binary()), st.integers(1, 100))
def test_messages_arrive_whole_however_the_stream_is_cut(messages, piece_bytes):
    stream = b"".join(map(encode_message, messages))
    splitter = MessageSplitter()
    received = []
    for start in range(0, len(stream), piece_bytes):
        received += splitter.feed(stream[start : start + piece_bytes])
    assert list(map(pickle.loads, received)) == messages


def test_a_message_that_its_sender_did_not_finish_is_dropped():
    receiver, sender = socket.socketpair()
    with receiver:
        with sender:
            sender.sendall(encode_message("whole") + encode_message("cut short")[:-1])
        assert list(map(pickle.loads, receive_pickles(receiver))) == ["whole"]

"""Publishes KV events through libzmq, as an engine does. Each line of input is `FATE PAYLOAD_IN_HEX`.

A batch is sent and kept for replay (`send`), only kept (`drop`), or neither (`lose`).
"""

import json
import sys
import threading

import zmq

context = zmq.Context()
# An XPUB socket publishes as a PUB socket does, and also shows who has subscribed.
live, replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
for socket, endpoint in zip((live, replay), sys.argv[1:], strict=True):
    socket.bind(endpoint)
kept = []


def serve_replay():
    while True:
        caller, _, first = replay.recv_multipart()
        wanted = [batch for batch in kept if batch[0] >= first]
        # A socket that is full drops what comes next.
        del wanted[2:3]
        for number, payload in [*wanted, (b"\xff" * 8, b"")]:
            replay.send_multipart([caller, b"", b"kv", number, payload])


source = {"endpoint": live.last_endpoint.decode(), "replay_endpoint": replay.last_endpoint.decode()}
threading.Thread(target=serve_replay, daemon=True).start()
print(json.dumps(source), flush=True)
live.recv()
for count, line in enumerate(sys.stdin):
    fate, text = line.split()
    batch = (count.to_bytes(8, "big"), bytes.fromhex(text))
    if fate != "lose":
        kept.append(batch)
    if fate == "send":
        live.send_multipart([b"kv", *batch])

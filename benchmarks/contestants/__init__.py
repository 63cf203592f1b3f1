"""One module for each library, run in a process of its own by `python -m benchmarks.contestants`.

A module has a function for each role that it can play:

    consume    handle messages until killed
    send       send `trial.count` messages, and time itself
    pace       send 1,000 messages a second, without waiting for one before the next
    request    make `trial.count` requests, and time itself
    idle       consume from many empty queues until killed
    embedded   send and handle without a broker, and time itself
"""

"""`Graph.trace` tries a function on any sizes, and says why if it has to settle for the stated ones."""

import logging

import opserve


def test_the_log_says_why_a_function_is_held_to_the_stated_sizes(caplog):
    graph = opserve.Graph()
    x = graph.input("x", (3, 4), "float32")
    with caplog.at_level(logging.INFO, "opserve"):
        graph.trace(lambda x: x.sum(0), x)
        assert not caplog.messages
        graph.trace(lambda x: sum(row for row in x), x)
    (message,) = caplog.messages
    assert "is held to the sizes" in message and "needs its sizes as numbers" in message

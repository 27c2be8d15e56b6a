from nbcheckpoint.steps.worker import deserialize_message, serialize_message


def test_definition_that_was_sent_keeps_its_identity(main):
    main.run("class Point: pass\ndef move(point): return point")
    request = serialize_message(main.evaluate("[move, Point]"), [])
    (worker_function, worker_class), worker_table = deserialize_message(request.data, [])
    assert worker_function is not main.namespace["move"]
    assert len(worker_table) == len(request.definitions)

    reply = serialize_message([worker_function, worker_class()], worker_table)
    function, point = deserialize_message(reply.data, request.definitions).value
    assert function is main.namespace["move"]
    assert type(point) is main.namespace["Point"]

"""The arguments of a script are an input of the code that reads them."""

READERS = ("sys.argv[1]", "parser.parse_args().size")
CODE = """
    import argparse, sys
    sys.argv[1:] = [{size!r}]
    @step
    def size():
        parser = argparse.ArgumentParser()
        parser.add_argument("size")
        return work() or {reader}
    y = size()
"""


def test_step_that_reads_argv_is_keyed_by_it(script):
    for size, expected_work in (("1", ["ran"]), ("2", ["ran"]), ("1", [])):
        results = script.run_forked((CODE.format(size=size, reader=reader),) for reader in READERS)
        assert [(result.y, result.work) for result in results] == [(size, expected_work)] * 2

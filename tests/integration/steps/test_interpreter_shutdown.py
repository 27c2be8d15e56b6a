"""Saving during interpreter shutdown, when thread pools accept no new tasks."""


def test_call_after_the_main_thread_exits_is_cached(script):
    code = """
        import threading
        @step
        def make(size): return work() or bytes(size)
        def call_after_exit():
            threading.main_thread().join()
            print(len(make(1)), len(make(5_000_000)))
        threading.Thread(target=call_after_exit).start()
    """
    first, second = script(code), script(code)
    assert (first.stdout, second.stdout, second.work) == ("1 5000000\n", "1 5000000\n", [])


def test_values_are_saved_and_loaded_from_atexit(script):
    result = script("""
        @atexit.register
        def save_at_exit():
            nbcheckpoint.save("late", data=bytes(5_000_000))
            print(len(nbcheckpoint.load("late")["data"]))
    """)
    assert (result.stdout, result.stderr) == ("5000000\n", "")

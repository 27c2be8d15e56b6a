"""Autosave of what a thread changes after the last cell."""

from waiting import wait_until


def test_thread_that_ends_after_the_last_cell_is_saved(nb):
    nb.run("%checkpoints autosave on")
    nb.run("""
        import os, threading, time
        results = []
        def compute():
            global final_sum
            while not os.path.exists("signal"): time.sleep(0.01)
            results.append(1)
            final_sum = 5
        threading.Thread(target=compute).start()
    """)
    (nb.directory / "signal").touch()
    wait_until(lambda: "final_sum" in nb.run_cli("list", "--json").stdout)
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("(results, final_sum)") == ([1], 5)

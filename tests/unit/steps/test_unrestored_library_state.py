"""A call whose hit fails to restore a library's state is undone, and runs."""

import pytest

SETUP = """
    import pandas as pd, pandas._config.config as options
    @step
    def define_option(_):
        work('ran')
        option = options.RegisteredOption('custom', 1, '', None, None)
        for table, value in (options._registered_options, option), (options._global_config, 2):
            dict.__setitem__(table, 'custom', value)
        return 3
"""
RESET = "options._registered_options.pop('custom'), options._global_config.pop('custom')"


@pytest.mark.parametrize("call", ["define_option(0)", "nbcheckpoint.map(define_option, [0])[0]"])
def test_setting_that_cannot_be_restored_makes_the_call_run(main, capsys, call):
    main.run(SETUP)
    for _ in range(2):
        try:
            assert main.run(f"y = {call}") == ["ran"]
            assert main.evaluate("y, pd.get_option('custom')") == (3, 2)
        finally:
            main.run(RESET)
    assert "the setting 'custom' of pandas was not restored" in capsys.readouterr().err

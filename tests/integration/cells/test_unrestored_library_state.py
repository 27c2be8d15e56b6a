"""A hit that fails to restore a library's state is undone, and the cell runs."""

from kernel_pair import RerunCase, make_cell

# The cell's call defines the option, so a new kernel lacks it.
OPTION_SETUP = """
import pandas as pd, pandas._config.config as options
options._registered_options.pop('custom', None), options._global_config.pop('custom', None)
def define_option():
    option = options.RegisteredOption('custom', 1, '', None, None)
    for table, value in (options._registered_options, option), (options._global_config, 2):
        dict.__setitem__(table, 'custom', value)
total = 1
"""
STATEMENT_SETUP = """
import calendar
total, items = 1, []
if hasattr(calendar, 'table'): del calendar.table
def create_table(): vars(calendar)['table'] = {}
"""
STATEMENT_BODY = "total += 1\ncreate_table()\ncalendar.table['a'] = total"


def test_setting_that_cannot_be_restored_makes_the_cell_run(kernels):
    body = "total += 1\ndefine_option()"
    case = RerunCase(OPTION_SETUP, body, "(total, pd.get_option('custom'))", reason="not restored")
    kernels.assert_misses(case, same_value=True)


def test_statement_that_fails_when_it_is_repeated_makes_the_cell_run(kernels):
    case = RerunCase(STATEMENT_SETUP, STATEMENT_BODY, "(total, calendar.table)", reason="repeated")
    kernels.assert_misses(case, same_value=True)


def test_failure_after_a_change_in_place_is_an_error(kernels):
    directory = kernels.create_directory()
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, directory)
        kernel.run(STATEMENT_SETUP)
        result = kernel.try_run(make_cell(f"items.append(1)\n{STATEMENT_BODY}", directory.name))
    assert "failed when it was repeated" in str(result.error)
    assert kernels.second.evaluate("items") == [1]

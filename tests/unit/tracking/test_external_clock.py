import pytest

from nbcheckpoint.serialization.clock import ClockUse
from nbcheckpoint.tracking.external_clock import find_external_clock_use


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("date", True),
        ("/bin/sh -c date +%F", True),
        ("sh -c tar cf backup-$(date +%Y%m%d).tar data", True),
        ("sqlite3 shop.db select * from sales where day = date('now')", True),
        ("date +%s", False),
        ("date -u +%H:%M", False),
        ("set -e\necho started at $(date)", False),
        ("cut -f date dates.tsv; sort --date", False),
    ],
)
def test_date_in_a_command(command, expected):
    assert (ClockUse.DATE in find_external_clock_use([command], [], [])) is expected


@pytest.mark.parametrize(
    ("name", "source", "commands", "expected"),
    [
        ("extract.py", "save(date.today())", ["python extract.py"], True),
        ("extract.py", "print(datetime.now(), 'done')", ["python extract.py"], False),
        ("extract.py", "save(date.today(", ["python extract.py"], False),
        ("extract.py", "save(date.today())", [], False),
        ("extract.sh", "day=`date +%F`", ["sh extract.sh"], True),
        ("sales.sql", "select * from sales\nwhere day = current_date", [], True),
        ("sales.sql", "select * from sales", [], False),
    ],
)
def test_date_in_a_file(tmp_path, name, source, commands, expected):
    (path := tmp_path / name).write_text(source)
    assert (ClockUse.DATE in find_external_clock_use(commands, [str(path)], [])) is expected


def test_only_a_variable_that_is_a_statement_counts_as_sql():
    assert ClockUse.DATE in find_external_clock_use([], [], ["\n-- daily\nSELECT now()"])
    assert not find_external_clock_use([], [], ["Explain this: select now()", 1])

"""A script's steps depend on the state of libraries, and a hit restores it."""

STEP = """
@step
def format_number(number):
    work(number)
    return humanize.intword(number), calendar.firstweekday(), ftplib.MAXLINE
y = format_number(2_000_000)
"""
CHANGES = (
    "",
    "previous = humanize.activate('de_DE')",
    "[calendar.setfirstweekday(day) for day in [6]]",
    "ftplib.MAXLINE = 5",
)


def test_step_depends_on_what_the_script_has_configured(script):
    results = [script("import calendar, ftplib, humanize", change, STEP) for change in CHANGES]
    assert len({result.y for result in results}) == len(CHANGES)
    assert script("import calendar, ftplib, humanize", CHANGES[1], STEP).work == []

from nbcheckpoint.steps.progress import Savings


def test_savings_are_displayed_only_if_they_are_significant(main, capsys):
    Savings(2, 0.5).report_totals("ask", 3, "items")
    assert capsys.readouterr().err == ""
    Savings(2000, 0.5, 1.5).report_totals("ask", 3000, "items")
    message = capsys.readouterr().err
    assert message.startswith("ask: restored 2,000 of 3,000 items, saving ")
    assert message.endswith(" and $1.50\n")

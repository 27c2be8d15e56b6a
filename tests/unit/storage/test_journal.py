import threading

from nbcheckpoint.storage import journal
from nbcheckpoint.storage.journal import JournalEntry


def test_compaction_loses_no_concurrent_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_COMPACTION_THRESHOLD_BYTES", 512)
    path = tmp_path / journal.get_journal_filename("a")

    def append_and_compact(writer_index):
        for number in range(100):
            for entry_id in (f"{writer_index}-{number}", *["repeated"] * 10):
                journal.append_entries(tmp_path, [JournalEntry(0, "a", "series", entry_id, "")])
            journal.compact_journal(path, lambda _: True)

    threads = [threading.Thread(target=append_and_compact, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    entries = journal.read_entries(path)
    assert len({entry.id for entry in entries}) == 301
    assert len(entries) < 2000


def test_a_torn_line_corrupts_no_other(tmp_path):
    path = tmp_path / journal.get_journal_filename("a")
    first, second = (JournalEntry(0.0, "a", "series", entry_id, "") for entry_id in "12")
    content = journal.encode_entry(first) + journal.encode_entry(second)
    for length in range(len(content) // 2, len(content)):
        path.write_bytes(content[:length])
        assert journal.read_entries(path) == (first,)
        path.write_bytes(content[:length] + journal.encode_entry(first))
        assert journal.read_entries(path) == (first, first)
        path.write_bytes(content)
        assert journal.read_entries(path) == (first, second)

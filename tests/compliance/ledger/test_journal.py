from covey.compliance.ledger.journal import EntryKind, Journal
from covey.core.values import Value


class Count(Value):
    number: int


COUNTS, OTHERS = EntryKind("counts", Count), EntryKind("others", Count)


def test_the_vault_and_its_mirror_each_have_the_latest_entry_of_a_name(tmp_path):
    copies = tmp_path / "vault", tmp_path / "mirror"
    journal = Journal(copies[0], lambda: copies)
    for name, number in ("kept", 1), ("kept", 2), ("discarded", 3):
        journal.record(COUNTS, name, Count(number=number))
    journal.record(OTHERS, "kept", Count(number=4))
    journal.discard(COUNTS, "discarded")
    for copy in copies:
        reopened = Journal(copy, tuple)
        assert list(reopened.entries(COUNTS)) == [Count(number=2)]
        assert reopened.find(OTHERS, "kept") == Count(number=4)
        assert reopened.find(COUNTS, "discarded") is None

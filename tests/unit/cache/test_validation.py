import sys
from pathlib import Path

import pytest

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.cache.validation import (
    CheckpointSource,
    InputValidator,
    Rejection,
    can_link_inputs,
    check_requirement,
    compile_requirement,
    find_match,
    get_option_mismatch,
    read_unverified_state,
)
from nbcheckpoint.errors import (
    CheckpointError,
    Reason,
    ReasonCode,
    RequirementFailed,
    UntrustedError,
)
from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.inputs import ALIASING_KEY, make_variable_key

REASON = Reason(ReasonCode.OTHER, "rejected")


class NamedCandidateSource:
    """A source whose candidates are strings that name their own outcome."""

    def is_trusted(self, candidate):
        return candidate != "untrusted"

    def matches_inputs(self, candidate):
        return candidate != "stale"

    def accept_candidate(self, candidate):
        if candidate == "untrusted":
            raise UntrustedError(candidate)
        if candidate == "valid":
            return candidate
        return Rejection(candidate, REASON, is_final=candidate == "final")


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        (["stale"], None),
        (["untrusted", "stale", "rejected", "valid"], "valid"),
        (["rejected", "also rejected"], Rejection("rejected", REASON)),
        (["untrusted", "rejected", "final", "valid"], Rejection("final", REASON, is_final=True)),
    ],
)
def test_find_match_outcomes(candidates, expected):
    assert find_match(NamedCandidateSource(), candidates) == expected


def test_an_untrusted_candidate_raises_if_no_trusted_one_is_usable():
    with pytest.raises(UntrustedError):
        find_match(NamedCandidateSource(), ["untrusted", "rejected"])


def test_no_candidate_after_the_match_is_read():
    candidates = iter(["valid", "older"])
    find_match(NamedCandidateSource(), candidates)
    assert list(candidates) == ["older"]


def list_changes(notebook, checkpoint, ignore=(), is_excluded=None):
    validator = InputValidator(notebook.context.create_resolver(), ignore)
    return list(validator.iter_changed_inputs(checkpoint, is_excluded))


def test_a_changed_variable_is_reported_unless_ignored_or_excluded(notebook):
    notebook.execute("a, b = 1, 2")
    checkpoint = notebook.save("y = a + b")
    assert list_changes(notebook, checkpoint) == []
    notebook.execute("b = 3")
    assert list_changes(notebook, checkpoint) == [make_variable_key("b")]
    assert list_changes(notebook, checkpoint, ignore=("b",)) == []
    assert list_changes(notebook, checkpoint, is_excluded=lambda key: key.name == "b") == []


def test_a_linked_input_is_compared_even_if_ignored(notebook):
    notebook.execute("items = [1]")
    checkpoint = notebook.save("y = [items]")
    assert can_link_inputs(checkpoint, notebook.context.create_resolver())
    notebook.execute("items = [2]")
    assert list_changes(notebook, checkpoint, ignore=("items",)) == [make_variable_key("items")]
    assert not can_link_inputs(checkpoint, notebook.context.create_resolver())


def test_new_aliasing_between_equal_inputs_is_a_change(notebook):
    notebook.execute("a, b = [1], [1]")
    checkpoint = notebook.save("y = a is b")
    notebook.execute("b = a")
    assert list_changes(notebook, checkpoint) == [ALIASING_KEY]


def test_a_module_imported_for_a_failed_comparison_is_unloaded(notebook, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("validated_helper.py").write_text("FACTOR = 2")
    checkpoint = notebook.save("import validated_helper\ny = validated_helper.FACTOR")
    del sys.modules["validated_helper"]
    notebook.restart()
    Path("validated_helper.py").write_text("FACTOR = 30")
    assert list_changes(notebook, checkpoint)
    assert "validated_helper" not in sys.modules


@pytest.mark.parametrize(
    ("manifest_fields", "options", "message"),
    [
        ({"skipped": ["model"]}, {}, "its checkpoint skipped `model`"),
        ({"ignored_inputs": ["variable:log"]}, {}, "its checkpoint ignored `log`"),
        ({}, {"depends": ("*.csv",)}, "it now depends on *.csv"),
    ],
)
def test_option_mismatches(manifest_fields, options, message):
    manifest = Manifest("cell", "key", **manifest_fields)
    reason = get_option_mismatch(manifest, CacheOptions(**options))
    assert reason == Reason(ReasonCode.OPTION_MISMATCH, message)


def test_more_permissive_options_match():
    manifest = Manifest("cell", "key", skipped=["model"], ignored_inputs=["variable:log"])
    options = CacheOptions(skip=("model", "other"), ignore=("log", "other"))
    assert get_option_mismatch(manifest, options) is None


@pytest.mark.parametrize("state", [{"unknown": 1}, {"loose": 5}, {"definitions": {"f": []}}])
def test_a_malformed_state_reads_as_empty(state):
    assert read_unverified_state(Manifest("cell", "key", state=state)) == SavedState()


@pytest.mark.parametrize("expression", ["", " loss < 2"])
def test_an_empty_or_true_expression_passes(expression):
    assert check_requirement(expression, {"loss": 1}) is None


def test_an_undefined_name_is_returned():
    assert check_requirement("loss < 2", {}) == "loss"


@pytest.mark.parametrize(
    ("expression", "message"), [("loss > 2", "is false"), ("loss / 0", "raised ZeroDivisionError")]
)
def test_a_false_or_raising_expression_fails(expression, message):
    with pytest.raises(RequirementFailed, match=message):
        check_requirement(expression, {"loss": 1})


def test_invalid_syntax_is_an_error():
    with pytest.raises(CheckpointError, match="not a valid Python expression"):
        compile_requirement("loss <")


def find_checkpoint(notebook, source, **options):
    request = notebook.make_request(source, **options)
    checkpoints = CheckpointSource(request, notebook.context.create_resolver())
    return find_match(checkpoints, checkpoints.iter_finished_candidates())


def test_search_skips_an_invalidated_checkpoint(notebook):
    older, newer = notebook.save("y = 1"), notebook.save("y = 1")
    assert find_checkpoint(notebook, "y = 1").id == newer.id
    notebook.store.invalidate_versions(newer.series, [newer.id])
    assert find_checkpoint(notebook, "y = 1").id == older.id


def test_expiry_ends_the_search(notebook):
    notebook.save("y = 1")
    rejection = find_checkpoint(notebook, "y = 1", expires=0)
    assert rejection.reason.code is ReasonCode.EXPIRED
    assert rejection.is_final


def test_an_untrusted_checkpoint_raises_only_if_its_inputs_match(notebook):
    notebook.execute("x = 1")
    notebook.save("y = x")
    request = notebook.make_request("y = x")
    checkpoints = CheckpointSource(request, notebook.context.create_resolver())
    checkpoints.versions[0].load_error = UntrustedError("someone else signed it")
    with pytest.raises(UntrustedError, match="%checkpoints trust"):
        find_match(checkpoints, checkpoints.versions)
    notebook.execute("x = 2")
    changed = CheckpointSource(request, notebook.context.create_resolver())
    assert find_match(changed, checkpoints.versions) is None

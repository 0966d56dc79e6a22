"""The shipped known entries excuse their own fault, and no device's beside it."""

import pytest

from kit.host.planning.catalog import load_catalog
from kit.results import Finding

EQUIVALENCES = {
    "causal", "padding", "attention", "checkpointing", "cache", "packing", "loss", "reload",
    "merge",
}  # fmt: skip


@pytest.fixture(scope="module")
def known():
    return load_catalog().known


def test_none_matches_every_place(known):
    assert [entry.id for entry in known.values() if "*" in (entry.where or ())] == []


def test_none_of_an_equivalence_excuses_a_device_that_is_off(known):
    entries = [e for e in known.values() if EQUIVALENCES & {*e.check} and not e.exception]
    assert len(entries) > 30
    for entry in entries:
        typical = {name: low for name, (low, _) in entry.expect.items()}
        place = entry.where[0].replace("*", "")
        for error, explained in ((0, True), (2, False)):
            finding = Finding(place, typical.get("measured"), 0, typical | {"device_error": error})
            assert entry.explains(finding) is explained, entry.id


def test_xlas_batch_norm_excuses_no_gross_error_however_noisy_the_model(known):
    entry, evidence = known["xla-one-pass-variance-gradients"], {"one_pass_variance_error": 0.9}
    assert entry.explains(Finding("conv.weight", 0.05, 1e-3, evidence))
    assert not entry.explains(Finding("conv.weight", 0.3, 1e-3, evidence))
    assert not entry.explains(Finding("step 2", 0.05, 0, evidence))

from nbcheckpoint.storage import adoption

from .factories import NOTEBOOK, save_checkpoint


def test_a_request_applies_to_one_run_of_one_notebook(store):
    checkpoint = save_checkpoint()
    adoption.request_adoption(store, NOTEBOOK, "fit", checkpoint)
    assert adoption.list_requested_ids(store) == {checkpoint.id}
    assert not adoption.has_adoption_request(store, "b.ipynb", "fit")
    assert adoption.take_adoption_request(store, NOTEBOOK, "fit").id == checkpoint.id
    assert adoption.take_adoption_request(store, NOTEBOOK, "fit") is None


def test_an_invalidated_checkpoint_is_not_adopted(store):
    checkpoint = save_checkpoint()
    adoption.request_adoption(store, NOTEBOOK, "fit", checkpoint)
    store.invalidate_versions(checkpoint.series, [checkpoint.id])
    assert adoption.take_adoption_request(store, NOTEBOOK, "fit") is None

from nbcheckpoint.storage.signing import ensure_signer, get_user_data_directory, load_signers


def test_the_first_signer_is_created_once_and_is_private():
    assert load_signers() == []
    signer = ensure_signer()
    assert load_signers() == [signer] == [ensure_signer()]
    (path,) = get_user_data_directory().iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    assert signer.secret.decode() not in repr(signer)


def test_a_shared_secret_signs_and_the_own_key_stays_trusted(monkeypatch):
    own_signer = ensure_signer()
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "team")
    assert ensure_signer().secret == b"team"
    assert own_signer in load_signers()

"""Encryption of short texts with a key that is derived from the user's signing secret."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from nbcheckpoint.storage.signing import Signer, ensure_signer, load_signers


def encrypt_text(text: str) -> str:
    """Return the non-empty `text` encrypted, in URL-safe Base64. Equal texts give equal results."""
    plaintext = text.encode(errors="surrogatepass")
    return urlsafe_b64encode(_create_cipher(ensure_signer()).encrypt(plaintext, None)).decode()


def decrypt_text(ciphertext: str) -> str | None:
    """Return the text of `ciphertext`, or None if none of the user's keys has encrypted it."""
    for signer in load_signers():
        with suppress(InvalidTag, ValueError):
            plaintext = _create_cipher(signer).decrypt(urlsafe_b64decode(ciphertext), None)
            return plaintext.decode(errors="surrogatepass")
    return None


def _create_cipher(signer: Signer) -> AESSIV:
    return AESSIV(hmac.digest(signer.secret, b"nbcheckpoint-encryption-key", "sha512"))

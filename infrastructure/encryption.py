"""AES-GCM and HKDF, as the store uses them."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM as AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32
NONCE_BYTES = 12
UNDECRYPTABLE = InvalidTag, TypeError, ValueError  # a damaged cell may be of any type and length


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def derive(secret: bytes, purpose: bytes, length: int = KEY_BYTES) -> bytes:
    return HKDF(SHA256(), length, None, purpose).derive(secret)


def encrypt(cipher: AESGCM, plain: bytes, place: bytes) -> bytes:
    """A nonce, the ciphertext and its tag. It can be decrypted only in the same `place`.

    The nonce is random, because positions repeat after a rollback or a restore.
    """
    nonce = os.urandom(NONCE_BYTES)
    return nonce + cipher.encrypt(nonce, plain, place)


def decrypt(cipher: AESGCM, data: bytes, place: bytes, nonce: bytes | None = None) -> bytes | None:
    """None if it is damaged, or the key is another. Without `nonce`, the data starts with it."""
    try:
        if nonce is None:
            nonce, data = data[:NONCE_BYTES], data[NONCE_BYTES:]
        return cipher.decrypt(nonce, data, place)
    except UNDECRYPTABLE:
        return None

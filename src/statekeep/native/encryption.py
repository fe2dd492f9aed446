"""AES-256-GCM in the STREAM construction, under a key that HKDF derives afresh for each file.

A file's blocks are the first segments, and its manifest is the last. The blocks' tags are kept in that manifest, so an
encrypted block is as long as a plain one and lies where it would.
"""

import hmac
import os
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from statekeep.errors import FormatError, require

KEY_SIZE, TAG_SIZE = 32, 16

Purpose: TypeAlias = Literal["file", "folder", "tier", "ranks"]

_Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Encrypted(msgspec.Struct):
    """Stands for a manifest."""

    salt: _Hex
    key_check: _Hex
    blocks: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    data: bytes
    """The ciphertext, and then its tag."""


class Cipher:
    """For one file. Any thread may use it. The caller must never store two encryptions under one number."""

    def __init__(self, key: bytes, purpose: Purpose, salt: bytes | None = None) -> None:
        def module(name: str) -> Any:
            return require(f"cryptography.{name}", extra="encryption", purpose="An encrypted checkpoint")

        self._ciphers, self._invalid_tag = module("hazmat.primitives.ciphers"), module("exceptions").InvalidTag
        self.salt = os.urandom(32) if salt is None else salt
        sha256, info = module("hazmat.primitives.hashes").SHA256(), f"statekeep {purpose}".encode()
        derived = module("hazmat.primitives.kdf.hkdf").HKDF(sha256, 2 * KEY_SIZE, self.salt, info).derive(key)
        self._aes = self._ciphers.algorithms.AES(derived[:KEY_SIZE])
        self.key_check: str = derived[KEY_SIZE:].hex()
        """Tells a wrong key from damage, and says nothing of the key."""

    @classmethod
    def to_read(cls, record: Encrypted, key: bytes | None, purpose: Purpose, where: str) -> "Cipher":
        if not key:
            raise FormatError(
                f"{where} is encrypted. Pass its key as decryption_key, or to a Run or a patch as encryption_key."
            )
        cipher = cls(key, purpose, bytes.fromhex(record.salt))
        if not hmac.compare_digest(cipher.key_check, record.key_check):
            hint = f" That has {len(key)} bytes, not {KEY_SIZE}; is it in hex?" * (len(key) != KEY_SIZE)
            raise FormatError(
                f"{where} is encrypted with another key than the one given.{hint} Nothing shows it to be damaged."
            )
        return cipher

    def _segment(self, number: int, *, is_last: bool) -> Any:
        return self._ciphers.Cipher(self._aes, self._ciphers.modes.GCM(number.to_bytes(11, "big") + bytes([is_last])))

    def encrypt(self, number: int, block: memoryview, out: memoryview, *, is_last: bool = False) -> bytes:
        """Returns the tag."""
        segment = self._segment(number, is_last=is_last).encryptor()
        segment.update_into(block, out)
        segment.finalize()
        return bytes(segment.tag)

    def decrypt(self, number: int, block: memoryview, tag: bytes, out: memoryview, *, is_last: bool = False) -> bool:
        """Whether it is authentic. If not, `out` holds nothing that may be used."""
        segment = self._segment(number, is_last=is_last).decryptor()
        segment.update_into(block, out)
        try:
            segment.finalize_with_tag(tag)
        except self._invalid_tag:
            return False
        return True

    def encrypt_manifest(self, text: bytes, blocks: int = 0) -> Encrypted:
        out = memoryview(bytearray(len(text)))
        tag = self.encrypt(blocks, memoryview(text), out, is_last=True)
        return Encrypted(self.salt.hex(), self.key_check, blocks, bytes(out) + tag)

    def placeholder(self, text: bytes, blocks: int) -> Encrypted:
        """As long as what `encrypt_manifest` gives."""
        return Encrypted(self.salt.hex(), self.key_check, blocks, bytes(len(text) + TAG_SIZE))

    def decrypt_manifest(self, record: Encrypted) -> bytearray:
        """ValueError unless it is authentic."""
        data, tag = memoryview(record.data)[:-TAG_SIZE], record.data[-TAG_SIZE:]
        if not self.decrypt(record.blocks, data, tag, memoryview(text := bytearray(len(data))), is_last=True):
            raise ValueError("its manifest has been altered")
        return text


def fingerprint(key: bytes | None) -> str:
    """For ranks to compare."""
    return Cipher(key, "ranks", b"").key_check if key else ""

"""Save and restore GPT-2 with AdamW under a key, beside a plain checkpoint and tensorizer's encryption."""

import functools
import os

import common
from peers import PEERS, tensorizer_restore, tensorizer_save
from save_restore import tool

import statekeep as sk


def main():
    options = common.arguments(rounds=5)
    state, key = common.gpt2_with_adamw(), os.urandom(32)
    tensors = common.flat_tensors(state)
    calls = {
        "statekeep": (state, sk.save, sk.restore),
        "statekeep, encrypted": (
            state,
            functools.partial(sk.save, encryption_key=key),
            functools.partial(sk.restore, decryption_key=key),
        ),
    }
    if "tensorizer" in PEERS:
        import tensorizer

        calls["tensorizer"] = (tensors, tensorizer_save, tensorizer_restore)
        calls["tensorizer, encrypted"] = (
            tensors,
            functools.partial(tensorizer_save, encryption=tensorizer.EncryptionParams(key)),
            functools.partial(tensorizer_restore, encryption=tensorizer.DecryptionParams.from_key(key)),
        )
    cases = {name: tool(options.folder / "file", what, tensors, *pair) for name, (what, *pair) in calls.items()}
    common.ratio_table(common.interleaved(cases, options.rounds), "statekeep")


if __name__ == "__main__":
    main()

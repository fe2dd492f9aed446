"""Stored size and speed on one core: statekeep's codec, deflate, plain zstd and, when installed, ZipNN."""

import importlib.util
import io
import os

import common
import numpy as np
import safetensors.torch
import torch
import zstandard
from huggingface_hub import hf_hub_download

import statekeep as sk
from statekeep.native.codecs import planes
from statekeep.runtime import buffers, copying

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hub_weights(name):
    tensors = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(".attn.bias")}  # GPT-2's masks.


def blocks_of(tensors):
    flat = (tensor.reshape(-1).view(torch.uint8).numpy() for tensor in tensors.values())
    return [data[at : at + buffers.BLOCK].copy() for data in flat for at in range(0, len(data), buffers.BLOCK)]


def codecs(dtype):
    """Each codec's two directions, on one block."""
    buffer, spare = buffers.allocate(buffers.BLOCK), buffers.allocate(buffers.BLOCK)
    codec = planes.Planes(dtype.itemsize)

    def planes_encode(block):
        copying.copy(spare[: len(block)], block.data)  # As a save does, to hash a copy.
        return buffer[: codec.encode(spare[: len(block)], buffer)]

    def planes_decode(stored, size):
        return buffer[: codec.decode(memoryview(stored), buffer[:size])]

    def deflate(block):
        np.savez_compressed(file := io.BytesIO(), block)
        return file.getbuffer()

    found = {
        "statekeep": (planes_encode, planes_decode),
        "zstd, level 1": (zstandard.ZstdCompressor(1).compress, lambda stored, _: zstandard.decompress(stored)),
        "deflate": (deflate, lambda stored, _: np.load(io.BytesIO(stored))["arr_0"]),
    }
    if importlib.util.find_spec("zipnn"):
        import zipnn

        peer = zipnn.ZipNN(input_format="byte", bytearray_dtype=str(dtype)[6:], threads=1)
        found["ZipNN"] = (lambda block: peer.compress(bytearray(block)), lambda stored, _: peer.decompress(stored))
    return found


def measure(blocks, encode, decode, rounds):
    stored = [bytes(encode(block)) for block in blocks]
    pairs = list(zip(stored, blocks, strict=True))
    assert all(bytes(decode(data, len(block))) == block.tobytes() for data, block in pairs)
    size = sum(map(len, blocks))

    def speed(work):
        return f"{size / 1e9 / np.median([common.seconds(work) for _ in range(rounds)]):.2f}"

    forward = speed(lambda: all(len(encode(block)) for block in blocks))
    backward = speed(lambda: all(len(decode(data, len(block))) for data, block in pairs))
    return f"{sum(map(len, stored)) / size:.3f}", forward, backward


def main():
    options = common.arguments(rounds=3, only="")
    moments = {k: v for k, v in common.flat_tensors(common.gpt2_with_adamw()).items() if ".exp_avg" in k}
    datasets = {"GPT-2, fp32": hub_weights(common.GPT2), "SmolLM2, bf16": hub_weights(SMOL), "Adam moments": moments}
    rows, whole = [], []
    for label, tensors in datasets.items():
        blocks = blocks_of(tensors)
        for name, calls in codecs(next(iter(tensors.values())).dtype).items():
            slow = name == "deflate"
            if options.only in name:
                rows.append([label, name, *measure(blocks[:: 7 if slow else 1], *calls, 1 if slow else options.rounds)])
        sk.save(tensors, options.folder / "file", compression=True)
        whole.append([label, f"{os.path.getsize(options.folder / 'file') / sum(map(len, blocks)):.3f}"])
    common.table(["data", "codec", "stored / raw", "compress, GB/s", "decompress, GB/s"], rows)
    print("Deflate is measured on every seventh block. Whole statekeep files, header included:\n")
    common.table(["data", "file / raw"], whole)
    common.remove(options.folder)


if __name__ == "__main__":
    main()

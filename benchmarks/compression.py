"""Stored size and speed on one core: statekeep's codec, deflate, plain zstd and, when installed, ZipNN."""

import importlib.util
import io
import os
from unittest import mock

import common
import numcodecs.blosc
import numpy as np
import safetensors.torch
import torch
import zstandard
from huggingface_hub import hf_hub_download

import statekeep as sk
from statekeep.native.codecs import planes, shuffle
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

    def planes_decode_with_numpy(stored, size):
        with mock.patch.object(shuffle, "_blosc", lambda: None):
            return planes_decode(stored, size)

    def deflate(block):
        np.savez_compressed(file := io.BytesIO(), block)
        return file.getbuffer()

    found = {
        "statekeep": (planes_encode, planes_decode),
        "statekeep, without `fast`": (planes_encode, planes_decode_with_numpy),
        "zstd, level 1": (zstandard.ZstdCompressor(1).compress, lambda stored, _: zstandard.decompress(stored)),
        "deflate": (deflate, lambda stored, _: np.load(io.BytesIO(stored))["arr_0"]),
    }
    if importlib.util.find_spec("zipnn"):
        import zipnn

        peer = zipnn.ZipNN(input_format="byte", bytearray_dtype=str(dtype)[6:], threads=1)
        found["ZipNN"] = (lambda block: peer.compress(bytearray(block)), lambda stored, _: peer.decompress(stored))
    return found


def case(blocks, encode, decode):
    """A round gives seconds for each gigabyte."""
    stored = [bytes(encode(block)) for block in blocks]
    pairs = list(zip(stored, blocks, strict=True))
    assert all(bytes(decode(data, len(block))) == block.tobytes() for data, block in pairs)
    size = sum(map(len, blocks))
    return lambda: {
        "stored": sum(map(len, stored)) / size,
        "compress": common.seconds(lambda: all(len(encode(block)) for block in blocks)) * 1e9 / size,
        "decompress": common.seconds(lambda: all(len(decode(data, len(block))) for data, block in pairs)) * 1e9 / size,
    }


def main():
    numcodecs.blosc.use_threads = False
    options = common.arguments(rounds=5, only="")
    moments = {k: v for k, v in common.flat_tensors(common.gpt2_with_adamw()).items() if ".exp_avg" in k}
    datasets = {"GPT-2, fp32": hub_weights(common.GPT2), "SmolLM2, bf16": hub_weights(SMOL), "Adam moments": moments}
    rows, whole = [], []
    for label, tensors in datasets.items():
        blocks = blocks_of(tensors)
        found = codecs(next(iter(tensors.values())).dtype).items()
        cases = {
            name: case(blocks[:: 21 if name == "deflate" else 3], *calls)
            for name, calls in found
            if options.only in name
        }
        for name, row in common.interleaved(cases, options.rounds).items():
            rows.append(
                [label, name, f"{row['stored']:.3f}", f"{1 / row['compress']:.2f}", f"{1 / row['decompress']:.2f}"]
            )
        sk.save(tensors, options.folder / "file", compression=True)
        whole.append([label, f"{os.path.getsize(options.folder / 'file') / sum(map(len, blocks)):.3f}"])
    common.table(["data", "codec", "stored / raw", "compress, GB/s", "decompress, GB/s"], rows)
    print("Every third block is measured, and for deflate every 21st. Whole statekeep files, header included:\n")
    common.table(["data", "file / raw"], whole)
    common.remove(options.folder)


if __name__ == "__main__":
    main()

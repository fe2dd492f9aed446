"""Every format, for files and folders alike. Readers try the rows in order, so those with weak marks come last."""

from statekeep.formats import compressed, flax, hdf5, huggingface, keras_shards, pickle, statekeep, zipped
from statekeep.formats.base import Format
from statekeep.formats.caffe import reader as caffe_reader
from statekeep.formats.caffe import writer as caffe_writer
from statekeep.formats.deepspeed import reader as deepspeed_reader
from statekeep.formats.mindspore import reader as mindspore_reader
from statekeep.formats.mindspore import writer as mindspore_writer
from statekeep.formats.numpy import npy, npz
from statekeep.formats.orbax import reader as orbax_reader
from statekeep.formats.pytorch import dcp, dcp_shards, first_format
from statekeep.formats.pytorch import reader as torch_reader
from statekeep.formats.pytorch import writer as torch_writer
from statekeep.formats.safetensors import file as safetensors_file
from statekeep.formats.safetensors import sharded as safetensors_index
from statekeep.formats.singa import archive as singa_archive
from statekeep.formats.singa import snapshot as singa_snapshot
from statekeep.formats.tensorflow import bundle as tensorflow_bundle
from statekeep.formats.tensorflow import finding as tensorflow_finding
from statekeep.native import file_writer
from statekeep.native.manifest import FORMAT_NAME

DEFAULT = Format(
    FORMAT_NAME,
    statekeep,
    read_folder=statekeep.read_folder,
    redirect=statekeep.folder_of_manifest,
    has_unique_names=True,
    write=file_writer.write,
    has_folder_checkpoints=True,
    has_patches_and_encryption=True,
    compresses=True,
    metadata=object,
)

DEFAULT_FOR_SHARDS = Format(
    "safetensors", safetensors_file, write=safetensors_file.write, write_sharded=safetensors_index.write, metadata=str
)

FORMATS = (
    DEFAULT,
    DEFAULT_FOR_SHARDS,
    Format("keras", keras_shards),
    Format("safetensors", safetensors_index),
    Format("torch", torch_reader, write=torch_writer.write, extensions=(".pt", ".pth", ".pth.tar", ".pt.tar")),
    Format("torch", first_format),
    Format("espnet", write=torch_writer.write_espnet),
    Format("dcp", read_folder=dcp.read_folder, redirect=dcp.folder_of_metadata, extensions=(".distcp",)),
    Format("run", read_folder=statekeep.read_latest_step),
    Format("Hugging Face", read_folder=huggingface.read_folder, steps=huggingface.steps),
    Format("dcp", read_folder=dcp_shards.read_folder),
    Format("orbax", read_folder=orbax_reader.read_folder, steps=orbax_reader.steps),
    Format("deepspeed", read_folder=deepspeed_reader.read_folder),
    Format("singa", singa_archive, write=singa_archive.write, compresses=True),
    Format("npz", npz, write=npz.write, extensions=(".npz",), compresses=True),
    Format("npy", npy, extensions=(".npy",)),
    Format("zip", zipped),
    Format("Caffe's HDF5", extensions=(".caffemodel.h5", ".solverstate.h5")),
    Format("hdf5", hdf5, write=hdf5.write, extensions=(".h5", ".hdf5", ".hdf"), compresses=True),
    Format(
        "singa-snapshot",
        singa_snapshot,
        redirect=singa_snapshot.data_file,
        write=singa_snapshot.write,
        metadata=(singa_snapshot.VERSION_KEY,),
    ),
    Format(
        "tensorflow",
        tensorflow_bundle,
        read_folder=tensorflow_finding.read_folder,
        redirect=tensorflow_finding.index_of,
    ),
    Format("pickle", pickle, write=pickle.write, extensions=(".pkl", ".pickle")),
    Format("compressed", compressed),
    Format("flax", flax),
    Format("mindspore", mindspore_reader, write=mindspore_writer.write, metadata=("model_type",)),
    Format(
        "caffe", caffe_reader, write=caffe_writer.write, extensions=(".caffemodel", ".solverstate"), metadata=("name",)
    ),
    Format("ONNX", extensions=(".onnx",)),
    Format("GGUF", extensions=(".gguf",)),
    Format("TensorFlow", extensions=(".pb", ".tflite", ".keras")),
)

SHARED_EXTENSIONS = {
    ".ckpt": ("mindspore", "torch", "statekeep"),
    ".bin": ("torch", "singa-snapshot", "pickle", "statekeep"),
    ".zip": ("singa", "torch", "npz"),
}
"""These select no format, and the error lists the likely ones."""

CHECKPOINT_EXTENSIONS = (".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".distcp", ".caffemodel", ".solverstate")
"""A file with one of these is taken for a checkpoint without being opened. Data sets use the other formats too."""

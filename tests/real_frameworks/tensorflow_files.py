"""Run in TensorFlow's environment: write checkpoints into a folder, and beside each what its own reader gives."""

import pickle
import sys

import keras
import numpy as np
import tensorflow as tf

FOLDER = sys.argv[1]


def note(name, values):
    with open(f"{FOLDER}/{name}.answer", "wb") as file:
        pickle.dump({key: _plain(value) for key, value in values.items()}, file)


def _plain(value):
    value = np.asarray(value)
    if value.dtype.kind in "OS":
        return np.vectorize(bytes.decode, "O")(value).tolist()
    return value.dtype.name, value.shape, value.tobytes()


def note_bundle(name, prefix):
    reader = tf.train.load_checkpoint(prefix)
    keys = set(reader.get_variable_to_shape_map()) - {"_CHECKPOINTABLE_OBJECT_GRAPH"}
    note(name, {key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): reader.get_tensor(key) for key in keys})


def sharded():
    """Several data files, with the large variable cut among them."""
    kinds = ["float16", "bfloat16", "float64", "int8", "uint16", "int32", "uint64", "complex64", "bool"]
    items = {kind: tf.Variable(tf.cast(tf.reshape(tf.range(6), (2, 3)), kind)) for kind in kinds}
    items |= {"large": tf.Variable(tf.random.normal((9000, 300), seed=0)), "none": tf.Variable(tf.zeros((0, 2)))}
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=5 << 20)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    note_bundle("sharded", tf.train.Checkpoint(**items).save(f"{FOLDER}/sharded/é ckpt", options))


def long_index():
    """Its index has several blocks."""
    names = [f"{number}/{'name' * 50}{number}" for number in range(3000)]
    prefix = f"{FOLDER}/long_index/model"
    tf.io.gfile.makedirs(f"{FOLDER}/long_index")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=[""] * 3000, tensors=list(range(3000)))
    note_bundle("long_index", prefix)


def saved_model():
    module = tf.Module()
    module.layers = [tf.Variable([1.0, 2.0]), tf.Variable(3)]
    module.words = tf.Variable(["a", "", "é" * 200])
    tf.saved_model.save(module, f"{FOLDER}/saved_model")
    note_bundle("saved_model", f"{FOLDER}/saved_model/variables/variables")


def keras_files():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16"), keras.layers.Dense(1)])
    model.save(f"{FOLDER}/model.keras")
    model.save_weights(f"{FOLDER}/model.weights.h5")
    model.save_weights(f"{FOLDER}/shards.weights.json", max_shard_size=13 / 2**30)
    with open(f"{FOLDER}/model.pkl", "wb") as file:
        pickle.dump(model, file)
    names = [f"layers/{layer}/vars/{number}" for layer in ("dense", "dense_1") for number in (0, 1)]
    for name in ("model.keras", "model.weights.h5", "shards.weights.json", "model.pkl"):
        note(name, dict(zip(names, model.get_weights(), strict=True)))


for write in (sharded, long_index, saved_model, keras_files):
    write()

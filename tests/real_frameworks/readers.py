"""Run inside a framework's own environment, on Python 3.6 and up: `python readers.py FUNCTION ARGUMENT...`.

Each function has the real framework load a file of ours, and prints as JSON the values that it then holds.
"""

import json
import os
import sys

import numpy as np


def mindspore_file(path):
    import mindspore

    def value(item):
        if isinstance(item, str):
            return item
        return item.astype(mindspore.float32).asnumpy() if item.dtype == mindspore.bfloat16 else item.asnumpy()

    return {name: value(item) for name, item in mindspore.load_checkpoint(path).items()}


def mindspore_large(path):
    return {name: [values.shape, values[:: 1 << 24]] for name, values in mindspore_file(path).items()}


def mindspore_net(folder):
    import mindspore
    from mindspore import nn

    import statekeep as sk

    def net(seed):
        mindspore.set_seed(seed)
        return nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3), nn.Dense(3, 2))

    saved, by_them, by_us, encrypted = (net(seed) for seed in (1, 2, 3, 4))
    sk.save({**saved.parameters_dict(), "epoch": 3}, folder + "/extra.ckpt", format="mindspore")
    mindspore.load_param_into_net(by_them, mindspore.load_checkpoint(folder + "/extra.ckpt"))
    sk.save(saved, folder + "/net.ckpt", format="mindspore")
    sk.restore(by_us, folder + "/net.ckpt")
    mindspore.save_checkpoint(saved, folder + "/secret.ckpt", enc_key=b"k" * 32)
    sk.restore(encrypted, folder + "/secret.ckpt", decryption_key=b"k" * 32)
    batch = mindspore.Tensor(np.ones((2, 4), "f4"))
    return [each(batch).asnumpy() for each in (saved, by_them, by_us, encrypted, net(5))]


def chainer_trainer(folder, way):
    import chainer
    from chainer import links, training

    import statekeep as sk

    def make(seed, iterations):
        np.random.seed(seed)
        model = links.Classifier(
            chainer.Sequential(links.Linear(None, 5), links.BatchNormalization(5), links.Linear(5, 2))
        )
        data = [(np.arange(3, dtype="f4") * i % 5, np.int32(i % 2)) for i in range(40)]
        updater = training.StandardUpdater(
            chainer.iterators.SerialIterator(data, 4), chainer.optimizers.Adam().setup(model)
        )
        trainer = training.Trainer(updater, (iterations, "iteration"), out=folder)
        trainer.extend(training.extensions.LogReport(trigger=(2, "iteration")))
        return trainer, model

    whole, expected = make(0, 8)
    whole.run()
    part, _ = make(0, 3)
    part.run()
    resumed, model = make(2, 8)
    path = folder + "/snapshot"
    if way == "theirs":
        chainer.serializers.save_npz(path, part)
    else:
        sk.save(part.updater if way == "hdf5" else part, path, format=way)  # Chainer reads no text from HDF5.
    if way == "npz":
        chainer.serializers.load_npz(path, resumed)
    elif way == "hdf5":
        chainer.serializers.load_hdf5(path, resumed.updater)
    else:
        sk.restore(resumed, path)
    start = resumed.updater.iteration
    resumed.run()
    return [start, *({name: p.array for name, p in each.namedparams()} for each in (expected, model))]


def dragon_model(path):
    from dragon.vm import torch

    model = torch.nn.Linear(3, 2)
    model.load_state_dict(torch.load(path))
    return {name: value.numpy() for name, value in model.state_dict().items()}


def singa_model(path):
    from singa import layer, model, singa_wrap, tensor

    _mend_singa(singa_wrap)

    class Net(model.Model):
        def __init__(self):
            super().__init__()
            self.linear = layer.Linear(2)

        def forward(self, x):
            return self.linear(x)

    net = Net()
    net.compile([tensor.Tensor((1, 3))], is_train=False, use_graph=False)
    aux = net.load_states(path)
    return {name: tensor.to_numpy(value) for name, value in {**net.get_states(), **aux}.items()}


def _mend_singa(wrap):
    """The only wheel cannot move data to or from NumPy, so call its C++ functions for that directly."""
    import ctypes

    library = ctypes.CDLL(wrap._singa_wrap.__file__)

    def bind(letter, dtype):
        put = getattr(library, f"_ZNK5singa6Tensor19CopyDataFromHostPtrI{letter}EEvPKT_mm")
        get = getattr(library, f"_ZNK5singa6Tensor8GetValueI{letter}EEvPT_m")
        put.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
        get.argtypes = put.argtypes[:3]

        def copy_from(self, values, offset=0):
            values = np.ascontiguousarray(values, dtype)
            put(int(self.this), values.ctypes.data, values.size, offset)

        def values_of(self, count):
            values = np.empty(count, dtype)
            get(int(self.this), values.ctypes.data, count)
            return values

        return copy_from, values_of

    wrap.Tensor.CopyFloatDataFromHostPtr, wrap.Tensor.GetFloatValue = bind("f", "f4")
    wrap.Tensor.CopyIntDataFromHostPtr, wrap.Tensor.GetIntValue = bind("i", "i4")


def opencv_model(prototxt, path):
    import cv2

    net = cv2.dnn.readNetFromCaffe(prototxt, path)
    return [net.getParam("fc", index).ravel() for index in (0, 1)]


def caffe_solver(folder, prototxt, state):
    """Resume from our files, and have Caffe write both again."""
    import caffe

    os.chdir(folder)
    with open("solver.prototxt", "w") as file:
        file.write(f'net: "{prototxt}" base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "again" solver_mode: CPU')
    solver = caffe.get_solver("solver.prototxt")
    solver.restore(state)
    solver.snapshot()
    return solver.iter


def caffe_model(prototxt, path):
    import caffe

    net = caffe.Net(prototxt, caffe.TEST)
    net.copy_from(path)
    return [blob.data.ravel() for blob in net.params["fc"]]


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    print("\n" + json.dumps(result, default=lambda array: array.tolist()))

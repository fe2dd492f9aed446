"""Move a Caffe model of 2014 into PyTorch, with no Caffe installed.

python examples/rescue_caffe.py tests/formats/samples/caffe/v1_layers.caffemodel OUT.safetensors
"""

import sys

import torch

import statekeep as sk

net = torch.nn.ModuleDict({"conv1": torch.nn.Conv2d(1, 2, 3), "fc": torch.nn.Linear(8, 3)})

# Caffe's blobs have positions, not names, and old files pad every shape to four dimensions.
for name, (weight, bias) in sk.load(sys.argv[1], into="torch").items():
    layer = net[name]
    layer.load_state_dict({"weight": weight.view_as(layer.weight), "bias": bias.view_as(layer.bias)})

sk.save(net, sys.argv[2])
print("Rescued", ", ".join(sk.open(sys.argv[2]).arrays))

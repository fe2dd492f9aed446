"""The unsharded model, optimizer and scheduler, which one process trains with PyTorch alone."""

import warnings
import zlib

import torch
from torch import nn
from torch.optim import lr_scheduler

from support.layouts.cases import EXPERTS

_WORDS = 7


class Block(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.up, self.down = nn.Linear(program.width, program.hidden), nn.Linear(program.hidden, program.width)
        self.norm = nn.BatchNorm1d(program.width) if program.has_norms else nn.Identity()
        count = EXPERTS * program.has_experts
        self.experts = nn.ModuleDict({str(n): nn.Linear(program.width, program.width, False) for n in range(count)})

    def forward(self, x):
        return self.norm(self.down(self.up(x).tanh())) + sum(expert(x) for expert in self.experts.values())


def new_model(program):
    model = nn.Sequential()
    model.embed = nn.Embedding(_WORDS, program.width)
    for name in program.layers[1:-1]:
        model.add_module(name, Block(program).requires_grad_(name not in program.frozen))
    model.head = nn.Linear(program.width, _WORDS)
    if program.is_tied:
        model.head.weight = model.embed.weight
    return model


def group_of(program, name):
    name = "embed.weight" if program.is_tied and name == "head.weight" else name
    layer, *_, last = name.split(".")
    kind = next((word for word in ("embed", "experts", "norm") if word in name), "rest")
    return {"one": "all", "decay": last, "layer": layer, "kind": kind}[program.grouping]


def trained_parameters(program, model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad or program.optimizes_frozen}


def _share(group):
    """A number between 1 and 2 that is the group's own."""
    return 1 + zlib.crc32(group.encode()) / 2**32


def new_optimizer(program, parameters, groups, scale, make=None):
    """`groups` are their names, in order. A state that is yet to be restored has another `scale` in all settings."""
    settings = [
        {
            "params": [each for name, each in parameters.items() if group_of(program, name) == group],
            "lr": 0.01 * scale * _share(group),
            "weight_decay": 0.1 * scale * _share(group),
        }
        for group in groups
    ]
    options = {"momentum": 0.9} if program.optimizer == "SGD" else {}
    cls = getattr(torch.optim, program.optimizer)
    return make(settings, cls, **options) if make else cls(settings, **options)


class Decay:
    """A scheduler stores the attributes of a callable object, for each group."""

    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def new_scheduler(program, optimizer, groups, scale):
    shares = [scale * _share(group) for group in groups]
    match program.scheduler:
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, 10)
        case "lambda":
            return lr_scheduler.LambdaLR(optimizer, [Decay(share / 3) for share in shares])
        case "plateau":
            return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=[share / 1e6 for share in shares])
        case "sequence":
            parts = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, 10)]
            return lr_scheduler.SequentialLR(optimizer, parts, [4])
        case "cyclic":
            rates = [share / 100 for share in shares], [share / 10 for share in shares]
            return lr_scheduler.CyclicLR(optimizer, *rates, 4, max_momentum=[share / 2.5 for share in shares])
    return None


def advance(scheduler, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a scheduler's step with no optimizer's step before it.
        for _ in range(steps if scheduler else 0):
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


class Whole:
    def __init__(self, program, seed):
        torch.manual_seed(seed)
        self.model = model = new_model(program)
        parameters = trained_parameters(program, model)
        self.groups = list(dict.fromkeys(group_of(program, name) for name in parameters))
        optimizer = new_optimizer(program, parameters, self.groups, 1)
        scheduler = new_scheduler(program, optimizer, self.groups, 1)
        for _ in range(program.steps):
            words = torch.randint(_WORDS, (16,))
            nn.functional.cross_entropy(model(words), words).backward()
            optimizer.step()
            optimizer.zero_grad()
            advance(scheduler, 1)
        self.tensors = model.state_dict()
        named = model.named_parameters(remove_duplicate=False)
        self.slots = {name: optimizer.state.get(each, {}) for name, each in named}
        self.settings = [settings_of(optimizer, self.groups)]
        """By group: now, and after each of some more steps of the scheduler."""
        for _ in range(3):
            advance(scheduler, 1)
            self.settings.append(settings_of(optimizer, self.groups))


def settings_of(optimizer, groups):
    pairs = zip(groups, optimizer.param_groups, strict=True)
    return {name: {key: value for key, value in group.items() if key != "params"} for name, group in pairs}

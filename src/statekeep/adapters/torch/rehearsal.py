"""Try a module's `load_state_dict` on stand-ins for its tensors, to see what it would do, and change nothing."""

import collections
import contextlib
import copy
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from statekeep.adapters.torch import composites, private, tensors
from statekeep.adapters.torch.composite_parts import is_composite

LARGE = 1 << 20
"""From this many bytes on, a tensor's stand-in is zeros that take no memory."""

CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
DEEPEST = 5
"""How many containers deep a module's attributes are followed."""

_SEE_NO_VALUES = frozenset({"__get__", "__len__", "dim", "size", "numel", "is_floating_point"})
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): (.*)")


class Outcome(NamedTuple):
    """Its strings are keys of the state dict."""

    missing: list[str]
    unexpected: list[str]
    direct: set[str]
    """Those that were copied to their own tensors, with nothing else done to either."""
    written: set[str]
    """Those whose tensors had anything copied to them."""
    used_any: bool


class Failed(Exception):
    """The module raised an error."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error).rpartition("\n\t")[2][:300] or repr(error))
        self.sizes = dict(_SIZE_MISMATCH.findall(str(error)))
        """By key, what it said of each shape that it did not take."""


def is_possible(module: torch.nn.Module) -> bool:
    """Sharded and scripted modules keep their tensors in places where no stand-in can be put."""
    if any(isinstance(each, torch.jit.ScriptModule) or private.is_fsdp(each) for each in module.modules()):
        return False
    return not any(map(tensors.is_distributed, module.parameters()))


def rehearse(
    module: torch.nn.Module, path: str, own: Mapping[str, Any], entries: Mapping[str, Any], versions: dict[str, Any]
) -> Outcome:
    """`own` is the module's state dict, and `entries` what to load. The keys of both start with `path`.

    An entry may be one of `own`, which is then not touched either.
    """
    try:
        outcome = _run(module, path, own, entries, versions, is_strict=True)
    except Failed:
        return _run(module, path, own, entries, versions, is_strict=False)
    return outcome._replace(missing=[], unexpected=[])


def _run(
    module: torch.nn.Module,
    path: str,
    own: Mapping[str, Any],
    entries: Mapping[str, Any],
    versions: dict[str, Any],
    *,
    is_strict: bool,
) -> Outcome:
    missing: list[str] = []
    unexpected: list[str] = []

    def forgive(_: object, keys: Any) -> None:
        for found, reported in (missing, keys.missing_keys), (unexpected, keys.unexpected_keys):
            found += reported
            reported.clear()

    stand_ins, trace, top = _StandIns(), _Trace(), _mounted(module, path)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), stand_ins.within(module):
        warnings.simplefilter("ignore")
        given = collections.OrderedDict((key, _StandIns().of(entry)) for key, entry in entries.items())
        sources = {key: entry for key, entry in given.items() if torch.is_tensor(entry)}
        private.set_module_versions(given, copy.deepcopy(versions))
        if not is_strict:
            top.register_load_state_dict_post_hook(forgive)  # type: ignore[no-untyped-call]
        try:
            with trace:
                top.load_state_dict(given)
        except Exception as error:
            raise Failed(error) from error
        used = trace.touched.union(trace.copies, map(id, module.buffers()))
    targets = {key: id(stand_ins.of(value)) for key, value in own.items() if torch.is_tensor(value)}
    return Outcome(
        missing,
        unexpected,
        direct=trace.direct({key: id(source) for key, source in sources.items()}, targets),
        written={key for key, target in targets.items() if target in trace.written},
        used_any=any(id(source) in used for source in sources.values()),
    )


def _mounted(module: torch.nn.Module, path: str) -> torch.nn.Module:
    """Inside empty parents, so that its hooks see the prefix that they will see later."""
    for name in reversed(path.split(".") if path else []):
        child, module = module, torch.nn.Module()
        private.children(module)[name] = child
    return module


def zeros(shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """Unlike PyTorch's zeros, NumPy's take no memory until they are written to."""
    return torch.from_numpy(np.zeros(nbytes, np.uint8)).view(dtype).view(shape)


class _StandIns:
    def __init__(self) -> None:
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def within(self, module: torch.nn.Module) -> Iterator[None]:
        """The modules themselves are used and not copies, since a hook may be a closure that holds its module."""
        originals = [(each, type(each), dict(vars(each))) for each in module.modules()]
        try:
            for each, _, attributes in originals:
                vars(each).update({name: self.of(value) for name, value in attributes.items()})
                if next(each.children(), None) is None:  # Its extra state comes last, and so decides nothing.
                    vars(each)["set_extra_state"] = lambda _: None
            yield
        finally:
            for each, cls, attributes in originals:
                object.__setattr__(each, "__class__", cls)
                vars(each).clear()
                vars(each).update(attributes)

    def of(self, value: Any, depth: int = 0) -> Any:
        if torch.is_tensor(value):
            if id(value) not in self._made:
                self._made[id(value)] = value, _stand_in(value)
            return self._made[id(value)][1]
        if type(value) not in CONTAINERS or depth >= DEEPEST:
            return value
        new = copy.copy(value)
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                new[key] = self.of(item, depth + 1)
        return new


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return copy.deepcopy(tensor) if isinstance(tensor, torch.nn.Parameter) else type(tensor)()
    if is_composite(tensor):
        return composites.TENSOR.copy_parts(tensor)
    if tensor.nbytes < LARGE:
        new = tensor.detach().clone()
    elif tensor.is_cpu:
        new = zeros(tensor.shape, tensor.dtype, tensor.nbytes)
    else:
        new = tensor.new_zeros(()).expand(tensor.shape)
    new = new.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    vars(new).update(vars(tensor))
    return new


class _Trace(torch.overrides.TorchFunctionMode):
    """Notes, by `id`, which tensors are copied to which, and which have anything else done to them."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, set[int]] = collections.defaultdict(set)
        """From each source to its targets."""
        self.written: dict[int, set[int]] = collections.defaultdict(set)
        """From each target to its sources."""
        self.touched: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "copy_" and len(args) == 2 and torch.is_tensor(args[1]):
            target, source = args
            self.copies[id(source)].add(id(target))
            self.written[id(target)].add(id(source))
            if target.shape == source.shape and not is_composite(target) and target.nbytes >= LARGE:
                return target
            return func(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if name not in _SEE_NO_VALUES or torch.is_tensor(result):
            for argument in (*args, *(kwargs or {}).values()):
                self.touched.update(map(id, argument if type(argument) in (list, tuple) else [argument]))
        return result

    def direct(self, sources: Mapping[str, int], targets: Mapping[str, int]) -> set[str]:
        """The keys whose source went only to their target, which got nothing but that, or the same under a tied key."""
        pairs = {key: (sources[key], targets[key]) for key in sources.keys() & targets.keys()}
        plain = {
            (source, target)
            for source, target in pairs.values()
            if self.copies.get(source) == {target} and self.touched.isdisjoint((source, target))
        }
        return {
            key
            for key, (source, target) in pairs.items()
            if (source, target) in plain and all((other, target) in plain for other in self.written[target])
        }

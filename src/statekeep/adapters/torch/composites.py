"""Save and restore composites, the tensors that are made of parts: sparse, quantized, and subclasses like torchao's."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch

from statekeep.adapters.base import DoesNotFit, MatchContext, Refused
from statekeep.adapters.torch import composite_context, composite_parts, instances, tensors
from statekeep.adapters.torch.composite_context import UnknownName
from statekeep.adapters.torch.composite_parts import Parts, describe, is_composite
from statekeep.errors import CorruptCheckpointError, damaged, printable, warn
from statekeep.snapshot import composites, dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, prefix_of
from statekeep.snapshot.values import class_name

_Planned = Callable[[], Any]


class _AnyTensor(tensors.DenseTensor):
    def has_parts(self, value: torch.Tensor) -> bool:
        return is_composite(value)

    def capture_node(self, value: torch.Tensor) -> Array | Branch:
        if not is_composite(value):
            return self.capture(value)
        if value.is_meta:
            raise Refused("is on the meta device, so it has no values")
        parts = composite_parts.take_apart(value)
        if any(map(tensors.is_distributed, parts.values())):
            raise Refused(f"is a {type(value).__name__} of DTensors. Convert it first")
        items = {key: self.capture_node(part) if torch.is_tensor(part) else part for key, part in parts.items()}
        return Branch("object", items, {composites.DESCRIPTION: describe(value)})

    def plan_parts(self, value: torch.Tensor, name: str, context: MatchContext, *, copy: bool) -> _Planned:
        stored = context.stored[name or None]
        if value.is_quantized and type(stored) is Array:
            stored = _with_its_scales(value, stored, name, context)
        _check(value, stored, name, context)
        return _plan(value, stored, name, context, copy)

    def copy_parts(self, value: torch.Tensor) -> torch.Tensor:
        plain = value.detach()
        return tensors.with_role_of(value, plain.clone() if composite_parts.is_sparse(value) else deepcopy(plain))


TENSOR = _AnyTensor()


def from_branch(parts: Any, attrs: Mapping[str, Any]) -> Any:
    """The tensor, or its parts if the program does not vouch for its class or some were left out."""
    try:
        return _put_together(parts, composite_context.safe_globals(), attrs[composites.DESCRIPTION])
    except UnknownName as unknown:
        warn(
            f"A tensor comes back as a dict of its parts, since it needs {_how_to_allow(unknown)}, or give a template."
        )
    except CorruptCheckpointError as error:
        if composites.ATTRIBUTES not in parts:
            raise
        warn(f"A tensor comes back as a dict of its parts, since its class does not take them: {error.__cause__}")
    except KeyError:
        pass
    return parts


def _how_to_allow(unknown: UnknownName) -> str:
    return f"{printable(unknown)}. Import that, and pass it to torch.serialization.add_safe_globals"


def _put_together(parts: Parts, known: Mapping[str, Any], what: str) -> torch.Tensor:
    try:
        return composite_parts.put_together(parts, known)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
        raise damaged(f"A stored tensor, {printable(what)},", error) from error


def _with_its_scales(value: torch.Tensor, integers: Array, name: str, context: MatchContext) -> Node:
    """A quantized tensor that `torch.save` wrote is read as its integers, with its scales as entries under it."""
    keys = ("q_scale", "q_zero_point", "q_scales", "q_zero_points", "q_axis")
    names = [each for key in keys if (each := f"{name}/{key}") in context.stored.leaves]
    if len(names) < 2 or not _same_form(integers, value.int_repr()):
        return integers
    for each in names:
        context.mark_used(each)
    scale, zero_point, axis, *_ = (*(context.stored.leaves[each] for each in names), None)
    items = {"dtype": str(value.dtype), "shape": tuple(value.shape), "int_repr": tensors.as_torch(integers)}
    items |= {"scale": tensors.as_torch(scale), "zero_point": tensors.as_torch(zero_point), "axis": axis}
    return Branch("object", items, {composites.DESCRIPTION: describe(value)})


def _known_names(template: Any, stored: Branch) -> dict[str, Any]:
    """The template vouches for its own class, wherever that was defined when the file was saved."""
    _, named = composite_context.encode(template.__tensor_flatten__()[1])
    own = dict.fromkeys((class_name(type(template)), str(stored.items["class"])), type(template))
    return composite_context.safe_globals() | named | own


def _check(value: torch.Tensor, stored: Node, name: str, context: MatchContext) -> None:
    """All of it is checked before any of it is planned, since some parts without the others would be nonsense."""
    found = composites.description(stored)
    if not is_composite(value):
        if type(stored) is not Array or not _same_form(stored, value):
            raise DoesNotFit(f"{_describe_stored(stored)} in the file, {_describe_dense(value)} in the target")
        return
    if type(stored) is Array and composite_parts.is_sparse(value) and _same_form(stored, value):
        return  # Other formats' sparse tensors are read as dense ones.
    if found != describe(value) and not _differs_only_in_float_type(value, stored):
        raise DoesNotFit(f"{_describe_stored(stored)} in the file, {describe(value)} in the target")
    if other := sorted(map(str, composite_parts.names_of_parts(value, stored.items) ^ stored.items.keys())):
        raise DoesNotFit(f"only one of the file and the target has its part {other[0]}")
    if composite_parts.is_subclass(value):
        _check_subclass(value, stored, name, context)


def _check_subclass(value: torch.Tensor, stored: Branch, name: str, context: MatchContext) -> None:
    try:
        composite_context.decode(composite_parts.metadata_of(stored.items), _known_names(value, stored))
    except UnknownName as unknown:
        raise DoesNotFit(f"it needs {_how_to_allow(unknown)}") from None
    except ValueError as error:
        raise DoesNotFit(str(error)) from None
    for key, part in composite_parts.inner_tensors(value, stored.items).items():
        if not context.may_reshape(part_name := prefix_of(name or None) + key):
            try:
                _check(part, stored.items[key], part_name, context)
            except DoesNotFit as reason:
                raise DoesNotFit(f"its part {key}: {reason}") from None


def _same_form(stored: Array, value: torch.Tensor) -> bool:
    return stored.shape == tuple(value.shape) and tensors.torch_dtype(stored.dtype) == value.dtype


def _differs_only_in_float_type(value: torch.Tensor, stored: Node) -> bool:
    form, _, dtype = (composites.description(stored) or "").rpartition(" of ")
    are_floats = value.is_floating_point() and "float" in dtype
    return composite_parts.is_sparse(value) and are_floats and describe(value).startswith(f"{form} of ")


def _describe_stored(stored: Node) -> str:
    if type(stored) is Array:
        return f"{list(stored.shape)} of {dtypes.name_of(stored.dtype)}"
    return composites.description(stored) or "no tensor"


def _describe_dense(value: torch.Tensor) -> str:
    return describe(value).removeprefix("strided ")


def _plan(value: torch.Tensor, stored: Node, name: str, context: MatchContext, copy: bool) -> _Planned:
    if not is_composite(value):
        target = TENSOR.target(value, copy=copy)
        context.plan_read(name, stored, target)
        return target.finish or (lambda: value)
    if composite_parts.is_subclass(value):
        make = _plan_subclass(value, stored, name, context, copy or value.is_meta)
    else:
        make = _plan_new(value, stored, name, context)
    return lambda: tensors.with_role_of(value, make()) if copy else _put_into(value, make())


def _plan_subclass(value: torch.Tensor, stored: Branch, name: str, context: MatchContext, copy: bool) -> _Planned:
    planned, inner = {}, composite_parts.inner_tensors(value, stored.items)
    for key, node in stored.items.items():
        part_name = prefix_of(name or None) + key
        if key in inner and not context.may_reshape(part_name):
            planned[key] = _plan(inner[key], node, part_name, context, copy)
        else:
            planned[key] = context.plan_build(part_name, node, None)
    known = _known_names(value, stored)
    return lambda: _put_together({key: make() for key, make in planned.items()}, known, name)


def _plan_new(value: torch.Tensor, stored: Node, name: str, context: MatchContext) -> _Planned:
    """A sparse tensor's parts have no fixed size, and PyTorch does not lend out a quantized one's."""
    make = context.plan_build(name or None, tensors.as_torch(stored), None)

    def like_the_target() -> torch.Tensor:
        new: torch.Tensor = make()
        if new.layout != value.layout:
            new = _to_layout_of(value, new)
        return new.to(device="cpu" if value.is_meta else value.device, dtype=value.dtype)

    return like_the_target


def _to_layout_of(sparse: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    blocksize = None
    if sparse.layout in (torch.sparse_bsr, torch.sparse_bsc):
        blocksize = sparse.values().shape[sparse.dim() - sparse.dense_dim() - 1 :][:2]
    return dense.to_sparse(layout=sparse.layout, blocksize=blocksize, dense_dim=sparse.dense_dim())


@torch.no_grad()
def _put_into(value: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The tensor keeps its identity, since an optimizer or the program may hold it."""
    if value.is_meta:
        tensors.swap_in(value, new)
    elif composite_parts.is_subclass(value):
        instances.set_attributes(value, instances.attributes_of(new))
    elif value.is_quantized or value.is_sparse:
        value.data = new
    else:
        value.resize_as_sparse_(new).copy_(new)
    return value

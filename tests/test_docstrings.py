"""What an editor shows for a public name is complete, and its example runs."""

import dataclasses
import inspect
import re
import textwrap

import pytest

import statekeep as sk
from support import module, python


def public(package):
    """Each public function and class, and each public method that statekeep's own class defines."""
    found = {name: getattr(package, name) for name in package.__all__}
    for name, cls in list(found.items()):
        if inspect.isclass(cls) and name != "Generators":  # Its methods are hooks, which only Lightning calls.
            members = {key: item for key, item in vars(cls).items() if key[0] != "_"}
            found |= {f"{name}.{key}": item for key, item in members.items() if hasattr(item, "__get__")}
    return found


@pytest.fixture(params=["statekeep", "statekeep.integrations.lightning"])
def package(request):
    if request.param != "statekeep":
        module("lightning")
    return module(request.param)


def arguments(item):
    if dataclasses.is_dataclass(item):
        return [field.name for field in dataclasses.fields(item)]
    if item is sk.Checkpoint:  # Only `open` makes one.
        return []
    function = item.__init__ if inspect.isclass(item) else item
    return (
        list(inspect.signature(function).parameters)[1 if inspect.isclass(item) else 0 :]
        if inspect.isfunction(function)
        else []
    )


def examples(item):
    return [textwrap.dedent(code) for code in re.findall(r"```python\n(.*?) *```", item.__doc__, re.DOTALL)]


def test_every_argument_is_described(package):
    lacking = [
        f"{name}({argument})"
        for name, item in public(package).items()
        for argument in arguments(item)
        if argument != "self" and not re.search(rf"^ +\**{argument}: ", item.__doc__ or "", re.MULTILINE)
    ]
    assert lacking == []
    assert [name for name, item in public(package).items() if not item.__doc__] == []


def test_every_function_says_what_it_raises(package):
    functions = [item for name in package.__all__ if inspect.isfunction(item := getattr(package, name))]
    assert [item.__name__ for item in functions if "Raises:" not in item.__doc__] == []


def test_every_function_and_class_has_an_example_that_runs(package, tmp_path):
    module("torch")
    assert [name for name in package.__all__ if not examples(getattr(package, name))] == []
    saved = 'sk.save({"model": model, "optimizer": optimizer, "epoch": 3}, "state.safetensors")'
    code = [code for item in public(package).values() for code in examples(item)]
    program = "\n".join(["from support.docs_prelude import *", saved, *code, "print('the end')"])
    assert python(program, cwd=tmp_path).stdout.endswith("the end\n")

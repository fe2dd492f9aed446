import io

import pytest

import statekeep as sk
from support import corpus, module, python

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*names classes that statekeep does not know", "ignore:(?s).* gradients$"
)
each_file = pytest.mark.parametrize("path", corpus.cases(), ids=corpus.label)


@pytest.fixture(autouse=True)
def extras(request):
    path = getattr(request.node, "callspec", None) and request.node.callspec.params["path"]
    if path and corpus.extra_for(path):
        module(corpus.extra_for(path))


@each_file
def test_file_gives_its_expected_answer(path):
    arrays, values, metadata = corpus.answer(path, corpus.key(path))
    expected = corpus.expected(path)
    if path.parent.name == "safetensors":
        values = {f"__metadata__/{key}": value for key, value in metadata.items()}
    assert corpus.listed_part(path, arrays) == corpus.expected_arrays(path)
    assert corpus.listed_part(path, values) == expected["values"]
    assert metadata.get("model_type") == expected.get("model_type")


@each_file
def test_conversion_to_native_keeps_everything(path, tmp_path):
    key = corpus.key(path)
    sk.convert(path, tmp_path / "copy", decryption_key=key)
    assert corpus.answer(tmp_path / "copy") == corpus.answer(path, key)
    assert not sk.diff(path, tmp_path / "copy", decryption_key=key)
    assert sk.verify(path, decryption_key=key).nbytes == sk.verify(tmp_path / "copy").nbytes


@each_file
def test_load_builds_what_open_lists(path, tmp_path):
    source = path if path.is_dir() or path.suffix == ".json" else io.BytesIO(path.read_bytes())
    sk.save(sk.load(source, into="numpy", decryption_key=corpus.key(path)), tmp_path / "again")
    assert corpus.listed_part(path, corpus.answer(tmp_path / "again")[0]) == corpus.expected_arrays(path)


def test_reading_imports_no_framework():
    paths = [p for p in corpus.cases() if not corpus.extra_for(p)]
    code = """
import sys, statekeep as sk
for path in sys.argv[1:]:
    sk.load(path, into="numpy")
print(*{name.split(".")[0] for name in sys.modules})
"""
    loaded = set(python(code, *paths).stdout.split())
    assert "statekeep" in loaded
    assert not loaded & {"torch", "jax", "chainer", "mindspore", "safetensors", "h5py", "typer", "rich"}

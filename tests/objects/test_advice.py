"""A strict restore does what it was asked or says why not, and what it advises works when followed."""

import re

import numpy as np
import pytest

import statekeep as sk


def arrays(names, value=0.0, **sizes):
    return {name: np.full(sizes.get(name.split(".")[-2:][0], 2), value) for name in names.split()}


def error_of(call, *arguments, **options):
    with pytest.raises(sk.MismatchError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def advised(message):
    """The arguments in its last line."""
    arguments = re.search(r'(root|rename|exclude)=.*[]}"]', message.splitlines()[-1])[0]
    return eval(f"dict({arguments})")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("backbone.w", {"include": "enc.*", "rename": {r"^enc\.": "backbon."}}, "backbon.w +in the file"),
        ("enc.w", {"include": "enc.*", "rename": {r"^enc\.b": "b"}}, "b +in the file"),
        ("net.w net.b net.g", {"include": "enc.*", "rename": {r"^enc\.": "net."}}, "net.g +missing"),
    ],
)
def test_a_filter_sees_only_the_stored_names(target, options, message, path):
    sk.save(arrays("enc.w enc.b head.w", 1.0), path)
    assert re.search(message, error_of(sk.restore, arrays(target), path, **options))


def test_a_filter_still_spares_the_rest_of_the_target(path):
    sk.save(arrays("enc.w head.w", 1.0), path)
    for options in ({"include": "enc.*"}, {"exclude": ["head.*", "fc.*"]}):
        assert sk.restore(arrays("net.w fc.w"), path, rename={"^enc": "net"}, **options).restored == ["net.w"]


@pytest.mark.parametrize("options", [{"exclude": "*"}, {"include": "typo*"}, {"include": "b", "exclude": "b"}])
def test_a_strict_restore_of_nothing_is_an_error(options, path):
    sk.save(arrays("a b", 1.0), path)
    assert "would put nothing into the target" in error_of(sk.restore, arrays("a b"), path, **options)
    assert "would put nothing into the target" in error_of(sk.load, path, like=arrays("a b"), **options)


def test_so_is_one_from_a_save_that_left_it_all_out(path):
    sk.save({"net": arrays("w")}, path, exclude="net")
    assert "was saved without all that the target holds" in error_of(sk.restore, {"net": arrays("w")}, path)
    with pytest.warns(sk.CheckpointWarning, match=r"(?s)put nothing into the target.*net/w +left out"):
        assert sk.restore({"net": arrays("w")}, path, strict=False).restored == []
    assert sk.restore({}, path).restored == []


def test_a_lenient_restore_of_nothing_warns(path):
    sk.save({"net": arrays("w", 1.0)}, path)
    with pytest.warns(sk.CheckpointWarning, match=r'(?s)put nothing into the target.*root="net"'):
        sk.restore(arrays("w"), path, strict=False)
    assert sk.restore({}, path, strict=False).restored == []


@pytest.mark.parametrize(
    ("saved", "target", "options"),
    [
        ({"a": {"b": arrays("x y", 1.0), "n": 1}}, arrays("x y"), {"root": "a"}),
        ({"a": arrays("x y", 1.0), "n": 1}, arrays("x y"), {"exclude": "n"}),
        (arrays("module.x module.old.y module.old.z", 1.0), arrays("x new.y new.z"), {}),
        (arrays('a"[0].x a"[0].y', 1.0), arrays("b\\1.x b\\1.y"), {}),
        (arrays("body.w head[0].w", 1.0), arrays("body.w head[0].w", **{"head[0]": 3}), {}),
        (arrays("module.body.w module.head.w", 1.0), arrays("body.w head.w", head=3), {}),
        (arrays("old.body.w old.head.w", 1.0), arrays("body.w head.w", head=3), {"rename": {r"^old\.": ""}}),
        (arrays("body.w head.w more.w", 1.0), arrays("body.w head.w", head=3), {"exclude": "more.*"}),
        (arrays("body.w lm_head.w", 1.0), arrays("body.w score.w", score=3), {}),
    ],
)
def test_the_advice_works_when_followed(saved, target, options, path):
    sk.save(saved, path)
    report = sk.restore(target, path, **{**options, **advised(error_of(sk.restore, target, path, **options))})
    assert report.restored
    assert all(array.all() for array in target.values() if len(array) == 2)


def test_a_rename_is_not_advised_if_it_would_lose_what_fits(path):
    sk.save(arrays("a b c", 1.0), path)
    assert "would fit" not in error_of(sk.restore, arrays("a net.b net.c"), path)


def test_load_is_advised_only_what_it_takes(path):
    sk.save(arrays("old.x", 1.0), path)
    assert "with restore, which takes rename=" in error_of(sk.load, path, like=arrays("new.x"))
    sk.save(arrays("x a b c d e f g h", 1.0), path)
    assert sk.load(path, like=arrays("x"), **advised(error_of(sk.load, path, like=arrays("x"))))["x"].all()


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (arrays("a.weight b.weight"), arrays("other.kernel")),
        (arrays("weight bias"), arrays("weight bias", weight=3)),
        (
            {"model": arrays("a.weight a.bias b.weight b.bias"), "epoch": 1},
            {"model": arrays("a.weight a.bias b.weight b.bias", a=3, b=3), "epoch": 0},
        ),
        (arrays("a.w b.w experts.0.up experts.1.up"), arrays("a.w b.w experts.fused", experts=4)),
        (arrays("a.w b.w c.w c.w.scale", c=1, w=3), arrays("a.w b.w c.w")),
    ],
)
def test_no_advice_leaves_out_the_weights(saved, target, path):
    sk.save(saved, path)
    assert not re.search("exclude|To restore the rest", error_of(sk.restore, target, path))

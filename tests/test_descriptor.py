import pytest

from stretto.errors import OptionError
from stretto.routines.descriptor import Descriptor, Restriction, Schema

NAIVE = Descriptor(Schema(layout="chf"), "naive")
DIRECT = Descriptor(Schema(), aux="direct")
WINOGRAD = Descriptor(Schema(), aux="winograd")
OFFERED = [NAIVE, DIRECT, WINOGRAD]


def test_descriptors_print_in_full():
    assert str(WINOGRAD) == "cpu:float32:chl/fast/winograd"
    assert str(NAIVE) == "cpu:float32:chf/naive"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([], OFFERED),
        (["cpu"], OFFERED),
        (["cpu:chf"], [NAIVE]),
        (["cpu:chl:float32"], [DIRECT, WINOGRAD]),
        (["cpu/winograd"], [WINOGRAD]),
        ([str(DIRECT), str(NAIVE)], [NAIVE, DIRECT]),
        (["cpu/faster"], OFFERED),
        (["cpu/naive@1,4"], OFFERED),
        (["cpu/fast/winograd", "cpu/naive@3"], [NAIVE]),
        (["cpu/fast/winograd", "cpu/naive@4"], [WINOGRAD]),
        (["cpu/faster@3", "cpu/naive@0..9"], [NAIVE]),
    ],
)
def test_permitted(texts, expected):
    assert [d for d, allowed in zip(OFFERED, Restriction(texts).permitted(3, OFFERED)) if allowed] == expected


def test_ranges_are_inclusive():
    restriction = Restriction(["cpu/naive@1,2,5..7"])
    assert [layer for layer in range(10) if not all(restriction.permitted(layer, OFFERED))] == [1, 2, 5, 6, 7]


def test_a_named_layer_must_match():
    with pytest.raises(OptionError, match=r"layer 2 .*'cpu/winograd@2'.* offers cpu:float32:chf/naive$"):
        Restriction(["cpu/winograd@2"]).permitted(2, [NAIVE, NAIVE])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown device ''"),
        ("gpu/fast", "unknown device 'gpu'.*choose from cpu"),
        ("cpu:nhwc", "'nhwc'.*float32.*chf, chl"),
        ("cpu:chf:chl", "layout is given twice"),
        ("cpu/quick/winograd", "unknown level 'quick'.*naive, fast, faster"),
        ("cpu/", "unknown level ''"),
        ("cpu/fast/naive", "level is given twice"),
        ("cpu@", "layer number"),
        ("cpu@-1", "'-1'"),
        ("cpu@7..5", "'7..5'"),
        ("cpu@2..10", r"no layer 10.*0\.\.9"),
        ("cpu/fast/vinograd", "did you mean 'winograd'"),
        ("cpu/niave", "did you mean 'naive'"),
    ],
)
def test_bad_patterns(text, message):
    with pytest.raises(OptionError, match=message):
        Restriction(["cpu/winograd@9", text]).validate(10, ["", "direct", "winograd"])


@pytest.mark.parametrize("texts", ["cpu/naive", [3]])
def test_patterns_come_as_a_list_of_strings(texts):
    with pytest.raises(OptionError, match="list of strings"):
        Restriction(texts)

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from stretto.errors import InputError
from stretto.formats.samples import load_samples, read_feed, write_outputs
from stretto.graph import Graph, Node, Value
from stretto.graph.dims import symbol


def graph_of(dtype="float32", **declared):
    """Each open dimension has a symbol of its own; equal names show only in the declarations."""
    inputs = []
    for name, shape in declared.items():
        dims = (size if isinstance(size, int) else symbol(f"{name}_{axis}") for axis, size in enumerate(shape))
        inputs.append(Value(name, np.dtype(dtype), tuple(dims)))
    return Graph(inputs, [], [], attrs={"declared": declared})


def numbered(count, *shape):
    """Row i is full of i."""
    return np.arange(count).reshape(count, *[1] * len(shape)) * np.ones(shape)


def first_elements(feeds, name="x"):
    return [int(feed[name].flat[0]) for feed in feeds]


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}


@pytest.fixture
def saved(tmp_path):
    def save(*unnamed, **arrays):
        np.savez(tmp_path / "samples.npz", *unnamed, **arrays)
        return tmp_path / "samples.npz"

    return save


def test_one_feed_is_converted_and_completed():
    graph = graph_of(x=(2,), scale=())
    graph.defaults["scale"] = np.array(3, np.float32)
    (feed,) = load_samples(graph, {"x": [1, 2]}, None)
    assert (feed["x"].tolist(), feed["x"].dtype, feed["scale"]) == ([1, 2], np.float32, 3)


@pytest.mark.parametrize("container", [list, iter])
def test_feeds_are_spread_evenly(container):
    feeds = container([{"x": row} for row in numbered(17, 2)])
    assert first_elements(load_samples(graph_of(x=(2,)), feeds, None, limit=3)) == [0, 8, 16]


def test_an_endless_generator_that_refills_its_array():
    def refill():
        array = np.zeros(2, np.float32)
        for array[:] in itertools.count():
            yield {"x": array}

    assert len(set(first_elements(load_samples(graph_of(x=(2,)), refill(), None)))) == 8


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_stacked_samples(tmp_path, save, order):
    save(tmp_path / "s.npz", x=numbered(9, 2, 3).copy(order), scale=numbered(9))
    feeds = load_samples(graph_of(x=("n", 3), scale=()), str(tmp_path / "s.npz"), None, limit=3)
    assert first_elements(feeds) == first_elements(feeds, "scale") == [0, 4, 8]
    np.testing.assert_array_equal(feeds[1]["x"], np.full((2, 3), 4))
    assert feeds[1]["scale"].shape == ()


def test_only_the_chosen_samples_are_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((400, 10_000), np.float32))
    tracemalloc.start()
    load_samples(graph_of(x=(10_000,)), tmp_path / "x.npy", None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("batch", "shapes", "starts"),
    [("n", None, [0, 1, 2, 3, 4]), ("n", {"x": (2, 3)}, [0, 2]), (1, None, [0, 1, 2, 3, 4]), (2, None, [0, 2])],
)
def test_batched_arrays_are_cut_and_others_shared(saved, batch, shapes, starts):
    graph = graph_of(x=(batch, 3), lengths=(batch,), table=("rows", 3), bias=(5,))
    path = saved(x=numbered(5, 3), lengths=numbered(5), table=numbered(7, 3), bias=numbered(5))
    feeds = load_samples(graph, path, shapes)
    assert first_elements(feeds) == first_elements(feeds, "lengths") == starts
    assert shapes_of(feeds[0]) == {"x": (starts[1], 3), "lengths": (starts[1],), "table": (7, 3), "bias": (5,)}


@pytest.mark.parametrize("declared", [{"x": (4, 4), "y": ("k",)}, {"x": ("n", "n"), "y": ("n",)}])
def test_a_model_without_a_batch_axis_takes_the_file_whole(saved, declared):
    (feed,) = load_samples(graph_of(**declared), saved(x=numbered(4, 4), y=numbered(4)), None)
    assert shapes_of(feed) == {"x": (4, 4), "y": (4,)}


def test_unnamed_arrays_suit_an_only_input(tmp_path, saved):
    np.save(tmp_path / "x.npy", numbered(2, 3))
    for path in tmp_path / "x.npy", saved(numbered(2, 3)):
        assert first_elements(load_samples(graph_of(x=("n", 3)), path, None)) == [0, 1]
    with pytest.raises(InputError, match="inputs are x, y"):
        load_samples(graph_of(x=("n", 3), y=()), tmp_path / "x.npy", None)


def test_a_folder_of_feeds(tmp_path):
    with pytest.raises(InputError, match=r"no \.npz files"):
        load_samples(graph_of(x=("n",)), tmp_path, None)
    for index in range(5):
        np.savez(tmp_path / f"{index}.npz", x=np.ones(index + 1))
    assert [len(feed["x"]) for feed in load_samples(graph_of(x=("n",)), tmp_path, None, limit=3)] == [1, 3, 5]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": numbered(2, 3)}, "missing input 'y'"),
        ({"xx": numbered(2, 3), "y": numbered(2)}, "did you mean 'x'"),
        ({"x": numbered(2, 4), "y": numbered(2)}, r"expects \[n, 3\]"),
        ({"x": numbered(2, 3), "y": numbered(3)}, "'x' has 2, 'y' has 3"),
        ({"x": numbered(0, 3), "y": numbered(0)}, "empty"),
        ({"x": numbered(0, 1, 3), "y": numbered(0, 1)}, "empty"),
        ({"x": np.array([{}]), "y": numbered(1)}, "pickled"),
    ],
)
def test_unsuitable_files(saved, arrays, message):
    with pytest.raises(InputError, match=rf"samples\.npz: .*{message}"):
        load_samples(graph_of(x=("n", 3), y=("n",)), saved(**arrays), None)


@pytest.mark.parametrize(("samples", "message"), [([], "empty"), (3, "must map"), (np.ones((2, 2)), "must map")])
def test_unsuitable_objects(samples, message):
    with pytest.raises(InputError, match=message):
        load_samples(graph_of(x=(2,)), samples, None)


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez_compressed, "x.npz")])
def test_missing_and_truncated_files(tmp_path, save, name):
    graph, path = graph_of(x=("n", 3)), tmp_path / name
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        load_samples(graph, path, None)
    save(path, numbered(4, 3))
    data = path.read_bytes()
    for length in range(0, len(data), 5):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=f"{name}: .*(empty|not an|damaged)"):
            load_samples(graph, path, None)


def test_seeded_inputs_repeat_and_share_named_sizes():
    graph = graph_of(x=("batch", "length"), y=("batch", "length", 50), state=(2, "other"), z=("other",))
    (feed,), (again,) = (load_samples(graph, None, {"x": (3, 20)}) for _ in range(2))
    assert shapes_of(feed) == {"x": (3, 20), "y": (3, 20, 50), "state": (2, 1), "z": (1,)}
    assert feed["y"].dtype == np.float32 and feed["y"].std() == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(feed["y"], again["y"])


def test_shapes_win_over_samples():
    samples = [{"x": np.ones((1, size)), "y": np.ones((1, 9))} for size in (4, 5)]
    graph = graph_of(x=("n", "w"), y=("n", "k"))
    assert [feed["x"].tolist() for feed in load_samples(graph, samples, {"x": (1, 5)})] == [[[1] * 5]]
    assert list(map(shapes_of, load_samples(graph, samples, {"x": (2, 6)}))) == [{"x": (2, 6), "y": (2, 9)}]


def test_seeded_integers_are_valid_indices_and_masks():
    graph = graph_of("int64", ids=(1, 200), picks=(200,), mask=(1, 200), rows=(2, "k"), flags=(3,))
    ids, picks, _, rows, flags = graph.inputs
    flags.dtype = np.dtype(bool)
    flat, cast, table = Value("flat"), Value("cast"), Value("table", constant=np.zeros((5, 8)))
    graph.nodes = [
        Node("Flatten", [ids], [flat]),
        Node("Cast", [flat], [cast]),
        Node("Gather", [table, cast], [Value("a")]),
        Node("Gather", [table, ids], [Value("b")], {"axis": 1}),
        Node("Gather", [rows, picks], [Value("c")], {"axis": -1}),
    ]
    (feed,) = load_samples(graph, None, {"rows": (2, 3)})
    assert (set(feed["ids"].flat), set(feed["picks"])) == ({0, 1, 2, 3, 4}, {0, 1, 2})
    assert (feed["mask"] == 1).all() and feed["flags"].all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r"input 'x' .*dimension 2 \('width'\).*--shapes.*shapes="),
        ({"xs": (1, 3, 4)}, "unknown input 'xs'"),
        ({"x": (1, 3)}, r"expects \[n, 3, width\]"),
        ({"x": (1, 4, 4)}, r"cannot be \[1, 4, 4\]"),
        ({"x": (1, 3, -1)}, "negative"),
        ({"x": "1x3x4"}, "whole numbers"),
        ((1, 3, 4), "mapping"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        load_samples(graph_of(x=("n", 3, "width")), None, shapes)


def test_read_feed(tmp_path, saved):
    path = str(tmp_path / "size=2.npy")
    np.save(path, [1, 2])
    assert read_feed([path], ["x"])["x"].tolist() == [1, 2]
    assert shapes_of(read_feed([f"x={path}", str(saved(y=3))], ["x", "y"])) == {"x": (2,), "y": ()}
    for items, message in ([path], "unnamed"), ([f"x={path}"] * 2, "twice"), ([f"x={saved(y=3)}"], "takes an .npy"):
        with pytest.raises(InputError, match=message):
            read_feed(items, ["x", "y"])


def test_outputs_of_any_name_and_type_can_be_loaded(tmp_path):
    outputs = {"file": np.array(1.5), "/head/out:0": np.array(["a"], object), "b": np.ones(2, ml_dtypes.bfloat16)}
    write_outputs(tmp_path / "out.npz", outputs)
    with np.load(tmp_path / "out.npz") as loaded:
        assert {name: loaded[name].tolist() for name in loaded} == {"file": 1.5, "/head/out:0": ["a"], "b": [1, 1]}
    write_outputs(tmp_path / "out.npy", {"y": np.arange(3)})
    assert np.load(tmp_path / "out.npy").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [("out.npy", np.ones(1), "2 outputs"), ("out.txt", np.ones(1), "must end in"), ("out.npz", [], "'b' is a list")],
)
def test_refused_outputs_leave_no_file(tmp_path, name, second, message):
    with pytest.raises(InputError, match=message):
        write_outputs(tmp_path / name, {"a": np.ones(1), "b": second})
    assert not list(tmp_path.iterdir())

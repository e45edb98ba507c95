"""Preprocess and postprocess nets against Pillow and onnxruntime, and photos as people save them."""

import io
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image, ImageOps
from small_models import FLOAT, assert_close, build, classifier, node, onnxruntime_outputs, save

import stretto
import stretto.onnxruntime
from stretto.cli import main
from stretto.formats.samples import load_samples
from stretto.nets import POSTPROCESS, PREPROCESS
from stretto.ops import run_reference
from stretto.passes import infer_type, load_json, save_json
from stretto.passes.inference import inferred_copy

MEAN, STD, LABELS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], ["ant", "bee", "cat", "déer", "[b]eel"]
BEFORE = [{"type": "resize", "size": 10}, {"type": "normalize", "mean": MEAN, "std": STD}]
AFTER = [{"type": "softmax"}, {"type": "top_k", "k": 3}, {"type": "labels", "labels": LABELS}]
ONE_LEVEL = 1.01  # Pillow rounds to bytes after each of its two passes.


def picture(width=40, height=30, seed=0, levels=(0, 256)):
    return Image.fromarray(np.random.default_rng(seed).integers(*levels, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def identity(shape, kind=FLOAT):
    return build([node("Identity", "x", "y")], {"x": (kind, shape)}, {"y": (kind, shape)})


def on_reference(model, net, image):
    return run_reference(inferred_copy(stretto.read(model, preprocess=net)), {"photo": np.asarray(image)[None]})["y"]


def centre_crop(image, shorter, side):
    """As torchvision does it."""
    width, height = (int(shorter * size / min(image.size)) for size in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + side, top + side))


def prepared(image):
    pixels = (np.asarray(centre_crop(image, 10, 8)) / 255 - MEAN) / STD
    return {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def expected_labels(image):
    return [LABELS[n] for n in np.argsort(-onnxruntime_outputs(classifier(), prepared(image))["scores"][0])[:3]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    save(classifier(), folder / "net.onnx")
    (folder / "labels.txt").write_bytes("\r\n".join([*LABELS, "", ""]).encode("utf-8-sig"))
    (folder / "before.json").write_text(json.dumps(BEFORE), "utf-16")
    (folder / "after.json").write_text(json.dumps([*AFTER[:2], {"type": "labels", "labels": "labels.txt"}]))
    for name in ("cats", ".thumbnails"):
        (folder / "album" / name).mkdir(parents=True)
    for seed, name in enumerate(["IMG_1.JPG", "b.png", "cats/c.jpeg", "cats/d.WebP", ".thumbnails/e.png"]):
        picture(30 + 50 * seed, 90 - 9 * seed, seed, (20 * seed, 256 - 20 * seed)).save(folder / "album" / name)
    for stray in ("Thumbs.db", "._IMG_1.JPG", "notes.txt", "broken.jpg"):
        (folder / "album" / stray).write_text("stray")
    stretto.load(folder / "net.onnx", preprocess=BEFORE, postprocess=AFTER).save(folder / "whole.onnx")
    return folder


@pytest.fixture
def command(files, monkeypatch, capsys):
    monkeypatch.chdir(files)

    def run(line):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code, *capsys.readouterr()

    return run


def test_photos_of_any_size_are_shrunk_as_pillow_does_by_one_native_program():
    model = stretto.load(identity([1, 3, 20, 20]), preprocess=[{"type": "resize", "size": 23}])
    for size in [(640, 480), (31, 97), (30, 23), (28, 23), (23, 23), (5, 7), (1, 1), (900, 2)]:
        result = model.run({"photo": stretto.read_photo(picture(*size))})["y"]
        np.testing.assert_allclose(result[0].transpose(1, 2, 0), centre_crop(picture(*size), 23, 20), atol=ONE_LEVEL)
    assert len(model._variants.executables) == 1 and model._program.is_native
    with pytest.raises(stretto.InputError, match="a photo must have pixels"):
        model.run({"photo": np.zeros((1, 0, 5, 3), np.uint8)})


@pytest.mark.parametrize(
    ("net", "with_pillow"),
    [
        ([{"type": "resize", "fit": "stretch", "mode": "bicubic"}], lambda x: x.resize((16, 12), Image.BICUBIC)),
        ([{"type": "resize", "fit": "stretch", "mode": "nearest"}], lambda x: x.resize((16, 12), Image.NEAREST)),
        (
            [{"type": "resize", "fit": "stretch", "antialias": False}],
            lambda x: x.transform((16, 12), Image.EXTENT, (0, 0, *x.size), Image.BILINEAR),
        ),
        (
            [{"type": "resize", "fit": "contain"}, {"type": "crop", "padding_color": [9, 114, 200]}],
            lambda x: ImageOps.pad(x, (16, 12), Image.BILINEAR, (9, 114, 200)),
        ),
        ([{"type": "crop"}], lambda x: x.crop((16, 6, 32, 18))),
        (
            [
                {"type": "channels", "order": "bgr"},
                {"type": "crop"},
                {"type": "normalize", "range": 1, "mean": [1, 2, 3]},
            ],
            lambda x: np.asarray(x)[6:18, 16:32, ::-1] - np.array([1, 2, 3]),
        ),
    ],
)
def test_layers_do_what_pillow_does(net, with_pillow):
    image, model = picture(47, 23, levels=(40, 200)), identity([1, 3, 12, 16])
    result = stretto.load(model, preprocess=net).run({"photo": stretto.read_photo(image)})["y"]
    np.testing.assert_allclose(result[0].transpose(1, 2, 0), with_pillow(image), atol=ONE_LEVEL)
    np.testing.assert_allclose(result, on_reference(model, net, image), atol=1e-3)


def test_the_net_suits_the_models_layout_type_and_open_sizes():
    image, gray = picture(), [{"type": "channels", "order": "gray"}]
    last = on_reference(identity(["n", "h", "w", 1], onnx.TensorProto.UINT8), gray, image)
    assert last.dtype == np.uint8
    np.testing.assert_allclose(last[0, ..., 0], np.asarray(image.convert("L"), int), atol=1)
    model = stretto.load(identity(["n", 3, "h", "w"]), preprocess=[{"type": "resize", "size": 15}])
    assert model.run({"photo": np.stack([image, image])})["y"].shape == (2, 3, 15, 20)


def turned(orientation, transposition):
    def make(image):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        return encoded(image.transpose(transposition), "JPEG", exif=exif, quality=100, subsampling=0), image

    return make


def half_hidden(mode, kind, **options):
    def make(image):
        image, seen = image.convert(mode), np.array(image.convert(mode).convert("RGB"))
        image.paste(0, (0, 0, 9, 30))
        seen[:, :9] = 255
        return encoded(image, kind, **options), seen

    return make


def deep(kind, dtype, white):
    def make(image):
        gray = image.convert("L")
        return encoded(Image.fromarray((np.asarray(gray) * (white / 255)).astype(dtype)), kind), gray.convert("RGB")

    return make


SAVED = {
    "gray": lambda x: (encoded(x.convert("L")), x.convert("L").convert("RGB")),
    "one bit": lambda x: (encoded(x.convert("1"), "BMP"), x.convert("1").convert("RGB")),
    "16-bit png": deep("PNG", np.uint16, 65535),
    "16-bit pgm": deep("PPM", np.uint16, 65535),
    "big-endian tiff": deep("TIFF", ">u2", 65535),
    "float tiff": deep("TIFF", np.float32, 1),
    "palette": lambda x: (encoded(x.quantize(), "GIF"), x.quantize().convert("RGB")),
    "cmyk": lambda x: (encoded(x.convert("CMYK"), "JPEG", quality=100, subsampling=0), x),
    "cmyk with a damaged profile": lambda x: (encoded(x.convert("CMYK"), "TIFF", icc_profile=b"junk"), x),
    "alpha": half_hidden("RGBA", "PNG"),
    "gray with alpha": half_hidden("LA", "PNG"),
    "transparent palette entry": half_hidden("P", "PNG", transparency=0),
    "mirrored": turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
    "upside down": turned(3, Image.Transpose.ROTATE_180),
    "turned left": turned(6, Image.Transpose.ROTATE_90),
    "turned right": turned(8, Image.Transpose.ROTATE_270),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_photo_is_read_as_a_viewer_shows_it(name):
    content, seen = SAVED[name](picture(levels=(60, 256)))
    for photo in (content, io.BytesIO(content), Image.open(io.BytesIO(content))):
        np.testing.assert_allclose(stretto.read_photo(photo), np.asarray(seen, int)[None], atol=4)


def test_an_array_may_have_up_to_four_channels():
    rgb = np.asarray(picture())
    rgba = np.asarray(picture().convert("RGBA"))
    for array in (rgb, rgb[None], rgba, rgba[None]):
        np.testing.assert_array_equal(stretto.read_photo(array), rgb[None])
    for gray in (rgb[..., 0], rgb[..., :1]):
        np.testing.assert_array_equal(stretto.read_photo(gray), rgb[None, ..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        (b"", "not a photo"),
        (encoded(picture(), "JPEG")[:900], "truncated"),
        (b"P6 100000 100000 255 ", "exceeds limit"),
        ("absent.jpg", "cannot read absent.jpg: No such file"),
        (encoded(Image.new("F", (4, 4), 300), "TIFF"), "levels are not from 0 to 1"),
        (np.zeros((4, 4, 3)), "must be uint8"),
    ],
    ids=["empty", "truncated", "huge", "absent", "too bright", "floats"],
)
def test_a_bad_photo_is_refused_with_the_cause(photo, message):
    with pytest.raises(stretto.InputError, match=message):
        stretto.read_photo(photo)


def test_a_draft_decodes_less_and_scores_alike(files, monkeypatch):
    photo, seen = encoded(picture(8, 6).resize((800, 600), Image.BICUBIC), "JPEG"), []
    draft = stretto.load(files / "whole.onnx", preprocess=[BEFORE[0] | {"draft": True}, BEFORE[1]])
    run = stretto.Model.run
    monkeypatch.setattr(stretto.Model, "run", lambda model, feed: seen.append(feed["photo"].shape) or run(model, feed))
    full, quick = stretto.load(files / "whole.onnx").label(photo)[0], draft.label(photo)[0]
    assert seen == [(1, 600, 800, 3), (1, 25, 34, 3)]
    assert (quick.label, quick.score) == (full.label, pytest.approx(full.score, abs=0.05))


def test_a_saved_model_labels_photos_and_leaves_its_graph_to_other_runtimes(files):
    model, image = stretto.load(files / "whole.onnx"), picture()
    outputs = model.run({"photo": stretto.read_photo(image)})
    assert list(outputs) == ["scores", "features", "scores_1", "classes"]
    chances = np.exp(outputs["scores"][0]) / np.exp(outputs["scores"][0]).sum()
    assert [answer.label for answer in model.label(image)] == expected_labels(image)
    assert all(answer.score == pytest.approx(chances[answer.number], 1e-4) for answer in model.label(image))
    saved = onnx.load(files / "whole.onnx")
    assert saved.graph == classifier().graph
    assert [json.loads(entry.value)["version"] for entry in saved.metadata_props] == [1, 1]
    wanted = onnxruntime_outputs(saved, prepared(image))
    session = stretto.onnxruntime.InferenceSession(files / "whole.onnx")
    assert_close(dict(zip(wanted, session.run(None, prepared(image)), strict=True)), wanted)
    assert_close(stretto.load(files / "whole.onnx", preprocess=[], postprocess=[]).run(prepared(image)), wanted)


def test_a_pass_on_a_graph_with_nets_is_never_undone_by_saving(files, tmp_path):
    graph = stretto.read(files / "whole.onnx")
    for changed in (infer_type(graph), load_json(save_json(graph))):
        with pytest.raises(stretto.ModelError, match="apply the pass to"):
            stretto.load(changed).save(tmp_path / "changed.onnx")
    stretto.load(infer_type(graph.attrs["main"])).save(tmp_path / "changed.onnx")
    answers = stretto.load(tmp_path / "changed.onnx").label(picture())
    assert [answer.label for answer in answers] == expected_labels(picture())


def test_a_folder_is_read_as_people_keep_it(files):
    with pytest.warns(UserWarning, match="broken.jpg is not a photo.*skipped"):
        feeds = load_samples(stretto.read(files / "whole.onnx"), files / "album", None)
    assert [feed["photo"].shape[1:3] for feed in feeds] == [(90, 30), (21, 20), (36, 65), (21, 60)]


def test_tuning_on_a_folder_keeps_the_nets_and_judges_the_main_outputs(command, files):
    line = "tune net.onnx -o tuned.onnx --preprocess before.json --postprocess after.json --samples album --threads 1"
    status, _, errors = command(f"{line} --tolerance 0.05 --time-budget 2")
    assert (status, errors.count("warning")) == (0, 1)
    model = stretto.load(files / "tuned.onnx", threads=1)
    assert model.plan.steps[0].routine.endswith("photo") and model.plan.steps[0].time > 0 and model.plan.error < 0.05
    assert model.nets == stretto.load(files / "whole.onnx").nets
    assert stretto.load(files / "tuned.onnx", preprocess=[], postprocess=[], threads=1).plan.tolerance == 0.05


def test_the_command_prints_labels_and_a_cache_hit_imports_no_onnx(command, files):
    assert command("attach net.onnx -o attached.onnx --preprocess before.json --postprocess after.json")[0] == 0
    assert "resize, normalize" in command("inspect attached.onnx --layers")[1]
    status, output, _ = command("run attached.onnx album/b.png album/IMG_1.JPG")
    rows = [line.split() for line in output.splitlines()[1:]]
    wanted = [label for name in ("b.png", "IMG_1.JPG") for label in expected_labels(Image.open(f"album/{name}"))]
    assert (status, [row[-1] for row in rows], rows[3][0]) == (0, wanted, "album/IMG_1.JPG")
    arguments = [sys.executable, "-X", "importtime", "-m", "stretto", "run", "attached.onnx", "album/b.png"]
    again = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert wanted[0] in again.stdout and " onnx\n" not in again.stderr and "stretto.passes" not in again.stderr


@pytest.mark.parametrize("start", ["compare", "profile --seconds .01", "bench --seconds .01"])
def test_commands_that_take_samples_take_a_net_for_photos(command, start):
    status, _, errors = command(f"{start} net.onnx --samples album/b.png")
    assert status == 1 and "attach one with --preprocess" in errors
    assert command(f"{start} net.onnx --samples album/b.png --preprocess before.json")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run net.onnx album/b.png", "no preprocess net"),
        ("tune net.onnx --samples album", "no preprocess net"),
        ("run whole.onnx album/notes.txt", "not a photo"),
        ("run whole.onnx album/b.png album/IMG_1.JPG -o out.npz", "one photo"),
        ("profile whole.onnx -o whole.onnx", "would replace the model"),
        ("attach net.onnx -o out.onnx --preprocess labels.txt", "the preprocess net in labels.txt"),
    ],
)
def test_commands_name_what_is_wrong(command, line, message):
    status, _, errors = command(line)
    assert status == 1 and message in errors


@pytest.mark.parametrize(
    ("nets", "message"),
    [
        ({"preprocess": [{"type": "resise"}]}, "no layer of type 'resise'"),
        ({"preprocess": [{"type": "resize", "side": 3}]}, "no setting 'side'"),
        ({"preprocess": [{"type": "resize", "size": 10**9}]}, "size of resize must be"),
        ({"preprocess": [{"type": "normalize", "std": [1, 0, 1]}]}, "std of normalize must be"),
        ({"preprocess": [{"type": "crop"}, {"type": "resize"}]}, "in this order: resize, crop"),
        ({"preprocess": [{"type": "crop", "size": 9}]}, r"makes images of \[9, 9\], but 'image' has the shape"),
        ({"preprocess": [{"type": "channels", "order": "gray"}]}, "1-channel images"),
        ({"postprocess": [{"type": "labels", "labels": ["a", "b"]}]}, r"2 labels, but 'scores' has the shape \[1, 5\]"),
        ({"postprocess": [{"type": "source", "output": "logits"}]}, "needs the output 'logits'"),
    ],
)
def test_a_net_that_cannot_be_right_is_refused(nets, message):
    with pytest.raises(stretto.StrettoError, match=message):
        stretto.read(classifier(), **nets)


def test_a_model_cannot_name_a_file_or_hold_a_later_format(files):
    naming = {"version": 1, "layers": [{"type": "labels", "labels": str(files / "labels.txt")}]}
    for key, entry, message in [(POSTPROCESS, naming, "damaged"), (PREPROCESS, {"version": 2}, "format version 2")]:
        onnx.helper.set_model_props(model := classifier(), {key: json.dumps(entry)})
        with pytest.raises(stretto.ModelError, match=message):
            stretto.load(model)

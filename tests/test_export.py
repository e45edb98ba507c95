"""Exported models, as a C programmer uses them."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_programs import execute, link, needs_cc, outputs_from_c
from small_models import FLOAT, assert_close, build, chain, classifier, embedding, node, normal, save

import stretto
from stretto.cli import main
from stretto.codegen.cpu import host
from stretto.exporting.results import Result

pytestmark = needs_cc
FEED = {"image": normal(1, 3, 8, 8)}

# Two models in one program. A failed check gives its line.
LIFE_CYCLE = r"""
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include "net.h"
#include "words.h"

#define CHECK(condition) if (!(condition)) return printf("line %d", __LINE__), 1

static float image[STRETTO_NET_IN_IMAGE_COUNT] = {1, 2, 3}, wanted[STRETTO_NET_OUT_SCORES_COUNT];

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    return closedir(folder), count;
}

static long pages(void) {
    long count = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%ld", &count) != 1) count = -1;
    return fclose(file), count;
}

static void *compete(void *net) {
    float scores[5], features[16];
    for (int i = 0; i < 2000; i++) {
        int result = stretto_net_run(net, image, scores, features);
        if (result != STRETTO_BUSY && (result || memcmp(scores, wanted, sizeof scores))) return net;
    }
    return NULL;
}

int main(void) {
    stretto_net_instance *net;
    stretto_words_instance *words;
    float scores[5], features[16], scale[8] = {1}, rows[16];
    int64_t ids[2] = {3, 10};
    int tasks = entries("/proc/self/task"), files = entries("/proc/self/fd");
    long settled = 0;

    CHECK(stretto_net_create("absent", 0, &net) == STRETTO_NO_WEIGHTS && !net);
    const char *wrong[] = {"short", "long", "flipped", "swapped", "words.weights", "."};
    for (int i = 0; i < 6; i++) CHECK(stretto_net_create(wrong[i], 0, &net) == STRETTO_WRONG_WEIGHTS && !net);
    CHECK(stretto_net_create(NULL, 0, &net) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_create("net.weights", -1, &net) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_create("net.weights", 0, NULL) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_run(NULL, image, scores, features) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_destroy(NULL) == STRETTO_OK);

    CHECK(!stretto_net_create("net.weights", 2, &net) && !stretto_words_create("words.weights", 0, &words));
    CHECK(entries("/proc/self/task") > tasks);
    CHECK(stretto_net_run(net, image, NULL, features) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_run(net, image, image + 9, features) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_net_run(net, image, features + 15, features) == STRETTO_BAD_ARGUMENT);
    CHECK(stretto_words_run(words, ids, scale, rows) == STRETTO_BAD_INPUT);
    ids[1] = 9;
    CHECK(!stretto_words_run(words, ids, scale, rows) && !stretto_net_run(net, image, wanted, features));
    pthread_t rival;
    void *failure;
    pthread_create(&rival, NULL, compete, net);
    CHECK(!compete(net) && !pthread_join(rival, &failure) && !failure);
    CHECK(!stretto_net_destroy(net) && !stretto_words_destroy(words));

    for (int cycle = 0; cycle < 200; cycle++) {
        CHECK(!stretto_net_create("net.weights", 1 + cycle % 4, &net));
        if (cycle % 3) CHECK(!stretto_net_run(net, image, scores, features) && !memcmp(scores, wanted, sizeof scores));
        CHECK(!stretto_net_destroy(net));
        if (cycle == 8) settled = pages();
    }
    CHECK(pages() == settled && entries("/proc/self/fd") == files);
    /* A joined thread stays listed for a moment. */
    for (int tries = 0; entries("/proc/self/task") != tasks; tries++, usleep(1000)) CHECK(tries < 5000);

    struct rlimit tight = {(rlim_t)(pages() + 16) * (rlim_t)sysconf(_SC_PAGESIZE), RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &tight);
    CHECK(stretto_net_create("net.weights", 1024, &net) == STRETTO_NO_MEMORY && !net);
    CHECK(!strcmp(stretto_message(STRETTO_NO_MEMORY), "out of memory"));
    return 0;
}
"""


def test_a_tuned_model_gives_the_same_bits_from_c(tmp_path, capfd):
    tuned = stretto.tune(chain(3), time_budget=0)
    tuned.save(tmp_path / "My net.v2.onnx")
    with pytest.raises(SystemExit) as end:
        main(["export", str(tmp_path / "My net.v2.onnx"), "-o", str(tmp_path / "new/folder")])
    assert not end.value.code and "stretto_my_net_v2_run" in capfd.readouterr().out
    exported = stretto.export(tmp_path / "My net.v2.onnx", tmp_path / "again")
    assert exported.plan == tuned.plan
    assert exported.object.read_bytes() == (tmp_path / "new/folder/my_net_v2.o").read_bytes()
    expected = tuned.run(feed := {"v0": normal(4, 20)})
    assert_close(outputs_from_c(exported, feed, expected, threads=3), expected, 0, 0)


def test_the_life_cycle(tmp_path):
    weights = stretto.export(classifier((1, 3, 40, 40)), tmp_path, name="net", threads=4).weights.read_bytes()
    stretto.export(embedding(), tmp_path, name="words", shapes={"ids": (1, 2)})
    (tmp_path / "short").write_bytes(weights[:-1])
    (tmp_path / "long").write_bytes(weights + b"\0")
    (tmp_path / "flipped").write_bytes(weights[:99] + bytes([weights[99] ^ 4]) + weights[100:])
    (tmp_path / "swapped").write_bytes(weights[8:16] + weights[:8] + weights[16:])
    link(tmp_path, LIFE_CYCLE)
    done = execute(tmp_path)
    assert not done.returncode, done.stdout


def test_the_manuals_program_runs(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (Path(__file__).parents[1] / "docs/export.md").read_text(), re.DOTALL)
    stretto.export(classifier(), tmp_path)
    link(tmp_path, source.replace("scores);", "scores, (float[16]){0});"))  # This model has a second output.
    scores = stretto.load(classifier()).run({"image": np.zeros((1, 3, 8, 8))})["scores"]
    assert float(execute(tmp_path).stdout) == pytest.approx(scores[0, 0], 1e-5)


def test_names_stay_text(tmp_path):
    names = ['*/ #error "x"\n\\', "int", "INT", "??/é\u202e", "a" * 300]
    nodes = [onnx.helper.make_node("Sum", names[:4], names[4:], names[0])]
    model = build(nodes, dict.fromkeys(names[:4], (FLOAT, [3])), {names[4]: (FLOAT, [3])})
    exported = stretto.export(save(model, tmp_path / '9 "*\\ ;é.onnx'), tmp_path)
    macros = re.findall(r"#define (\w+_NAME) ", exported.header.read_text("ascii"))
    prints = "".join(f"fwrite({macro}, 1, sizeof {macro}, stdout);" for macro in macros)
    link(tmp_path, f'#include <stdio.h>\n#include "9.h"\nint main(void) {{ {prints} return 0; }}\n')
    assert execute(tmp_path).stdout.decode().split("\0")[:-1] == names
    symbols = subprocess.check_output(["nm", "-g", "--defined-only", exported.object], text=True).split()[2::3]
    assert symbols == ["stretto_9_create", "stretto_9_destroy", "stretto_9_run"]


def test_null_takes_an_inputs_default(tmp_path):
    ends = {"x": (FLOAT, [3]), "b": (FLOAT, [3])}, {"y": (FLOAT, [3])}
    stretto.export(build([node("Add", "x b", "y")], *ends, b=np.float32([10, 20, 30])), tmp_path)
    calls = "stretto_model_run(m, x, 0, y) || y[2] != 33 || stretto_model_run(m, x, x, y) || y[2] != 6"
    start = 'stretto_model_instance *m; float x[] = {1, 2, 3}, y[3]; stretto_model_create("model.weights", 0, &m);'
    link(tmp_path, f'#include "model.h"\nint main(void) {{ {start} return {calls}; }}\n')
    assert execute(tmp_path).returncode == 0


@pytest.mark.skipif(not (host().is_x86 and shutil.which("qemu-x86_64")), reason="needs qemu-user on x86")
@pytest.mark.parametrize(("features", "lacking", "enough"), [([], "core2duo", "Nehalem"), (["avx2"], "Nehalem", "max")])
def test_an_older_x86_processor_is_refused(tmp_path, features, lacking, enough):
    model, shapes = classifier(("n", 3, "h", "w")), {"image": (1, 3, 8, 8)}
    exported = stretto.export(model, tmp_path, target="x86_64-linux-gnu", features=features, shapes=shapes)
    expected = stretto.load(model).run(FEED)
    assert_close(outputs_from_c(exported, FEED, expected), expected)
    for processor, result in ((lacking, Result.WRONG_PROCESSOR), (enough, Result.OK)):
        command = ["qemu-x86_64", "-cpu", processor, "./main"]
        done = subprocess.run(command, cwd=tmp_path, input=FEED["image"].tobytes(), capture_output=True)
        assert done.returncode == result


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (classifier(), {"routines": ["cpu/naive@0"]}, r"layer 'conv' \(Conv\) runs in Python"),
        (build([node("NonZero", "x", "y")], {"x": (FLOAT, [3])}, {"y": (7, [1, None])}), {}, "'y' .NonZero."),
        (classifier(("n", 3, "h", "w")), {}, r"leaves dimension 2 \('h'\) open"),
        (classifier(), {"shapes": {"image": (1, 3, 9, 9)}}, "the model expects"),
        (classifier(), {"name": "a b"}, "name must be"),
        (classifier(), {"features": ["dotprod"]}, "name one"),
        (classifier(), {"target": "aarch64-linux-gnu", "isa": "avx2"}, "name its features"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(tmp_path, model, keywords, message):
    with pytest.raises(stretto.StrettoError, match=message):
        stretto.export(model, tmp_path / "out", **keywords)
    assert not [*tmp_path.iterdir()]


def test_a_failed_write_leaves_the_old_files(tmp_path):
    (tmp_path / "model.h").write_text("old")
    (tmp_path / "model.weights").mkdir()
    with pytest.raises(stretto.StrettoError, match=r"cannot write .*model\.weights"):
        stretto.export(chain(1), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.h", "model.weights"]
    assert (tmp_path / "model.h").read_text() == "old"


def test_nets_are_exported_for_photos_of_one_size(tmp_path):
    nets = {"preprocess": [{"type": "resize"}, {"type": "normalize"}], "postprocess": [{"type": "softmax"}]}
    graph, feed = stretto.read(classifier(), **nets), {"photo": np.arange(720).astype(np.uint8).reshape(1, 12, 20, 3)}
    exported, expected = stretto.export(graph, tmp_path, samples=feed), stretto.load(graph).run(feed)
    assert_close(outputs_from_c(exported, feed, expected), expected)

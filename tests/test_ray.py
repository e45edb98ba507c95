"""The Ray Data example, on an instance of its own that reaches nothing beyond loopback."""

import ipaddress
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from small_models import classifier, normal, save

import stretto

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_batch.py"
# The second is named for other systems, but it is what makes Ray use the loopback address on Linux too.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def ray(tmp_path, monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    ray = pytest.importorskip("ray")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined to loopback"
    # Without this file Ray asks the clouds' metadata services where it runs, even with its usage reporting off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as scratch:  # Paths of sockets must be short.
        context = ray.init(
            "local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=scratch
        )
        monkeypatch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
        yield ray
        ray.shutdown()


def listening_addresses():
    """Of this process and all that it has started."""
    import psutil  # Ray brings it along.

    processes = [psutil.Process(os.getpid()), *psutil.Process().children(recursive=True)]
    own = {process.pid for process in processes}
    found = [
        ipaddress.ip_address(c.laddr.ip) for c in psutil.net_connections() if c.pid in own and c.status == "LISTEN"
    ]
    return {getattr(address, "ipv4_mapped", None) or address for address in found}


def test_the_example_gives_the_tuned_models_results(ray, tmp_path):
    images = normal(21, 3, 8, 8)
    model = stretto.tune(save(classifier(("batch", 3, 8, 8)), tmp_path / "net.onnx"), {"image": images[:4]}, threads=1)
    model.save(tmp_path / "tuned.onnx")
    rows = ray.data.from_items([{"number": number, "image": image} for number, image in enumerate(images)])
    rows.repartition(2).write_parquet(str(tmp_path / "inputs"))
    command = [sys.executable, EXAMPLE, "tuned.onnx", "inputs", "outputs", "--workers", "2", "--batch-size", "4"]
    subprocess.run(command, cwd=tmp_path, check=True)
    results = sorted(ray.data.read_parquet(str(tmp_path / "outputs")).take_all(), key=lambda row: row["number"])
    expected = model.run({"image": images})["scores"]
    np.testing.assert_allclose([row["scores"] for row in results], expected, rtol=1e-5, atol=1e-5)
    addresses = listening_addresses()
    assert addresses and all(address.is_loopback for address in addresses)

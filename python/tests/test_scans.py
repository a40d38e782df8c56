"""The functions on scans give what the wheel's commands do."""

import numpy as np
import pytest
from numpy.lib.recfunctions import unstructured_to_structured

import leanburn
from support import ROOT, command

AERIAL = ROOT / "data/aerial.ply"
SMALL_PPF = "--set model.hidden=32 --set model.codeword=64 --set model.grid=4 --set data.points=64 --set data.radius=0.6 --set data.voxel=0.05"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    command(f"train --config pointcloud.toml {SMALL_PPF} --set train.steps=3 --set train.out=ppf", folder)
    command("train --config lidar.toml --set model.widths=8 --set model.resolutions=4 --set train.steps=30 --set train.out=pvcnn", folder)
    return folder


def hills():
    ground = np.random.default_rng(0).uniform(-3, 3, (20_000, 2))
    tops = np.random.default_rng(1).uniform(-3, 3, (40, 1, 2))
    return np.c_[ground, (np.linspace(0.1, 0.6, 40)[:, None] * np.exp(-6 * ((ground - tops) ** 2).sum(2))).sum(0) - 3]


def test_read_scan_gives_what_the_file_has(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,intensity,class\n500000.25,2,3,7,2\nnan,0,0,0,0\n4,5,6,9,6\n")
    scan = leanburn.read_scan(tmp_path / "a.csv")
    assert scan.points.tolist() == [[500000.25, 2, 3], [4, 5, 6]] and scan.points.flags.writeable
    assert (scan.intensity.tolist(), scan.classes.tolist(), scan.normals, scan.returns) == ([7, 9], [2, 6], None, None)


def test_describe_gives_the_commands_result_for_a_path_and_an_array(runs):
    np.save(runs / "hills.npy", hills())
    command("leanburn describe ppf hills.npy --keypoints 50 --out described", runs)
    expected = np.load(runs / "described/hills.npz")
    for scan in (runs / "hills.npy", leanburn.read_scan(runs / "hills.npy"), hills()):
        found = leanburn.describe(scan, model=runs / "ppf", keypoints=50)
        assert np.array_equal(found.keypoints, expected["keypoints"]) and np.array_equal(found.descriptors, expected["descriptors"])


def test_register_finds_a_known_motion(runs):
    turn = np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]])
    found = leanburn.register(hills(), hills() @ turn.T + [0.3, -0.2, 0.1], model=runs / "ppf", settings={"data.sensor": [0, 0, 50]})
    np.testing.assert_allclose(found.transform, np.r_[np.c_[turn, [0.3, -0.2, 0.1]], [[0, 0, 0, 1]]], atol=0.01)
    assert found.overlap > 0.9


def test_segment_gives_the_commands_classes_for_a_path_and_for_records(runs):
    command(f"leanburn segment pvcnn {AERIAL} --out labelled.ply", runs)
    expected, scan = leanburn.read_scan(runs / "labelled.ply").classes, leanburn.read_scan(AERIAL)
    assert len(set(expected)) > 1 and np.array_equal(leanburn.segment(scan, model=runs / "pvcnn"), expected)
    records = unstructured_to_structured(scan.points, names=["x", "y", "z"])
    assert np.array_equal(leanburn.segment(records, model=runs / "pvcnn"), expected)
    records["x"][3] = np.nan
    with pytest.raises(ValueError, match="scan: 1 of its points"), pytest.warns(UserWarning):
        leanburn.segment(records, model=runs / "pvcnn")


def test_errors_have_fitting_classes(runs, tmp_path):
    (tmp_path / "cut.ply").write_bytes(AERIAL.read_bytes()[:1000])
    for call, error, message in [
        (lambda: leanburn.read_scan(tmp_path / "none.ply"), FileNotFoundError, "none.ply"),
        (lambda: leanburn.read_scan(tmp_path / "cut.ply"), ValueError, "cut.ply"),
        (lambda: leanburn.segment(AERIAL, model=None), TypeError, "model"),
        (lambda: leanburn.segment(AERIAL, model=runs / "ppf"), ValueError, "needs a pvcnn"),
        (lambda: leanburn.describe(np.zeros((5, 2)), model=runs / "ppf"), ValueError, "^scan: "),
        (lambda: leanburn.describe(np.full((9, 3), np.nan), model=runs / "ppf"), ValueError, "^scan: "),
        (lambda: leanburn.describe(hills(), model=runs / "ppf", settings={"memory.budget": 1000}), leanburn.BudgetError, "smallest"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_describe_register_and_segment_need_no_model():
    source, target = (ROOT / f"data/lidar-{name}.ply" for name in ("source", "target"))
    assert leanburn.describe(source, keypoints=10).descriptors.shape == (10, 192)
    np.testing.assert_allclose(leanburn.register(source, target).transform[:3, 3], [0.489, 0.121, -0.025], atol=0.1)
    scan = leanburn.read_scan(AERIAL)
    found = leanburn.segment(scan)
    # The sample's own labels are ground, vegetation and roof.
    for label, classes in enumerate([[2], [3, 4, 5], [6]]):
        assert np.isin(found[scan.classes == label], classes).mean() > 0.8

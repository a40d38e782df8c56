"""Reading scans, and describing, aligning and classifying them with a trained model. None of it needs PyTorch."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._arrays import default_threads, is_tensor, lendable, whole_number

FilePath: TypeAlias = str | PathLike[str]
# The built-in models that are used unless another is given.
DESCRIPTORS = "ppf-descriptors"
CLASSIFIER = "pvcnn-aerial"
# The names that an array's columns have, by how many there are.
COLUMNS = {3: ["x", "y", "z"], 4: ["x", "y", "z", "intensity"], 6: ["x", "y", "z", "nx", "ny", "nz"]}


@dataclass(frozen=True, eq=False)
class Scan:
    """The points of a file, as it stores them. An attribute that the file lacks is None.

    Points without finite coordinates, and those that LAS marks as withheld, are left out. As an argument of
    `describe`, `register` or `segment`, a scan stands for its file. Pass its `points` if you have changed them.
    """

    path: Path
    points: NDArray[np.float64]
    normals: NDArray[np.float32] | None
    intensity: NDArray[np.float32] | None
    # `[points, 2]`: which return of its pulse a point is, and of how many.
    returns: NDArray[np.uint8] | None
    classes: NDArray[np.int32] | None
    # Of x and y, if the file states its units.
    metres_per_unit: float | None


@dataclass(frozen=True, eq=False)
class Description:
    """`keypoints` are `[count, 3]` in the scan's coordinates, and `descriptors` has a row of unit length for each."""

    keypoints: NDArray[np.float64]
    descriptors: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Registration:
    """`transform` is the 4x4 matrix from the source's coordinates to the target's. The rest is as in `leanburn register --json`."""

    transform: NDArray[np.float64]
    matches: int
    inliers: int
    overlap: float
    rmse: float
    crispness: float
    grip: float
    radius: float
    scale: float | None


# A path, a scan that was read from one, `[points, 3]`, `[points, 4]` with intensities, `[points, 6]` with normals, or
# records with fields such as `x`, `y`, `z`, `intensity` and `return_number`.
ScanLike: TypeAlias = FilePath | Scan | ArrayLike


def read_scan(path: FilePath) -> Scan:
    """Read a PLY, PCD, LAS, LAZ, E57, PTX, XYZ, TXT, CSV, PTS, NPY, KITTI, OFF or OBJ file."""
    if not isinstance(path, str | PathLike):
        raise TypeError(f"path: expected the path of a scan, found {type(path).__name__}")
    (points, normals, intensity, returns, classes), unit = _native.read_scan(path, 1)
    return Scan(Path(path).absolute(), points, normals, intensity, returns, classes, unit)


def _records(name: str, scan: Any) -> NDArray[Any]:
    if isinstance(scan, np.ndarray) and scan.dtype.names:
        return scan
    _, array = lendable(name, scan if is_tensor(scan) else np.asarray(scan))
    if array.ndim != 2 or array.shape[1] not in COLUMNS or not len(array):
        raise ValueError(f"{name}: expected a path, or points of [points, 3, 4 or 6], found the shape {list(array.shape)}")
    return unstructured_to_structured(array, names=COLUMNS[array.shape[1]])


@contextmanager
def _task(model: FilePath, scans: dict[str, ScanLike], settings: Mapping[str, Any] | None) -> Iterator[tuple[FilePath, list[FilePath], list[str], int]]:
    """The library streams scans from files, so an array is written to one for the time of the call."""
    if not isinstance(model, str | PathLike):
        raise TypeError(f"model: expected the path of a run folder or a weights file, found {type(model).__name__}")
    assignments = [f"{key}={value if isinstance(value, str) else json.dumps(value, default=fspath)}" for key, value in (settings or {}).items()]
    with tempfile.TemporaryDirectory() as folder:
        paths: list[FilePath] = []
        for name, scan in scans.items():
            if isinstance(scan, Scan | str | PathLike):
                paths.append(scan.path if isinstance(scan, Scan) else scan)
            else:
                paths.append(Path(folder, f"{name}.npy"))
                np.save(paths[-1], _records(name, scan), allow_pickle=False)
        try:
            yield model, paths, assignments, default_threads()
        except (ValueError, RuntimeError) as error:
            for name in scans:
                error.args = (error.args[0].replace(str(Path(folder, f"{name}.npy")), name), *error.args[1:])
            raise


def describe(scan: ScanLike, *, model: FilePath = DESCRIPTORS, keypoints: int = 2048, settings: Mapping[str, Any] | None = None) -> Description:
    """Draw keypoints from a scan, and give each a descriptor.

    `model` is a run folder or a weights file of a `ppf-foldnet`, or a built-in model's name. `settings` are keys of a
    config, such as `{"data.radius": 0.3}`.
    """
    with _task(model, {"scan": scan}, settings) as task:
        return Description(*_native.describe(task, whole_number("keypoints", keypoints, 1)))


def register(
    source: ScanLike, target: ScanLike, *, model: FilePath = DESCRIPTORS, keypoints: int = 2048, settings: Mapping[str, Any] | None = None
) -> Registration:
    """Find the rigid motion that puts `source` on `target`. The other arguments are those of `describe`.

    Raises:
        RuntimeError: If no alignment is to be believed. It says what to check.
    """
    with _task(model, {"source": source, "target": target}, settings) as task:
        report = json.loads(_native.register(task, whole_number("keypoints", keypoints, 1)))
    report["transform"] = np.array(report["transform"])
    return Registration(**{field.name: report.get(field.name) for field in fields(Registration)})


def segment(scan: ScanLike, *, model: FilePath = CLASSIFIER, relabel_all: bool = False, settings: Mapping[str, Any] | None = None) -> NDArray[np.int32]:
    """A class for each point of an array, or for each that `read_scan` gives of a file.

    `model` is a run folder or a weights file of a `pvcnn`, or a built-in model's name. Points that LAS calls noise keep
    their class. The built-in model also leaves classes above 6 alone, such as water and bridges, unless `relabel_all` is set.
    """
    with _task(model, {"scan": scan}, settings) as task:
        classes = _native.segment(task, bool(relabel_all))
    if not isinstance(scan, Scan | str | PathLike) and (missing := _records("scan", scan).size - len(classes)):
        raise ValueError(f"scan: {missing} of its points have no finite coordinates; leave them out")
    return classes

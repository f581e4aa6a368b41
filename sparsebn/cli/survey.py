"""The command's tiles, read one at a time and made alike."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import sparsebn as sb
from sparsebn.cli import report, units
from sparsebn.cli.paths import SIMULATED
from sparsebn.clouds.suffixes import TEXT

_MAY_LACK_NAMES = (".bin", ".npy", *TEXT)


class Tile:
    def __init__(self, path: Path, cloud: sb.PointCloud, timed: report.Stopwatch) -> None:
        self.path, self.original, self._timed = path, cloud, timed
        self._voxels: sb.SparseCOO | None = None

    def points(self, feature_units: dict[str, str]) -> sb.PointCloud:
        """The cloud, with the features that it has under other names."""
        cloud = self.original
        found = units.stand_ins(cloud, feature_units).items()
        return cloud.with_fields(
            **{
                feature: cloud[name] if factor == 1 else cloud[name] * factor
                for feature, (name, factor) in found
            }
        )

    def voxels(self, feature_units: dict[str, str], size: tuple[float, ...] | None) -> sb.SparseCOO:
        if self._voxels is None or self._voxels.channel_names != tuple(feature_units):
            with self._timed("voxelize"):
                self._voxels = self.points(feature_units).voxelize(size, list(feature_units))
        return self._voxels


class Survey:
    def __init__(self, paths: list[Path], options: Namespace, timed: report.Stopwatch) -> None:
        self.paths, self._options, self._timed = paths, options, timed
        self.largest = max(paths, key=lambda path: path.stat().st_size if path.exists() else 0)
        self._last: Tile | None = None
        # Where some tiles may lack names, --columns is for those and not for the others.
        self._names_all = not any(path.suffix.lower() in _MAY_LACK_NAMES for path in paths)

    def load(self, path: Path) -> Tile:
        if self._last is None or self._last.path != path:
            self._last = None
            with self._timed("read"):
                self._last = Tile(path, self._read(path), self._timed)
        return self._last

    def each(self, title: str, work: Callable[[Tile], None]) -> None:
        """Work on the tiles in turn. After the last, an error names all that failed."""
        failures = []
        for path in report.with_progress(self.paths, title):
            try:
                work(self.load(path))
            except (ValueError, TypeError, OSError) as error:
                failures.append(str(error) if str(path) in str(error) else f"{path}: {error}")
        if failures:
            total = [f"{len(failures)} of {len(self.paths)} tiles failed:"] * (len(self.paths) > 1)
            raise ValueError("\n  ".join(total + failures))

    def _read(self, path: Path) -> sb.PointCloud:
        if path is SIMULATED:
            return sb.simulate_scan()
        suffix, options = path.suffix.lower(), self._options
        columns = options.columns if self._names_all or suffix in _MAY_LACK_NAMES else None
        return sb.read_points(path, columns, dtype=options.raw_dtype if suffix == ".bin" else None)

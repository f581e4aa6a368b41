"""The command's two passes, holding one tile at a time: statistics, then outputs."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import sparsebn as sb
from sparsebn.cli import paths, report
from sparsebn.dtypes import dtype_name, numpy_dtype
from sparsebn.extras import require

SIMULATED = Path("simulated LiDAR scan")


class Survey:
    """The tiles, voxelized alike. The largest file settles whatever the options leave open."""

    def __init__(self, tiles: list[Path], options: Namespace, timed: report.Stopwatch) -> None:
        self.tiles, self._columns, self._timed = tiles, options.columns, timed
        self._voxel_size, self._features = options.voxel_size, options.features
        self.points: dict[Path, tuple[int, int]] = {}
        self.largest = SIMULATED
        if tiles != [SIMULATED]:
            self.largest = max(tiles, key=lambda tile: tile.stat().st_size)
        self._last: tuple[Path, sb.SparseCOO] | None = None

    def adopt(self, example: sb.SparseCOO) -> None:
        """Voxelize every tile as this one was."""
        assert example.grid is not None
        self._voxel_size, self._features = example.grid.voxel_size, example.channel_names

    def load(self, tile: Path) -> sb.SparseCOO:
        if self._last is not None and self._last[0] == tile:
            return self._last[1]
        self._last = None
        with self._timed("read"):
            simulated = tile is SIMULATED
            cloud = sb.simulate_scan() if simulated else sb.read_points(tile, columns=self._columns)
        with self._timed("voxelize"):
            try:
                x = cloud.voxelize(self._voxel_size, self._features)
            except ValueError as error:
                raise ValueError(f"{tile}: {error}") from error
        self.points[tile], self._last = (len(cloud), cloud.dropped), (tile, x)
        return x

    def each(self, title: str) -> Iterator[tuple[Path, sb.SparseCOO]]:
        """The tiles that can be read. After the last, an error names any that cannot."""
        failures = []
        for tile in report.with_progress(self.tiles, title):
            try:
                x = self.load(tile)
            except (ValueError, OSError) as error:
                failures.append(str(error))
            else:
                yield tile, x
        if failures:
            raise ValueError(
                "\n  ".join([f"{len(failures)} of {len(self.tiles)} tiles failed:", *failures])
            )


def run(options: Namespace) -> None:
    tiles = paths.find_tiles(options.inputs) or [SIMULATED]
    batch_file, outputs = _plan_outputs(tiles, options)
    timed = report.Stopwatch()
    survey = Survey(tiles, options, timed)
    template, layer = _saved_statistics(options) if options.stats else _fit(survey)
    survey.adopt(template)
    if options.save_stats:
        sb.save(options.save_stats, template, layer)

    dtype = numpy_dtype(options.dtype or template.dtype)
    before = after = sb.Moments.of(template)
    batch = []
    for tile, x in survey.each("normalizing"):
        with timed("normalize"):
            y = layer(x, out=np.empty(x.values.shape, dtype))
        before, after = before + sb.Moments.of(x), after + sb.Moments.of(y)
        if not np.isfinite(after.variance).all():
            raise ValueError(f"{tile} lies so far from the statistics that it overflows {dtype}")
        if options.plot and tile == survey.largest:
            report.save_plot(options.plot, tile.name, x, y)
        if batch_file:
            batch.append(y)
        elif outputs:
            with timed("save"):
                outputs[tile].parent.mkdir(parents=True, exist_ok=True)
                sb.save(outputs[tile], y, layer)
    if batch_file:
        with timed("save"):
            sb.save(batch_file, sb.stack(batch), layer)

    _print_totals(survey, template, before.count)
    report.print_channels(template.channel_names or (), before, after)
    print(f"\nfeatures {template.dtype}, statistics {layer.dtype}, result {dtype_name(dtype)}")
    print(timed)
    if options.output:
        print(f"saved {options.output}")


def _plan_outputs(tiles: list[Path], options: Namespace) -> tuple[Path | None, dict[Path, Path]]:
    """The one file for a batch, or each tile's own. All that can fail early does so here."""
    batch_file, outputs = None, {}
    if options.output and options.output.suffix.lower() == ".npz":
        batch_file = options.output
    elif options.output:
        if options.output.is_file():
            raise ValueError(f"{options.output} must end in .npz, or be a folder")
        named = paths.name_outputs(tiles, options.output, options.overwrite)
        outputs = dict(zip(tiles, named, strict=True))
    if options.plot:
        require("matplotlib", "plot")
    files = [path for path in (batch_file, options.save_stats, options.plot) if path]
    if homeless := [path for path in files if not path.parent.is_dir()]:
        raise ValueError(f"the folder for {homeless[0]} does not exist")
    paths.check_distinct([*tiles, *filter(None, [options.stats])], [*files, *outputs.values()])
    return batch_file, outputs


def _fit(survey: Survey) -> tuple[sb.SparseCOO, sb.BatchNorm]:
    """A tile without rows, which records how they are all voxelized, and their statistics."""
    template = _without_rows(survey.load(survey.largest))
    survey.adopt(template)
    return template, sb.BatchNorm(template.shape[-1]).fit(x for _, x in survey.each("statistics"))


def _saved_statistics(options: Namespace) -> tuple[sb.SparseCOO, sb.BatchNorm]:
    saved, layer = sb.load(options.stats), sb.load_layer(options.stats)
    if not isinstance(saved, sb.SparseCOO) or saved.grid is None or saved.channel_names is None:
        raise ValueError(f"{options.stats} does not say which features and voxel size it is for")
    names, size = list(saved.channel_names), saved.grid.voxel_size[0]
    if options.features not in (None, names) or options.voxel_size not in (None, size):
        raise ValueError(f"{options.stats} is for the features {names} and voxels of {size:g}")
    return _without_rows(saved), layer.eval()


def _without_rows(x: sb.SparseCOO) -> sb.SparseCOO:
    indices, values = x.indices[:, :0].copy(), x.values[:0].copy()
    return sb.SparseCOO(indices, values, grid=x.grid, channel_names=x.channel_names)


def _print_totals(survey: Survey, template: sb.SparseCOO, voxels: int) -> None:
    assert template.grid is not None
    points, dropped = map(sum, zip(*survey.points.values(), strict=True))
    source = survey.tiles[0] if len(survey.tiles) == 1 else f"{len(survey.tiles)} tiles"
    unplaced = f" ({dropped:,} more have no position)" if dropped else ""
    size = template.grid.voxel_size[0]
    print(f"{source}: {points:,} points{unplaced}, {voxels:,} voxels of {size:g}")

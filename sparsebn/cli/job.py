"""The command's second pass: it normalizes and writes one tile at a time, and then reports."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import sparsebn as sb
from sparsebn.cli import recipe, report
from sparsebn.cli.paths import Outputs
from sparsebn.cli.survey import Survey, Tile

NEW_FIELD = "{}_normalized"


def run(paths: list[Path], outputs: Outputs, options: Namespace) -> None:
    job = _Job(paths, outputs, options)
    job.write_outputs()
    job.report()


def _spelled(size: tuple[float, ...]) -> str:
    return " by ".join(f"{side:g}" for side in (size if len(set(size)) > 1 else size[:1]))


class _Job:
    def __init__(self, paths: list[Path], outputs: Outputs, options: Namespace) -> None:
        self.outputs, self.options, self.timed = outputs, options, report.Stopwatch()
        self.survey = survey = Survey(paths, options, self.timed)
        if options.stats:
            self.recipe = recipe.saved(options)
        else:
            self.recipe = recipe.fitted(survey, options, outputs.are_points)
        written = "points" if outputs.are_points else "voxels"
        self.kind = written if options.output else self.recipe.over
        if self.kind == "voxels" and self.recipe.voxel_size is None:
            self.recipe.voxel_size = survey.load(survey.largest).original.default_voxel_size()
        self.dtype = options.dtype or (self.recipe.dtype if self.kind == "voxels" else "float32")

        self.features = list(self.recipe.units)
        self.before, self.after = sb.Scaler(self.features), sb.Scaler(self.features)
        self.counts: Counter[str] = Counter()
        self.batch: list[sb.SparseCOO] = []
        self.figure: Any = None

    def write_outputs(self) -> None:
        options, paths, scaler = self.options, self.survey.paths, self.recipe.scaler
        if options.save_stats:
            self.recipe.save(options.save_stats, paths, options.overwrite)
        scaler.set_params(dtype=self.dtype)
        self.survey.each("normalizing", self._normalize)
        if not self.counts["points"]:
            raise ValueError("there are no points to normalize")
        if self.outputs.batch:
            with self.timed("save"):
                batch = sb.stack(self.batch) if len(self.batch) > 1 else self.batch[0]
                self.recipe.save(self.outputs.batch, paths, options.overwrite, batch)
        if options.plot:
            report.save_figure(self.figure, options.plot, options.overwrite)

    def report(self) -> None:
        paths, counts, size = self.survey.paths, self.counts, self.recipe.voxel_size
        source = paths[0] if len(paths) == 1 else f"{len(paths)} tiles"
        totals = f"{source}: {counts['points']:,} points"
        if counts["dropped"]:
            totals += f" ({counts['dropped']:,} more are withheld or have no position)"
        voxels = f"voxels of {_spelled(size)}" if size else "voxels"
        if self.kind == "voxels":
            totals += f", {counts['voxels']:,} {voxels}"
        report.say(totals)
        over = "points" if self.recipe.over == "points" else voxels
        origin = f", from {self.options.stats}" if self.options.stats else ""
        applied = f", applied to {self.kind}" if self.kind != self.recipe.over else ""
        report.say(f"statistics over {over}{origin}{applied}")
        report.print_left_out(self.recipe.left_out)
        report.print_channels(self.before, self.after)
        report.say(f"\nfeatures {self.recipe.dtype}, statistics float64, result {self.dtype}")
        report.say(str(self.timed))
        if self.options.output:
            fields = f", with fields such as {NEW_FIELD.format(self.features[0])}"
            report.say(f"saved {self.options.output}{fields * self.outputs.are_points}")

    def _normalize(self, tile: Tile) -> None:
        if self.options.stats:
            recipe.check_scales(tile, self.recipe, self.options)
        x = self.recipe.rows_of(tile, self.kind)
        with self.timed("normalize"):
            y = self.recipe.scaler.transform(x)
            self.before.partial_fit(x)
            self.after.partial_fit(y)
        self.counts.update(points=len(tile.original), dropped=tile.original.dropped)
        if isinstance(y, sb.SparseCOO):
            self.counts.update(voxels=y.nnz)
            self.batch += [y] if self.outputs.batch else []
        if path := self.outputs.tiles.get(tile.path):
            with self.timed("save"):
                self._write(tile, y, path)
        if self.options.plot and tile.path == self.survey.largest:
            self.figure = report.draw(tile.path.name, x, y, self.features)

    def _write(self, tile: Tile, y: sb.PointCloud | sb.SparseCOO, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(y, sb.SparseCOO):
            self.recipe.save(path, [tile.path], self.options.overwrite, y)
            return
        fields = {NEW_FIELD.format(name): y[name] for name in self.features}
        if taken := [name for name in fields if name in tile.original]:
            raise ValueError(f"it has {taken} already, which would be lost: pass other --features")
        sb.write_points(path, tile.original.with_fields(**fields), self.options.overwrite)

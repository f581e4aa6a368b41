"""How every tile is normalized: found by a first pass over them, or taken from an earlier run."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import sparsebn as sb
from sparsebn.cli import units
from sparsebn.cli.survey import Survey, Tile
from sparsebn.clouds import crs
from sparsebn.clouds.fields import reason_left_out
from sparsebn.clouds.voxels import feature_dtype
from sparsebn.scaler import as_layer
from sparsebn.storage.archive import Section, opened, write
from sparsebn.storage.sections import sections_of, unpack

_NOT_IN_ALL = "not in every tile"
_SAVED = "over", "voxel_size", "units", "dtype", "crs"


@dataclass
class Recipe:
    over: str
    """What the statistics count: "points" or "voxels"."""
    voxel_size: tuple[float, ...] | None
    units: dict[str, str]
    """The features, each with its unit if that is known."""
    dtype: str
    """That of the features of the largest tile."""
    scaler: sb.Scaler = field(default_factory=sb.Scaler)
    left_out: dict[str, str] = field(default_factory=dict)
    crs: str | None = None
    """That of the first tile that has one."""

    def rows_of(self, tile: Tile, kind: str) -> sb.PointCloud | sb.SparseCOO:
        self._check_crs(tile.original, kind)
        if kind == "points":
            return tile.points(self.units)
        return tile.voxels(self.units, self.voxel_size)

    def _check_crs(self, cloud: sb.PointCloud, kind: str) -> None:
        self.crs = self.crs or cloud.crs
        if not (self.crs and cloud.crs and len(cloud)) or cloud.crs == self.crs:
            return
        unlike = crs.differences(cloud.crs, self.crs, *cloud.xyz[len(cloud) // 2, :2])
        if "units" in unlike and (kind == "voxels" or self.units.keys() & {"x", "y", "z"}):
            remedy = "whose units differ: reproject it"
        elif "place" in unlike and self.units.keys() & {"x", "y"}:
            remedy = "where x and y differ: reproject it, or leave them out of --features"
        else:
            return
        raise ValueError(
            f"its CRS is {crs.name_of(cloud.crs)}, but the statistics are in "
            f"{crs.name_of(self.crs)}, {remedy}"
        )

    def save(self, path: Path, sources: list[Path], overwrite: bool, *voxels: sb.SparseCOO) -> None:
        """With the layer that does the same, for `load_layer`."""
        settings = {name: getattr(self, name) for name in _SAVED}
        own = Section(settings, {"sources": np.array([str(source) for source in sources])})
        sections = sections_of(*voxels, self.scaler, as_layer(self.scaler))
        write(path, sections | {"command": own}, overwrite)


def fitted(survey: Survey, options: Namespace, writes_points: bool) -> Recipe:
    """The largest tile settles whatever the options leave open, but for fields that others lack."""
    over = options.over or ("points" if writes_points and not options.voxel_size else "voxels")
    recipe = _modelled_on(survey.load(survey.largest).original, options, over)
    while unfit := _first_pass(survey, recipe, options):
        recipe.units = {name: unit for name, unit in recipe.units.items() if name not in unfit}
        recipe.left_out |= unfit
    if not hasattr(recipe.scaler, "mean_"):
        raise ValueError("there are no points to take statistics of")
    return recipe


def saved(options: Namespace) -> Recipe:
    with opened(options.stats) as archive:
        if "command" in archive.header:
            recipe = Recipe(**archive.header["command"], scaler=unpack(archive, "scaler"))
            recipe.voxel_size = recipe.voxel_size and tuple(recipe.voxel_size)
        elif "scaler" in archive.header:
            recipe = _from_scaler(unpack(archive, "scaler"), options.over or "points")
        else:
            recipe = _from_layer(unpack(archive, "layer"), unpack(archive, "cloud"))
    recipe.voxel_size = recipe.voxel_size or options.voxel_size
    features = list(recipe.units)
    asked = options.features or features, options.over or recipe.over
    if asked != (features, recipe.over) or options.voxel_size not in (None, recipe.voxel_size):
        size = f", with voxels of {recipe.voxel_size}" if recipe.voxel_size else ""
        raise ValueError(f"{options.stats} is for the features {features} over {recipe.over}{size}")
    return recipe


def check_scales(tile: Tile, recipe: Recipe, options: Namespace) -> None:
    """Refuse a tile whose colours are on another scale than those of saved statistics."""
    scaler, source = recipe.scaler, str(options.stats)
    for name, level in _levels(tile, recipe, options).items():
        place = scaler.features_.index(name)
        theirs = units.Level(source, scaler.mean_[place], scaler.data_max_[place])
        if level.peak and theirs.peak > 0 and (conflict := units.conflict_among([level, theirs])):
            overrule = "" if units.is_colour(name) else ", or confirm the features with --features"
            raise ValueError(f"{name} is {conflict}. Convert it{overrule}")


def _modelled_on(cloud: sb.PointCloud, options: Namespace, over: str) -> Recipe:
    left_out = {} if options.features else cloud.left_out()
    features = options.features or [name for name in cloud.fields if name not in left_out]
    if unknown := [name for name in features if name not in cloud]:
        raise ValueError(f"--features has {unknown}, but must be among {list(cloud.fields)}")
    size = options.voxel_size or (cloud.default_voxel_size() if over == "voxels" else None)
    feature_units = {name: units.unit_of(name, cloud[name]) for name in features}
    dtype = np.result_type(np.float32, *(feature_dtype(cloud[name]) for name in features))
    return Recipe(over, size, feature_units, dtype.name, left_out=left_out)


def _first_pass(survey: Survey, recipe: Recipe, options: Namespace) -> dict[str, str]:
    """Fit the scaler, or else say which default features must be left out, and why."""
    recipe.scaler = sb.Scaler(list(recipe.units))
    unfit: dict[str, str] = {}
    levels, blank = defaultdict(list), {}

    def learn(tile: Tile) -> None:
        found = units.stand_ins(cloud := tile.original, recipe.units)
        absent = [name for name in recipe.units if name not in cloud and name not in found]
        if absent and options.features:
            raise ValueError(f"it lacks {absent} of --features, and has {list(cloud.fields)}")
        if not options.features:
            known = {*recipe.units, *recipe.left_out, *(name for name, _ in found.values())}
            for name in (name for name in cloud.fields if name not in known):
                recipe.left_out[name] = reason_left_out(name, cloud[name]) or _NOT_IN_ALL
        if len(survey.paths) > 1:
            for name, level in _levels(tile, recipe, options).items():
                if level.peak:
                    levels[name].append(level)
                elif not options.features:  # LAS has room for it, measured or not.
                    blank[name] = f"all zero in {tile.path}"
        unfit.update({name: f"not in {tile.path}" for name in absent if name not in unfit})
        if not unfit:
            recipe.scaler.partial_fit(recipe.rows_of(tile, recipe.over))

    survey.each("statistics", learn)
    for name in levels:
        if name in blank:
            unfit.setdefault(name, blank[name])
        if name in unfit or not (conflict := units.conflict_among(levels[name])):
            continue
        if units.is_colour(name):
            raise ValueError(f"{name} is {conflict}. Convert one, or pass --features without it")
        unfit[name] = conflict
    return unfit


def _levels(tile: Tile, recipe: Recipe, options: Namespace) -> dict[str, units.Level]:
    cloud, asked_for = tile.points(recipe.units), bool(options.features)
    names = [
        name for name in recipe.units if name in cloud and units.has_full_scale(name, asked_for)
    ]
    return {name: level for name in names if (level := units.level_of(str(tile.path), cloud[name]))}


def _from_scaler(scaler: sb.Scaler, over: str) -> Recipe:
    """One that a program has saved."""
    names = [name for name in scaler.features_ if isinstance(name, str)]
    if scaler.groups_ is not None or len(names) < len(scaler.features_):
        raise ValueError("--stats needs a scaler of named features, without groups")
    return Recipe(over, None, dict.fromkeys(names, ""), "float32", scaler)


def _from_layer(layer: sb.BatchNorm, voxels: sb.SparseCOO) -> Recipe:
    """Version 0.1's files. Their epsilon stays, so that new tiles match those of that run."""
    if voxels.grid is None or voxels.channel_names is None:
        raise ValueError("it does not say which features and voxel size it is for")
    state = layer.state_dict()
    if layer.activation or np.any(state.get("weight", 1) != 1) or np.any(state.get("bias", 0)):
        raise ValueError("--stats needs statistics alone, but its layer has learnt or activates")
    names, mean = voxels.channel_names, state["_mean"].astype(np.float64)
    scaler = sb.Scaler(list(names)).fit(sb.SparseCOO([[0]], mean[None], channel_names=names))
    deviation = np.sqrt(state["_variance"].astype(np.float64) + layer.epsilon)
    scaler.scale_ = np.where(deviation > 0, deviation, 1.0)
    size, dtype = voxels.grid.voxel_size, voxels.dtype.name
    return Recipe("voxels", size, dict.fromkeys(names, ""), dtype, scaler)

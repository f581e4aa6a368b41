"""Simulated LiDAR scans, for trying things out without a file."""

import numpy as np

from sparsebn.clouds.cloud import PointCloud

_BEAMS, _FIRINGS = 64, 2000
_SENSOR_HEIGHT, _MAX_RANGE = 1.8, 80.0

_TILE_POINTS, _TILE_SIDE, _TILE_CORNER = 120_000, 200.0, (512_000, 5_403_000, 310)
_UTM_32N = (
    'PROJCS["WGS 84 / UTM zone 32N",GEOGCS["WGS 84",DATUM["WGS_1984",'
    'SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433]],PROJECTION["Transverse_Mercator"],'
    'PARAMETER["latitude_of_origin",0],PARAMETER["central_meridian",9],'
    'PARAMETER["scale_factor",0.9996],PARAMETER["false_easting",500000],'
    'PARAMETER["false_northing",0],UNIT["metre",1],AUTHORITY["EPSG","32632"]]'
)
# The classes of the LAS specification, and each one's usual intensity, red, green and blue.
_GROUND, _SHRUB, _TREE, _BUILDING = 2, 3, 5, 6
_LOOKS = {
    _GROUND: (900, 150, 145, 105),
    _SHRUB: (700, 110, 135, 80),
    _TREE: (450, 65, 105, 60),
    _BUILDING: (1100, 165, 110, 95),
}


def simulate_scan(seed: int = 0, *, aerial: bool = False) -> PointCloud:
    """A made-up LiDAR scan of about 120,000 points, in metres.

    Parameters
    ----------
    seed : int
        Each seed gives another scene.
    aerial : bool
        False gives one sweep of a 64-beam scanner in a street, with `intensity` and `ring`.
        True gives a classified 200 m tile of a village, as a LAS file would hold it: with a CRS,
        colours, returns, time, and two flight lines (`point_source_id`) of unlike brightness.

    Returns
    -------
    PointCloud

    Examples
    --------
    >>> list(simulate_scan().fields)
    ['x', 'y', 'z', 'intensity', 'ring']
    >>> np.unique(simulate_scan(aerial=True)["classification"]).tolist()
    [2, 3, 5, 6]
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a whole number from 0 up, not {seed!r:.60}")
    if not isinstance(aerial, bool | np.bool_):
        raise TypeError(f"aerial must be True or False, not {aerial!r:.60}")
    return (_from_the_air if aerial else _from_the_street)(np.random.default_rng(seed))


def _from_the_street(rng: np.random.Generator) -> PointCloud:
    firing, ring = np.divmod(np.arange(_FIRINGS * _BEAMS), _BEAMS)
    azimuth = 2 * np.pi * (firing + 0.5) / _FIRINGS
    elevation = np.radians(np.linspace(-24.0, 8.0, _BEAMS))[ring]
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]) * np.cos(elevation)

    distance = np.where(rays[2] < 0, -_SENSOR_HEIGHT / rays[2], np.inf)
    albedo = np.full(distance.shape, 0.25)
    for corner, size in _street(rng):
        near, far = corner[:, None] / rays, (corner + size)[:, None] / rays
        enters, leaves = np.minimum(near, far).max(axis=0), np.maximum(near, far).min(axis=0)
        hit = (enters > 0) & (enters < leaves) & (enters < distance)
        distance[hit], albedo[hit] = enters[hit], rng.uniform(0.3, 0.9)

    seen = distance < _MAX_RANGE
    distance = rng.normal(distance[seen], 0.02)
    x, y, z = (rays[:, seen] * distance).astype(np.float32)
    intensity = rng.poisson(255 * albedo[seen] * np.exp(-distance / _MAX_RANGE)).astype(np.uint16)
    return PointCloud({"x": x, "y": y, "z": z, "intensity": intensity, "ring": ring[seen]})


def _street(rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Boxes, as (lowest corner, size), along both sides of the x axis."""
    boxes = []
    for side in (-1, 1):
        for start in range(-60, 60, 20):
            size = rng.uniform((12, 8, 5), (18, 12, 14))
            boxes.append(((start, side * rng.uniform(17, 24) - size[1] / 2), size))
        for start in rng.choice(np.arange(-35, 35, 7), 4, replace=False):
            boxes.append(((start, side * 5.0 - 0.9), np.array((4.4, 1.8, 1.5))))
    return [(np.array((*corner, -_SENSOR_HEIGHT)), size) for corner, size in boxes]


def _from_the_air(rng: np.random.Generator) -> PointCloud:
    x, y = rng.uniform(0, _TILE_SIDE, (2, _TILE_POINTS))
    x.sort()
    height, classes = _village(rng, x, y)
    z = height + 0.01 * x + 1.5 * np.sin(y / 35) + rng.normal(0, 0.03, len(x))
    line = (y + rng.uniform(-15, 15, len(y)) > _TILE_SIDE / 2).astype(np.uint16)
    looks = np.array([_LOOKS.get(kind, (0, 0, 0, 0)) for kind in range(_BUILDING + 1)])[classes].T
    intensity = looks[0] * rng.lognormal(0, 0.2, len(x)) * (1 + 0.6 * line)
    colours = looks[1:] * rng.normal(1, 0.08, len(x)) + rng.normal(0, 9, (3, len(x)))
    red, green, blue = colours.clip(0, 255).astype(np.uint16) * np.uint16(257)
    returns = (1 + rng.binomial(2, np.where(classes == _TREE, 0.5, 0.02))).astype(np.uint8)
    east, north, up = np.round(np.stack([x, y, z], axis=1) + _TILE_CORNER, 2).T
    fields = {
        "x": east,
        "y": north,
        "z": up,
        "intensity": intensity.astype(np.uint16),
        "return_number": np.where(classes == _GROUND, returns, np.uint8(1)),
        "number_of_returns": returns,
        "classification": classes,
        "point_source_id": line + 1,
        "gps_time": 300_000.0 + 240 * line + x / 60,
        "red": red,
        "green": green,
        "blue": blue,
    }
    return PointCloud(fields, crs=_UTM_32N)


def _village(
    rng: np.random.Generator, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The height above the ground and the class at each position. `x` is sorted."""
    height, classes = np.zeros(len(x)), np.full(len(x), _GROUND, np.uint8)
    for kind, count, sizes in ((_SHRUB, 150, (1.5, 3.5)), (_TREE, 110, (3, 7))):
        for east, north in rng.uniform(0, _TILE_SIDE, (count, 2)):
            radius = rng.uniform(*sizes)
            near = np.arange(*np.searchsorted(x, (east - radius, east + radius)))
            dome = 1 - ((x[near] - east) ** 2 + (y[near] - north) ** 2) / radius**2
            hit = dome > rng.uniform(-1, 0.4, len(near)).clip(0)  # Some pulses reach the ground.
            top = radius * (2.8 if kind == _TREE else 0.4) * (0.5 + dome[hit] / 2)
            height[near[hit]], classes[near[hit]] = top * rng.uniform(0.7, 1, len(top)), kind
    for plot in rng.choice(36, 22, replace=False):
        east, north = (np.array(divmod(plot, 6)) + rng.uniform(0.35, 0.65, 2)) * _TILE_SIDE / 6
        length, width, ridge = rng.uniform((6, 4, 7), (11, 7, 12))
        roof = (abs(x - east) < length) & (abs(y - north) < width)
        height[roof], classes[roof] = ridge - 0.5 * abs(y[roof] - north), _BUILDING
    return height, classes

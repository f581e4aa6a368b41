"""A simulated LiDAR scan, for trying things out without a file."""

import numpy as np

from sparsebn.clouds.cloud import PointCloud

_BEAMS, _FIRINGS = 64, 2000
_SENSOR_HEIGHT, _MAX_RANGE = 1.8, 80.0


def simulate_scan(seed: int = 0) -> PointCloud:
    """One sweep of a 64-beam scanner in a street of box-shaped cars and buildings, in metres."""
    rng = np.random.default_rng(seed)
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

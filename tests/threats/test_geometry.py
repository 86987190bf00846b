"""What must hold for every geometry, and for the threat that is built on it."""

import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import GEOMETRIES

BUDGET, SHAPE = 2, (200, 3, 2)


@pytest.fixture(params=list(GEOMETRIES))
def norm(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x(rng):
    return rng.uniform(0, 5, SHAPE).astype(np.float32)


def lengths(region, z):
    return np.linalg.norm((np.float64(z) - region.centre).reshape(len(z), -1), region.order, axis=1)


def test_every_move_stays_in_the_budget_and_the_range(norm, x, rng):
    threat = BoxThreat(BUDGET, norm, (0, 5))
    region, far = threat.region(x), 9 * rng.standard_normal(SHAPE, np.float32)
    start = region.random_point(rng)
    for z in (
        start,
        region.project(far),
        region.corner(far),
        region.patched(start, np.sign(far) * (far > -5), rng),
        region.gradient_step(tf.constant(start), tf.constant(far), 3.0).numpy(),
    ):
        assert lengths(region, z).mean() > 0 and lengths(region, z).max() <= BUDGET + 1e-5
        assert 0 <= z.min() <= z.max() <= 5
        assert threat.allows(x, threat.realise(x, z)).all()


def test_projection_leaves_allowed_points_alone_and_otherwise_finds_the_nearest(norm, x, rng):
    region, far = BoxThreat(BUDGET, norm).region(x), x + 4 * rng.standard_normal(SHAPE, np.float32)
    gap = ((region.project(far) - far) ** 2).sum(axis=(1, 2))
    for _ in range(50):
        other = region.random_point(rng)
        assert np.allclose(region.project(other), other, atol=1e-5)
        assert (gap <= ((other - far) ** 2).sum(axis=(1, 2)) + 1e-4).all()


@pytest.mark.parametrize("scale", [1e-15, 1, 1e6])
def test_a_full_step_gains_the_budget_times_the_dual_norm_however_small_the_gradient(norm, scale, x, rng):
    region, unit = BoxThreat(BUDGET, norm).region(x), rng.standard_normal(SHAPE, np.float32)
    sizes, direction = np.abs(unit).reshape(len(x), -1), np.float32(scale) * unit
    if region.order == 0:
        pytest.skip("A count of changed values has no dual norm")
    dual = np.linalg.norm(sizes, {np.inf: 1, 2: 2, 1: np.inf}[region.order], axis=1)
    stepped = region.gradient_step(tf.constant(x), tf.constant(direction), 1.0).numpy()
    for z in (region.corner(direction), x + region.stride(direction), stepped):
        assert ((z - x) * unit).sum(axis=(1, 2)) == pytest.approx(BUDGET * dual, rel=1e-4)


def test_a_shrunk_region_reaches_that_share_of_the_budget(norm, x, rng):
    region = BoxThreat(BUDGET, norm).region(x).shrunk(0.5).take(np.arange(7))
    far = 1000 * rng.standard_normal(region.centre.shape, np.float32)
    assert lengths(region, region.project(far)) == pytest.approx(BUDGET / 2, rel=1e-4)


def test_the_threat_allows_the_whole_budget_and_no_more(norm):
    x = np.zeros((3, 4), np.float32)
    moved = np.float32([[2, 0, 0, 0], [2.01, 2.01, 2.01, 0], [-1, 0, 0, 0]])
    assert BoxThreat(BUDGET, norm, (0, 5)).allows(x, moved).tolist() == [True, False, False]


def test_a_budget_of_whole_pixel_levels_reaches_exactly_that_many():
    black, shades = np.zeros((256, 1), np.uint8), np.arange(256, dtype=np.uint8)[:, None]
    for levels in range(1, 256):
        threat = PixelThreat(levels / 255)
        assert shades[threat.allows(black, shades)].max() == threat.region(black).high.max() == levels

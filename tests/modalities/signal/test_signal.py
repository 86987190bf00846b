import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.core.errors import InputError
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.guessing import for_model
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.signal.layers import AverageSamples
from mtd_tf.modalities.signal.settings import ARCHITECTURES, SignalSettings
from mtd_tf.threats.settings import ThreatSettings

ARRAYS = SIGNAL
ECG = SIGNAL.with_settings(SignalSettings(ecg=True, rate=360))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def encoder_of(modality, x):
    return modality.builder.encoder(x, None, keyed=False, shared=False)


def member_of(modality, x, architecture="cnn"):
    return build_member(encoder_of(modality, x), modality.builder.architectures[architecture], 3, "member")


def dense_model(*shape, dtype="float32"):
    layers = [keras.layers.Rescaling(1.0), keras.layers.Flatten(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_takes_short_and_long_inputs_at_a_bounded_size(architecture):
    for shape in ((1,), (187,), (50_000, 3)):
        member = member_of(ARRAYS, noise(2, *shape), architecture)
        assert np.isfinite(member(noise(2, *shape))).all() and member.count_params() < 400_000


@pytest.mark.parametrize(("modality", "shape"), [(ECG, (1152, 2)), (ARRAYS, (7,))])
def test_a_member_reloads_whole(tmp_path, modality, shape):
    x = 3 + noise(8, *shape)
    member = member_of(modality, x)
    member.save(tmp_path / "member.keras")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "member.keras")(x), member(x), atol=1e-6)


def test_features_of_any_scale_are_standardised_and_a_constant_one_stays_finite():
    x = (noise(200, 3) * [1000, 0.001, 0] + [50, 0, 7]).astype(np.float32)
    encoded = encoder_of(ARRAYS, x)(x).numpy()[..., 0]
    np.testing.assert_allclose([encoded.mean(axis=0), encoded.std(axis=0)], [[0, 0, 0], [1, 1, 0]], atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=1, max_size=3))
def test_averaging_gives_each_blocks_mean(runs):
    sizes = [size for blocks, size in runs for _ in range(blocks)]
    x = noise(2, sum(sizes), 2)
    expected = [block.mean(axis=1) for block in np.split(x, np.cumsum(sizes)[:-1], axis=1)]
    np.testing.assert_allclose(AverageSamples(runs)(x), np.stack(expected, axis=1), atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.floats(50, 2000), st.floats(0.11, 10))
def test_the_ecg_encoder_ignores_an_offset_at_any_rate_and_length(rate, seconds):
    x = noise(1, round(rate * seconds), 1)
    encoder = encoder_of(SIGNAL.with_settings(SignalSettings(ecg=True, rate=rate)), x)
    np.testing.assert_allclose(encoder(x + 5), encoder(x), atol=1e-4)


@pytest.mark.parametrize(("hertz", "least", "most"), [(0.2, 0, 0.1), (8, 0.9, 1.1), (170, 0, 0.15)])
def test_the_ecg_encoder_keeps_a_beats_frequencies_and_removes_wander_and_hiss(hertz, least, most):
    x = np.sin(2 * np.pi * hertz * np.arange(1152) / 360 + 1).astype(np.float32)[None]
    assert least <= encoder_of(ECG, x)(x).numpy().std() / x.std() <= most


def test_training_on_averaged_samples_covers_exactly_what_the_attacker_can_reach():
    x = noise(4, 1152, 1)
    member, threat = member_of(ECG, x), ECG.threat(ThreatSettings(epsilon=0.1), x)
    space = threat.training_space(member)
    region = space.region(x, 1.0)
    assert region.centre[0].size < x[0].size / 4
    average = next(layer for layer in member.encoder.layers if isinstance(layer, AverageSamples))
    signs = np.sign(noise(*region.centre.shape))
    attacked = x + np.float32(0.1) * signs.repeat(average.sizes, axis=1)
    np.testing.assert_allclose(space.network(region.corner(signs)), member(attacked), atol=1e-5)


@pytest.mark.parametrize("given", [{"norm": "l2"}, {"range": (-9, 9)}])
def test_other_threats_are_honoured_and_trained_on_the_raw_window(given):
    x = noise(4, 1152, 1)
    member, threat = member_of(ECG, x), ECG.threat(ThreatSettings(epsilon=20, **given), x)
    assert threat.training_space(member).network is member
    assert not threat.allows(x, x + 15).any()


def test_a_range_that_the_data_leaves_is_refused():
    with pytest.raises(InputError, match=r"threat\.range is 0 to 1, but the data runs from -"):
        ARRAYS.threat(ThreatSettings(epsilon=0.1, range=(0, 1)), noise(5, 9))


def test_the_default_budget_follows_the_datas_unit():
    x = noise(500, 40, 2)
    budgets = [
        m.builder.defaults(data, None)["threat"]["epsilon"] for m, data in ((ARRAYS, 1000 * x), (ECG, 3 * x))
    ]
    assert budgets == [100, 0.1]


def test_augmenting_keeps_the_beat_in_the_centre_and_leaves_plain_arrays_alone():
    x = np.tile(1 - np.abs(np.linspace(-1, 1, 361, dtype=np.float32))[:, None], (50, 1, 2))
    varied = ECG.builder.augment(x, np.random.default_rng(0))
    peaks = varied[:, 180, 0]
    assert varied.dtype == np.float32 and (peaks == varied.max(axis=(1, 2))).all()
    assert peaks.std() > 0.05 and (varied[:, 90, 0] / peaks).std() > 0.01
    assert ARRAYS.builder.augment(x, np.random.default_rng(0)) is x


@pytest.mark.parametrize(
    ("modality", "x", "message"),
    [
        (ARRAYS, [[1.0, 2.0], [1.0]], "differ in length"),
        (ARRAYS, [[1.0, 2.0], [1.0, np.nan]], "Input 1"),
        (ARRAYS, [[1e300, 2.0]], "too large"),
        (ARRAYS, np.zeros((1, 1_000_001)), "Cut them into windows"),
        (ECG, 1000 * noise(3, 360), "must be in mV"),
        (ECG, noise(3, 2, 360), r"shape \(samples, leads\)"),
        (SIGNAL.with_settings(SignalSettings(ecg=True)), noise(3, 360), "needs signal.rate"),
        (
            SIGNAL.with_settings(SignalSettings(shape=(9, 2))),
            noise(3, 2, 9),
            r"takes inputs of shape \(9, 2\)",
        ),
    ],
)
def test_unusable_arrays_are_refused(modality, x, message):
    with pytest.raises(InputError, match=message):
        modality.reader.convert(x)


def test_a_users_model_is_fed_in_its_own_shape():
    model, x = dense_model(12, 1), noise(5, 12).astype(np.float64)
    fed = for_model(model, x).adapter.inputs_for(model, x, None)
    assert fed.dtype == np.float32
    np.testing.assert_array_equal(fed, x[..., None])


def test_a_model_of_integers_is_never_fed_wrapped_values():
    model = dense_model(2, dtype="int16")
    assert ARRAYS.adapter.inputs_for(model, [[1.0, -300.0]], None).dtype == np.int16
    with pytest.raises(InputError, match="takes int16"):
        ARRAYS.adapter.inputs_for(model, [[1, 40_000]], None)


def test_a_users_model_of_any_length_becomes_a_member_of_one_length():
    model = keras.Sequential(
        [keras.Input((None, 2)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(2)]
    )
    x = noise(3, 20, 2)
    member = ARRAYS.adapter.as_member(model, x, np.zeros(3), None)
    assert member.input.shape == (None, 20, 2)
    np.testing.assert_array_equal(member(x), model(x))


def test_the_signature_passes_a_specimen_and_refuses_bad_requests():
    spec = tf.TensorSpec((None, 40, 1))
    signature, x = ARRAYS.serving.signatures(spec)["serving_default"], ARRAYS.serving.sample_inputs(spec)
    prepare = tf.function(signature.prepare, input_signature=[{"inputs": tf.TensorSpec(None)}])
    np.testing.assert_array_equal(prepare(signature.request(x)), x)
    for bad, message in ((x[:, 1:], "must have the shape"), (x + np.inf, "must be finite")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            prepare({"inputs": bad})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-30, 30), min_size=1, max_size=8), st.sampled_from([0.1, 0.05, 0.005]))
def test_a_change_of_the_whole_budget_is_allowed_even_where_it_ends_near_zero(levels, epsilon):
    x = np.array([levels], np.float32) / 200
    threat = ECG.threat(ThreatSettings(epsilon=epsilon), x)
    region = threat.region(x)
    assert threat.allows(x, region.low).all() and threat.allows(x, region.high).all()
    np.testing.assert_allclose(region.high - region.low, 2 * epsilon, rtol=1e-4)

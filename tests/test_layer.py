import pickle
import weakref

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw, draw_cloud, golden


@pytest.mark.parametrize(("tag", "tolerance"), [("f32", 1e-5), ("f64", 1e-12)])
def test_recorded_paddle_steps(tag, tolerance):
    cases = golden("paddle_layer")
    start = cases[f"{tag}/init"]
    layer = sb.BatchNorm(4, np.float32(0.9), np.float32(1e-5))
    assert list(layer.state_dict()) == start["state_keys"].tolist()
    layer.weight[:], layer.bias[:] = start["scale"], start["bias"]
    for step in ("step0", "step1", "step2", "eval_fresh"):
        case = cases[f"{tag}/{step}"]
        y = layer.train(step != "eval_fresh")(sb.SparseCOO(case["indices"], case["x"]))
        ours = {
            "y": y.values,
            "dx": layer.backward(case["dy"]).values,
            "dscale": layer.weight_grad,
            "dbias": layer.bias_grad,
            "mean_out": layer.running_mean,
            "variance_out": layer.running_var,
        }
        for key, array in ours.items():
            assert_close(array, case[key], tolerance)


def test_recorded_pytorch_steps_with_the_convention_translated():
    layer = sb.BatchNorm(4, momentum=1 - 0.1, unbiased=True)
    for step in ("step0", "step1", "step2", "eval"):
        case = golden("torch_layer")[f"f64/ema_{step}"]
        assert_close(layer.train(step != "eval")(case["x"]), case["y"], 1e-12)
        assert_close(layer.running_var, case["variance_out"], 1e-12)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use_global_stats", [None, False, True])
def test_use_global_stats(training, use_global_stats):
    layer = sb.BatchNorm(4, use_global_stats=use_global_stats).train(training)
    layer(draw_cloud())
    frozen = {None: not training, False: False, True: True}[use_global_stats]
    assert (layer.running_mean == 0).all() == frozen


def test_fused_backward_equals_the_functions():
    x, layer = draw_cloud(), sb.BatchNorm(4, activation="relu", affine=False)
    residual = x.with_values(draw((50, 4), 3).astype(np.float32))
    result = sb.batch_norm_coo(x, residual=residual, activation="relu")
    expected = sb.batch_norm_coo_grad(x, x, result)
    assert_same(layer(x, residual).values, result.y.values)
    assert_same(layer.backward(x).values, expected.x_grad.values)
    assert_same(layer.residual_grad.values, expected.residual_grad.values)
    assert layer.weight_grad is None
    assert list(layer.state_dict()) == ["_mean", "_variance"]


def test_one_infinity_does_not_poison_inference():
    layer, x = sb.BatchNorm(2), draw((100, 2)).astype(np.float16)
    poisoned = x.copy()
    poisoned[3, 0] = np.inf
    with pytest.warns(RuntimeWarning, match="channel 0"):
        layer(poisoned)
    layer(x)
    assert np.isfinite(layer.eval()(x)).all()


def test_fit_is_exact_and_holds_one_cloud_at_a_time():
    times = 3e8 + np.linspace(0, 10, 4000)[:, None]

    def clouds():
        for piece in np.split(times, 400):
            piece = piece.copy()
            watch = weakref.ref(piece)
            yield piece
            del piece
            assert watch() is None

    layer = sb.BatchNorm(1).fit(clouds())
    assert not layer.training
    assert_close(layer.running_var, (times - 3e8).var(axis=0), 1e-13)
    assert_close(layer(times).std(), 1)
    assert_close(sb.BatchNorm(1, unbiased=True).fit(times).running_var, times.var(ddof=1), 1e-9)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        ([], "no clouds"),
        ([np.empty((0, 2))], "no rows"),
        ([np.ones((3, 2)), np.ones((3, 5))], "2 channels with those of 5"),
        ([np.ones((3, 5))], "layer has 2 channels"),
        ([np.ones((3, 2)), np.array([[1, np.nan]])], "NaN or infinity in channel 1"),
    ],
)
def test_a_failed_fit_changes_nothing(clouds, message):
    layer = sb.BatchNorm(2)
    with pytest.raises(ValueError, match=message):
        layer.fit(clouds)
    assert layer.training
    assert_same(layer.running_mean, 0)


def test_state_round_trips_as_a_copy():
    layer, other = sb.BatchNorm(4), sb.BatchNorm(4)
    layer(draw_cloud())
    state = layer.state_dict()
    other.load_state_dict(state)
    state["_mean"][:] = 0
    assert_same(other.running_mean, layer.running_mean)
    assert layer.running_mean.all()


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_loading_a_real_frameworks_state(framework):
    module = pytest.importorskip(framework)
    theirs = module.nn.BatchNorm1d(3) if framework == "torch" else module.nn.BatchNorm1D(3)
    x = draw((20, 3)).astype(np.float32)
    tensor = module.tensor(x) if framework == "torch" else module.to_tensor(x)
    theirs(tensor)
    theirs.eval()
    layer = sb.BatchNorm(3).eval()
    layer.load_state_dict(theirs.state_dict())
    assert_close(layer(x), theirs(tensor).detach().numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": [1, 1]}, "has the keys"),
        ({"running_mean": [1, 1]}, "has the keys"),
        ({"_variance": [1, 1, 1]}, r"_variance has shape \(3,\)"),
        ({"_variance": [1, -1]}, "negative in channel 1"),
        ({"_variance": [1e300, 1]}, "channel 0 would overflow float32"),
    ],
)
def test_a_bad_state_loads_nothing(change, message):
    layer = sb.BatchNorm(2, dtype=np.float32)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(layer.state_dict() | {"weight": [5, 5]} | change)
    assert_same(layer.weight, 1)


def test_a_pickle_leaves_the_batch_behind():
    layer = sb.BatchNorm(4)
    layer(draw((10_000, 4)))
    assert len(pickle.dumps(layer)) < 2000
    with pytest.raises(ValueError, match="needs a forward"):
        pickle.loads(pickle.dumps(layer)).backward(None)


@pytest.mark.parametrize(
    "arguments",
    [{"num_features": 0}, {"momentum": 2}, {"data_format": "X"}, {"dtype": np.float16}],
    ids=str,
)
def test_bad_settings_fail_at_construction(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        sb.BatchNorm(**{"num_features": 2} | arguments)


@pytest.mark.parametrize("training", [False, True])
def test_a_momentum_set_later_is_checked_in_either_mode(training):
    layer = sb.BatchNorm(1).train(training)
    layer.momentum = 2
    with pytest.raises(ValueError, match="momentum is 2"):
        layer(np.ones((3, 1)))


def named(*names):
    return draw_cloud(channels=len(names), channel_names=names)


@pytest.mark.parametrize("learn", [sb.BatchNorm.fit, sb.BatchNorm.__call__])
def test_a_layer_refuses_other_channels_than_it_learnt(learn):
    layer = sb.BatchNorm(2)
    learn(layer, named("z", "intensity"))
    before = layer.state_dict()
    with pytest.raises(
        ValueError, match=r"for the channels \['z', 'intensity'\], but x has \['int"
    ):
        layer(named("intensity", "z"))
    assert_same(layer.running_mean, before["_mean"])
    assert layer(named("z", "intensity")).channel_names == layer.channel_names
    assert layer(named("a", "b").values).shape == (50, 2)


def test_unlike_channels_are_not_added_up():
    clouds = named("a", "b"), draw_cloud(channels=2), named("b", "a")
    for add in (sb.BatchNorm(2).fit, sb.Moments.over, lambda xs: sum(map(sb.Moments.of, xs))):
        assert add(clouds[:2]).channel_names == ("a", "b")
        with pytest.raises(ValueError, match="select the same features in the same order"):
            add(clouds)


def test_a_dataframe_works_and_a_point_cloud_says_what_to_call():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 3.0], "b": [10, 50]})
    layer = sb.BatchNorm(2, epsilon=0).fit(frame)
    assert layer.channel_names == ("a", "b")
    assert_same(layer(frame), [[-1, -1], [1, 1]])
    assert_same(sb.batch_norm(frame, epsilon=0).y, [[-1, -1], [1, 1]])
    with pytest.raises(ValueError, match="for the channels"):
        layer(frame[["b", "a"]])
    for call in (layer.fit, sb.batch_norm):
        for given in (sb.PointCloud({"x": [0], "y": [0], "z": [0]}), frame.assign(b=["p", "q"])):
            with pytest.raises(TypeError, match="use a Scaler"):
                call(given)

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, draw

sklearn = pytest.importorskip("sklearn")
pandas = pytest.importorskip("pandas")
checks = pytest.importorskip("sklearn.utils.estimator_checks")
compose, pipeline, preprocessing = (
    pytest.importorskip(f"sklearn.{name}") for name in ("compose", "pipeline", "preprocessing")
)

FRAME = pandas.DataFrame(draw((50, 3)), index=range(100, 150), columns=["a", "b", "c"])


@pytest.mark.filterwarnings("ignore:.*does not inherit from")
def test_scikit_learns_estimator_checks():
    results = checks.check_estimator(sb.Scaler(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize(
    "check",
    [
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_scikit_learns_checks_of_names_and_outputs(check):
    getattr(checks, check)("Scaler", sb.Scaler())


def test_a_matrix_becomes_a_frame_when_asked_here_or_everywhere():
    scaler = sb.Scaler().fit(FRAME)
    expected = scaler.transform(FRAME).reset_index(drop=True)
    with sklearn.config_context(transform_output="pandas"):
        pandas.testing.assert_frame_equal(scaler.transform(FRAME.to_numpy()), expected)
    assert type(scaler.transform(FRAME.to_numpy())) is np.ndarray
    twin = sklearn.clone(scaler.set_output(transform="pandas"))
    assert list(twin.fit_transform(FRAME.to_numpy())) == ["x0", "x1", "x2"]
    assert twin.transform(FRAME).index.equals(FRAME.index)


def test_in_a_column_transformer_it_gives_what_standard_scaler_gives():
    def run(scaler):
        columns = compose.make_column_transformer(
            (scaler, ["c", "a"]), remainder="passthrough", verbose_feature_names_out=False
        )
        steps = pipeline.make_pipeline(columns).set_output(transform="pandas")
        return sklearn.clone(steps).fit(FRAME).transform(FRAME[::-1])

    pandas.testing.assert_frame_equal(run(sb.Scaler()), run(preprocessing.StandardScaler()))


def test_a_pipeline_takes_a_cloud_and_can_be_undone():
    cloud = sb.PointCloud(dict(zip("xyz", FRAME.to_numpy().T, strict=True)))
    steps = pipeline.make_pipeline(sb.Scaler(["z"])).set_params(scaler__dtype=np.float32)
    scaled = steps.fit(cloud).transform(cloud)
    assert scaled["z"].dtype == np.float32
    assert_close(steps.inverse_transform(scaled).xyz, cloud.xyz)

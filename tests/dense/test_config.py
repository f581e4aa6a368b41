import numpy as np
import pytest

from sparsebn.dense import BatchNormConfig, BatchNormOperator


def test_defaults_and_sources():
    assert BatchNormConfig.from_json("{}") == BatchNormConfig(-1, 1e-5, 0.1, True, False)
    text = '{"features": 3,\r\n "eps": 0.001, "affine": false}'
    sources = (
        text,
        "\ufeff" + text,
        text.encode("utf-16"),
        {"features": 3, "eps": 1e-3, "affine": False},
    )
    assert set(map(BatchNormConfig.from_json, sources)) == {BatchNormConfig(3, 1e-3, affine=False)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epsilon": 1}', r"unknown keys \['epsilon'\]"),
        ('{"features": 0}', "features is 0"),
        ('{"features": 2.5}', "features is 2.5"),
        ('{"affine": "false"}', "must be true or false"),
        ('{"momentum": 2}', "momentum is 2"),
        ("[]", "must be a JSON object"),
        ("{", "line 1"),
    ],
)
def test_bad_configurations(text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BatchNormConfig.from_json(text)


def test_the_operator_keeps_its_channel_count_and_knows_its_modes():
    operator = BatchNormOperator()
    with pytest.raises(TypeError, match="cast first"):
        operator.forward(np.ones((2, 7), int))
    with pytest.raises(ValueError, match="needs a forward"):
        operator.backward(None)
    operator.forward(np.ones((2, 3)))
    with pytest.raises(ValueError, match="with 5 channels"):
        operator.forward(np.ones((2, 5)))
    with pytest.raises(ValueError, match="'train' or 'predict'"):
        operator.mode = "eval"

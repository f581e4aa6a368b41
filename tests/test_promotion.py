import re

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.dtypes import dtype_name
from sparsebn.testing import (
    assert_dtype_promotion,
    paddle_registration,
    promotion_cases,
    registration,
)
from tests.support import DTYPES, ROOT, Kind, draw


@pytest.mark.parametrize("case", promotion_cases())
def test_sparsebn_passes(case):
    assert case.faults(sb.batch_norm) == []


def textbook(narrow=""):
    """Batch norm in the parameters' dtype, but for one step in the values'."""

    def batch_norm(values, mean, variance, scale, bias, is_test):
        def step(name, array):
            return np.asarray(array).astype(values.dtype if name == narrow else mean.dtype)

        x = values.astype(mean.dtype)
        if not is_test:
            total = np.add.accumulate(step("sum", x))[-1]
            mean = (total.astype(x.dtype) / len(x)).astype(x.dtype)
            variance = ((x - mean) ** 2).mean(axis=0)
        spread = step("variance", variance).astype(x.dtype) + step("epsilon", 1e-5).astype(x.dtype)
        y = scale * (x - step("mean", mean).astype(x.dtype)) / np.sqrt(spread) + bias
        return y if narrow == "never" else y.astype(values.dtype), step("report", mean), variance

    return batch_norm


def test_a_textbook_implementation_passes():
    assert_dtype_promotion(textbook())
    assert_dtype_promotion(lambda *arguments: textbook()(*arguments)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("narrow", "explanation"),
    [
        ("sum", "accumulation: y is off by .* the sums are accumulated in less than float32"),
        ("epsilon", "1 of 7 cases fail:\n.*epsilon is rounded to less than float32"),
        ("mean", "offset: y is off by .* the running mean is rounded"),
        ("variance", "-overflow: y is off by .* variance overflows"),
        ("report", "mean_out is b?float16, not float32"),
        ("never", "y is float32, not b?float16"),
    ],
)
def test_each_fault_is_caught_and_explained(dtype, narrow, explanation):
    with pytest.raises(AssertionError, match=explanation):
        assert_dtype_promotion(textbook(narrow), dtypes=[dtype])
    assert_dtype_promotion(textbook(narrow), dtypes=[np.float32, np.float64])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("spread", "explanation"),
    [
        (lambda x, given: np.sqrt((x.var(0, ddof=1) if given is None else given) + 1e-5), "ddof=1"),
        (lambda x, given: np.sqrt((x.var(0) if given is None else given) + 1e-3), "is 0.001, not"),
        (lambda x, given: np.sqrt(x.var(0) if given is None else given) + 1e-5, "after the root"),
        (lambda x, given: (x.var(0) if given is None else given) + 1e-5, "it is not scale"),
    ],
)
def test_another_formula_is_not_blamed_on_rounding(dtype, spread, explanation):
    def batch_norm(values, mean, variance, scale, bias, is_test):
        x = values.astype(np.float64)
        centred = x - (mean if is_test else x.mean(0))
        y = scale * centred / spread(x, variance if is_test else None) + bias
        return y.astype(values.dtype)

    with pytest.raises(AssertionError, match=f"formula differs.*{explanation}") as failure:
        assert_dtype_promotion(batch_norm, dtype)
    assert "rounded" not in str(failure.value)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_every_step_is_not_blamed_on_the_formula(dtype):
    def batch_norm(values, *arguments):
        *vectors, is_test = arguments
        return textbook()(values, *(vector.astype(values.dtype) for vector in vectors), is_test)[0]

    with pytest.raises(AssertionError, match="is rounded") as failure:
        assert_dtype_promotion(batch_norm, dtype)
    assert "formula" not in str(failure.value)


def test_float64_computed_in_float32_is_caught():
    def narrowed(values, *rest):
        return sb.batch_norm(values.astype(np.float32), *rest).y.astype(values.dtype)

    with pytest.raises(AssertionError, match="less than float64"):
        assert_dtype_promotion(narrowed, np.float64)


def test_exceptions_and_wrong_shapes_are_reported():
    case = promotion_cases("float32")[0]
    with pytest.raises(AssertionError, match="float32-training: it raised ZeroDivisionError"):
        case.check(lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match=r"must give y with shape \(64, 4\)"):
        case.check(lambda values, *_: values.T)


def test_paddles_registrations():
    kernels = {
        device: [dtype for dtype in [*DTYPES, "int32"] if paddle_registration(device, dtype)]
        for device in ("cpu", "cuda", "HIP")
    }
    assert kernels == {
        "cpu": ["float32", "float64"],
        "cuda": ["float16", "float32", "float64"],
        "HIP": ["float16", "float32"],
    }
    assert paddle_registration("hip", np.float16) == ("float16", *["float32"] * 4) * 2
    assert all(
        paddle_registration("cuda", dtype) == registration(dtype) for dtype in kernels["cuda"]
    )
    with pytest.raises(ValueError, match="one of cpu, cuda, hip"):
        paddle_registration("tpu", "float32")


def observe(library, values, parameters):
    """The dtypes of y and of the saved mean."""
    x, ones = draw((8, 2)), np.ones(2)
    if library == "sparsebn":
        result = sb.batch_norm(Kind("numpy")(x, values), *[Kind("numpy")(ones, parameters)] * 4)
        return dtype_name(result.y.dtype), dtype_name(result.saved_mean.dtype)
    if library == "PyTorch":
        tensor = Kind("cpu")
        vectors = (tensor(ones, parameters) for _ in range(4))
        y, mean, _ = tensor.torch.native_batch_norm(tensor(x, values), *vectors, True, 0.1, 1e-5)
        return dtype_name(y.dtype), dtype_name(mean.dtype)
    paddle = pytest.importorskip("paddle")
    sparse = paddle.sparse.sparse_coo_tensor([list(range(8))], paddle.to_tensor(x).astype(values))
    vectors = (paddle.to_tensor(ones).astype(parameters) for _ in range(4))
    outputs = paddle._C_ops.sparse_batch_norm_(
        sparse, *vectors, False, 0.9, 1e-5, "NHWC", False, False
    )
    return tuple(str(outputs[n].dtype).removeprefix("paddle.") for n in (0, 3))


@pytest.mark.parametrize("library", ["sparsebn", "PyTorch", "Paddle"])
def test_the_manuals_matrix_is_true(library):
    manual = (ROOT / "docs" / "dtypes.md").read_text("utf-8")
    for values in DTYPES:
        (row,) = re.findall(rf"^\| {library} \| {values} \|(.*)\|$", manual, re.MULTILINE)
        for parameters, cell in zip(DTYPES, map(str.strip, row.split("|")), strict=True):
            if cell == "error":
                with pytest.raises((RuntimeError, ValueError)):
                    observe(library, values, parameters)
            else:
                assert observe(library, values, parameters) == (values, cell)
        if library == "Paddle":
            assert (paddle_registration("cpu", values) is not None) == ("float" in row)

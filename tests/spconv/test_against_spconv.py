"""The stand-in beside spconv itself."""

import inspect
import io

import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same

torch = pytest.importorskip("torch")

import sparsebn.spconv as ours
from benchmarks.architectures import Segmenter, as_input, detector
from tests.spconv.samples import draw_tensor, gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # spconv's dense().

LAYERS = [name for name in ours.__all__ if name.endswith(("2d", "3d"))]
NETWORKS = {
    "detector": lambda library: detector(library, 4),
    "segmenter": lambda library: Segmenter(library, 4, (8, 16, 32, 66, 32, 16), (1, 2, 1, 1, 1, 1)),
}


def by_site(x):
    """spconv gives a strided layer's rows in no particular order."""
    return x.features[torch.unique(x.indices, dim=0, return_inverse=True)[1].argsort()]


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_trains_alike_and_checkpoints_load_both_ways(real, clouds, network):
    scan = sb.read_points(clouds / "kitti_000000.bin").voxelize(0.6)
    models = {library: NETWORKS[network](library).double() for library in (real, ours)}

    def run(library):
        x = as_input(library, scan)
        features = x.features.double().requires_grad_()
        y = models[library](x.replace_feature(features))
        return features, y

    def step(library):
        features, y = run(library)
        by_site(y).flatten().cumsum(0).cos().mean().backward()
        model = models[library]
        torch.optim.SGD(model.parameters(), 0.01).step()
        sites = torch.unique(y.indices, dim=0)
        return by_site(y), sites, y.spatial_shape, features.grad, gradients(model), *model.buffers()

    models[ours].load_state_dict(through_a_file(models[real]))
    for actual, expected in zip(step(ours), step(real), strict=True):
        assert_close(actual, expected, 1e-8)

    models[real] = NETWORKS[network](real).double()
    models[real].load_state_dict(through_a_file(models[ours]))
    with torch.no_grad():
        for model in models.values():
            model.eval()
        assert_close(by_site(run(ours)[1]), by_site(run(real)[1]), 1e-10)


@pytest.mark.parametrize("name", LAYERS)
def test_constructors_attributes_and_initialization(real, name):
    theirs, mine = (inspect.signature(getattr(each, name)).parameters for each in (real, ours))
    shared = [(key, value.default) for key, value in mine.items() if key in theirs]
    assert shared == [(key, value.default) for key, value in theirs.items()]

    def made(library):
        torch.manual_seed(1)
        return getattr(library, name)(3, 5, 3, indice_key="key")

    theirs, mine = made(real), made(ours)
    for_gpus = {"act_type", "act_alpha", "act_beta", "scale", "zero_point", "algo", "bias"}
    for key, value in vars(theirs).items():
        if not key.startswith("_") and key not in for_gpus:
            assert getattr(mine, key) == value, key
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SubMConv3d", (1,)),
        ("SparseConv3d", (1,)),
        ("SparseConv3d", (1, 2)),
        ("SubMConv3d", ((3, 1, 5), 2, 7, (2, 1, 1))),
        ("SparseConv3d", ((3, 2, 1), (2, 3, 1), (2, 0, 1), (2, 1, 1))),
    ],
)
def test_odd_layers_read_their_weights_alike(real, name, arguments):
    theirs, mine = (getattr(each, name)(4, 7, *arguments).double() for each in (real, ours))
    mine.load_state_dict(theirs.state_dict())
    assert_close(
        mine(draw_tensor(300)).dense(), theirs(draw_tensor(300, library=real)).dense(), 1e-12
    )


def test_the_tensor_and_the_count_of_voxels(real):
    results = []
    for library in (real, ours):
        x = library.SparseConvTensor.from_dense(draw_tensor(library=library).dense(False))
        layer = library.SparseConv3d(4, 1, 2, 2, record_voxel_count=True).double()
        layer.load_state_dict({"weight": layer.weight, "bias": layer.bias})
        results.append((x.indices, (x + x).dense(), x.spatial_size, x.batch_size))
        assert list(layer.state_dict()) == ["weight", "bias", "max_num_voxels_during_training"]
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)
    assert len(layer(x).indices) == layer.max_num_voxels_during_training

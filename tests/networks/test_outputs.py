from collections import OrderedDict
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from monai.networks.nets import DynUNet

from bus_seg import InputError
from bus_seg.networks import NetworkOutput, UNet3Plus, build_ensemble, smp_network
from bus_seg.networks.heads import normalize_output

SIZE = (32, 64)


class NamedOutput(NamedTuple):
    features: torch.Tensor
    logits: torch.Tensor


def make_logits(value, stride=1, channel_count=3):
    return torch.full((2, channel_count, SIZE[0] // stride, SIZE[1] // stride), float(value))


OUTPUTS = {
    "tensor": (lambda x: x, [1]),
    "deep supervision": (lambda x: [x, make_logits(2, 2), make_logits(3, 4)], [1, 2, 3]),
    "nested": (lambda x: (x, [make_logits(2, 2), None]), [1, 2]),
    "stacked": (lambda x: torch.stack([x, x + 1], dim=1), [1, 2]),
    "class logits": (lambda x: (x, torch.zeros(2, 3), torch.zeros(2, 3, 1, 1)), [1]),
    "features and labels": (lambda x: (x, make_logits(2, 4, 16), x.long()), [1]),
    "torchvision": (lambda x: OrderedDict(aux=x + 1, out=x), [1, 2]),
    "mapping": (lambda x: {"logits": x[..., ::4, ::4], "hidden_states": (x + 5,)}, [1]),
    "object": (lambda x: SimpleNamespace(loss=None, logits=x[..., ::4, ::4], auxiliary_logits=x + 1), [1, 2]),
    "named tuple": (lambda x: NamedOutput(x + 5, x), [1]),
    "record": (lambda x: NetworkOutput([x, x + 1]), [1, 2]),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_prediction_comes_first_in_eager_and_compiled_mode(form):
    wrap_logits, expected_values = OUTPUTS[form]

    def run_network(logits):
        return normalize_output(wrap_logits(logits), SIZE, 3).logits

    torch.compiler.reset()
    for function in (run_network, torch.compile(run_network, fullgraph=True, backend="eager")):
        torch.testing.assert_close(function(make_logits(1)), [make_logits(value) for value in expected_values])


def test_coarse_logits_are_interpolated_between_pixel_centres():
    logits = normalize_output(torch.tensor([[[[0.0, 4.0]]]]), (2, 4)).logits[0]
    assert logits.tolist() == [[[[0, 1, 3, 4]] * 2]]


def test_dynunet_and_smp_classification_head():
    images = torch.rand(2, 3, *SIZE)
    dynunet = DynUNet(2, 3, 1, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 4, 4], deep_supervision=True)
    assert len(normalize_output(dynunet(images), SIZE, 1).logits) == 2
    with_classifier = smp_network("unet", "test_resnet", 1, False, aux_params={"classes": 1})
    assert len(normalize_output(with_classifier(images), SIZE, 1).logits) == 1


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "got NoneType"),
        ([], "got list"),
        ({"mask": make_logits(1)}, r"got dict with the keys \['mask'\]"),
        ((torch.zeros(2, 3), make_logits(1)), r"tensor of shape \(2, 3\)"),
        (make_logits(1).long(), "torch.int64"),
        (make_logits(1, channel_count=2), r"3 channels.*got shape \(2, 2, 32, 64\)"),
        (make_logits(1)[..., 4:-4, 4:-4], r"input's size \(32, 64\).*got shape \(2, 3, 24, 56\)"),
        (torch.zeros(2, 3, 1, 1), "input's size"),
    ],
)
def test_invalid_output_is_described(output, message):
    with pytest.raises(InputError, match=message):
        normalize_output(output, SIZE, 3)


@pytest.mark.parametrize(
    "encoders",
    [None, ("test_vit", "test_resnet"), pytest.param(("sam2_hiera_tiny",), marks=pytest.mark.large)],
)
def test_training_forward_pass_traces_as_one_graph(encoders):
    if encoders:
        network = build_ensemble({name: {"name": name, "pretrained": False} for name in encoders}, 1, 64, True)
    else:
        network = UNet3Plus(1, "test_resnet", width=2, gate=True)
    images = torch.rand(2, 3, 64, 64)
    compiled = torch.compile(network, fullgraph=True, backend="eager")(images)
    torch.testing.assert_close(compiled.logits, network(images).logits, atol=1e-4, rtol=1e-4)

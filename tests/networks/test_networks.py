from functools import partial

import pytest
import timm
import torch
from safetensors.torch import save_file

from bus_seg import InputError
from bus_seg.modules import SemanticModule
from bus_seg.networks import FCN32s, SegNet, UNet, UNet3Plus, build_ensemble, smp_network
from bus_seg.networks.hiera import WINDOWS, HieraEncoder


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: UNet3Plus(1, deep_supervision=False), 26_971_777),
        (lambda: UNet3Plus(1), 26_989_637),
        (lambda: UNet(8), 17_263_432),
        (lambda: FCN32s("vgg16", 8, False), 18_643_944),
    ],
)
def test_published_parameter_counts(build, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == count


@pytest.mark.parametrize(("encoder", "scales"), [(None, 5), ("resnet18", 5), ("convnext_atto", 4)])
def test_unet3plus_supervises_each_scale_of_any_encoder(encoder, scales):
    network, images = UNet3Plus(3, encoder, width=4, gate=True), torch.rand(2, 3, 32, 64)
    output = network(images)
    assert [logits.shape for logits in output.logits] == [(2, 3, 32, 64)] * scales
    assert output.presence.shape == (2,)
    assert len(network.eval()(images).logits) == 1


def test_segnet_unpools_to_indices_of_maxima():
    network, activations = SegNet("vgg11_bn", 1, False), {}
    network.encoder[0].register_forward_hook(lambda _, __, output: activations.update(encoded=output))
    network.decoder[-1].register_forward_pre_hook(lambda _, inputs: activations.update(unpooled=inputs[0]))
    network(torch.rand(2, 3, 32, 32))
    maxima = torch.nn.functional.interpolate(torch.max_pool2d(activations["encoded"], 2), scale_factor=2)
    filled = activations["unpooled"] != 0
    assert 0 < filled.float().mean() <= 0.25
    assert torch.equal(activations["encoded"][filled], maxima[filled])


@pytest.mark.parametrize("network", [SegNet, FCN32s])
@pytest.mark.parametrize(("encoder", "expected_lr"), [("vgg11", 1e-4), ("vgg11_bn", 1e-3)])
def test_vgg_without_normalization_has_tenth_of_learning_rate(network, encoder, expected_lr):
    with torch.device("meta"):
        module = SemanticModule(network(encoder, 1, False), optimizer=partial(torch.optim.SGD, lr=1e-3))
    groups = module.configure_optimizers().param_groups
    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert {learning_rates[parameter] for parameter in module.network.encoder.parameters()} == {expected_lr}
    assert {learning_rates[parameter] for parameter in module.network.decoder.parameters()} == {1e-3}


def test_encoder_weights_load_from_a_local_file(tmp_path):
    source = timm.create_model("resnet18")
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    network = smp_network("unet", "resnet18.a1_in1k", 1, str(tmp_path / "weights.safetensors"))
    assert torch.equal(network.encoder.model.layer4[1].conv1.weight, source.layer4[1].conv1.weight)


def test_failed_weight_download_raises_error_with_remedy():
    with pytest.raises(InputError, match=r"cannot be loaded(.|\n)*model\.pretrained=false"):
        smp_network("unet", "test_resnet.r160_in1k", 1, True)


def test_hiera_loads_sam_checkpoint_and_rejects_incomplete_one(tmp_path):
    source = timm.create_model("sam2_hiera_tiny", window_spec=WINDOWS)
    sam_state = {"mask_decoder.weight": torch.zeros(1)}
    for name, tensor in source.state_dict().items():
        for timm_name, sam_name in (
            ("fc1", "proj_in"),
            ("fc2", "proj_out"),
            (".norm", ".layer_norm"),
            ("embed.proj", "embed.projection"),
        ):
            name = name.replace(timm_name, sam_name)
        if not name.startswith("head."):
            sam_state[f"vision_encoder.backbone.{name}"] = tensor
    save_file(sam_state, tmp_path / "sam.safetensors")
    encoder = HieraEncoder("sam2_hiera_tiny", str(tmp_path / "sam.safetensors"))
    assert torch.equal(encoder.body.blocks[7].mlp.fc1.weight, source.blocks[7].mlp.fc1.weight)
    assert [maps.shape[-1] for maps in encoder(torch.rand(1, 3, 64, 64))] == [16, 8, 4, 2]
    save_file(dict(list(sam_state.items())[:-1]), tmp_path / "sam.safetensors")
    with pytest.raises(InputError, match="1 of its tensors are missing"):
        HieraEncoder("sam2_hiera_tiny", str(tmp_path / "sam.safetensors"))


def test_ensemble_trains_members_separately_and_averages_with_second_mirrored():
    encoders = {name: {"name": name, "pretrained": False} for name in ("test_vit", "test_resnet")}
    network, images = build_ensemble(encoders, 1, 64), torch.rand(2, 3, 64, 64)
    assert len(network(images).logits) == 2
    first, second = network.eval().members
    assert torch.allclose(network(images).logits[0], (first(images) + second(images.flip(3)).flip(3)) / 2, atol=1e-6)

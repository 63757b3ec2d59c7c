from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import albumentations
import cv2
import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from bus_seg import InputError, load_dataset
from bus_seg.data import Augmentation, LesionDataModule
from bus_seg.data.cache import ImageCache
from bus_seg.data.effects import adjust_intensities, blur_images
from bus_seg.data.user_batches import to_batch
from bus_seg.datasets.samples import Sample, read_samples
from bus_seg.modules import SemanticModule
from bus_seg.transforms.preprocess import Preprocess
from tests.support import make_blob_mask, make_box_mask, make_speckle, save_image, write_pairs

GEOMETRY = {"scale": 0.5, "translate": 0.1, "rotate": 20, "flip": 0.5, "stretch": 0.2}


def load_epoch(data, epoch):
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    return torch.cat([batch["image"] for batch in loader])


def load_first_batch(root, size, augment=None, **options):
    return next(iter(LesionDataModule(load_dataset(root), size, augment=augment, **options).train_dataloader()))


def to_byte_strings(images):
    return {np.asarray(image).tobytes() for image in images}


def test_augmentation_depends_on_seed_and_epoch_and_not_on_workers(phantoms):
    transforms = [albumentations.RandomGamma(p=1), albumentations.GaussNoise()]
    augment = Augmentation(**GEOMETRY, mosaic=0.7, scanner=1, transforms=transforms)
    serial, parallel = (LesionDataModule(load_dataset(phantoms), 48, augment=augment, workers=n) for n in (0, 2))
    assert torch.equal(load_epoch(serial, 1), load_epoch(parallel, 1))
    assert not to_byte_strings(load_epoch(serial, 1)) & to_byte_strings(load_epoch(serial, 2))


def test_streamed_and_resident_images_give_equal_batches(phantoms):
    resident, streamed = (
        LesionDataModule(load_dataset(phantoms), 48, augment=Augmentation(**GEOMETRY, mosaic=0.5)) for _ in range(2)
    )
    expected = load_epoch(resident, 0)
    with mock.patch("bus_seg.data.sources.RESIDENT_CPU_BYTES", 0):
        assert torch.equal(load_epoch(streamed, 0), expected)
    with mock.patch.object(ImageCache, "__getitem__", side_effect=OSError("read")):
        load_epoch(resident, 1)
        with pytest.raises(OSError, match="read"):
            load_epoch(streamed, 1)


@pytest.mark.parametrize(("mosaic", "resize"), [(1, "square"), (0.5, "square"), (0.5, "stretch")])
def test_masks_instances_and_boxes_follow_the_image(tmp_path, mosaic, resize):
    for n in range(10):
        mask = make_blob_mask(np.random.default_rng(n), (48 + 3 * n, 64)) * np.uint8(255 * (n > 1))
        save_image(tmp_path / f"{n}.png", np.maximum(mask, n))
        save_image(tmp_path / f"{n}_mask.png", mask)
    batch = load_first_batch(tmp_path, 96, Augmentation(**GEOMETRY, mosaic=mosaic), resize=resize)
    is_bright, is_lesion = batch["image"][:, 0] > 127, batch["mask"] > 0
    assert (is_bright & is_lesion).sum() / (is_bright | is_lesion).sum() > 0.93
    assert batch["valid"].shape == (len(is_bright), 8)  # four tiles with up to two lesions
    assert batch["valid"].sum(dim=1).tolist() == batch["instances"].amax(dim=(1, 2)).tolist()
    assert batch["valid"].sum() > len(is_bright) / 2
    assert not batch["boxes"][~batch["valid"]].any()
    for index, slot in batch["valid"].nonzero().tolist():
        y, x = torch.where(batch["instances"][index] == slot + 1)
        assert batch["boxes"][index, slot].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]


def test_flip_mirrors_image_and_mask_exactly(phantoms):
    plain, flipped = (load_first_batch(phantoms, 50, Augmentation(flip=flip)) for flip in (0, 1))
    assert all(torch.equal(plain[key].flip(-1), flipped[key]) for key in ("image", "mask", "pathology"))


@pytest.mark.parametrize(("remaining_epochs", "expected"), [(11, 4), (10, 1)])
def test_mosaic_closes(remaining_epochs, expected):
    augment = Augmentation(mosaic=1, close_mosaic=10)
    assert augment.draw_tile_count(remaining_epochs, np.random.default_rng(0)) == expected


def test_lesions_past_the_instance_limit_keep_their_class():
    mask = torch.zeros(1, 66, 66, dtype=torch.uint8)
    mask.view(11, 6, 11, 6)[:, :4, :, :4] = 1
    batch = to_batch((mask[:, None], mask), ["lesion"])
    assert torch.equal(batch["mask"], mask)
    assert (batch["valid"].sum(), (batch["instances"] > 0).sum()) == (100, 1600)


def test_concurrent_jobs_decode_each_image_once(tmp_path):
    samples = read_samples(load_dataset(write_pairs(tmp_path, 5)))
    with (
        mock.patch.object(Sample, "image", autospec=True, side_effect=Sample.image) as read_image,
        ThreadPoolExecutor(3) as pool,
    ):
        caches = list(pool.map(lambda _: ImageCache(samples, Preprocess(41)), range(3)))
    assert read_image.call_count == 5
    assert all(np.array_equal(cache.get_image(4), Preprocess(41)(samples[4].image())[0]) for cache in caches)


def test_tiny_lesion_survives_downscaling(tmp_path):
    save_image(tmp_path / "a.png", make_box_mask(shape=(640, 640)))
    save_image(tmp_path / "a_mask.png", make_box_mask(321, 101, 325, 105, (640, 640)))
    _, ground_truth = ImageCache(read_samples(load_dataset(tmp_path)), Preprocess(32))[0]
    assert np.argwhere(ground_truth.regions).tolist() == [[5, 16]]


def test_normal_images_rotate_within_their_fraction(phantoms):
    data = LesionDataModule(load_dataset(phantoms), 32, normal_share=0.03)
    samples = data.get_samples("train")
    lesions = to_byte_strings(data.preprocess(sample.image())[0] for sample in samples if sample.has_lesion)
    normals = to_byte_strings(data.preprocess(sample.image())[0] for sample in samples) - lesions
    epochs = [to_byte_strings(load_epoch(data, epoch)) for epoch in range(len(normals))]
    assert all(lesions < images and len(images - lesions) == 1 for images in epochs)
    assert set().union(*epochs) == lesions | normals


def test_sampling_weights_repeat_images(phantoms):
    data = LesionDataModule(load_dataset(phantoms), 32, 1, sampling_weights={"clinic": 2, "normal": 1.5})
    counts = Counter(image.numpy().tobytes() for image in load_epoch(data, 0)[::2])  # a batch of one is doubled
    for sample in data.get_samples("train"):
        assert counts[data.preprocess(sample.image())[0].tobytes()] == (2 if sample.has_lesion else 3)
    with pytest.raises(InputError, match="got clinc: 2"):
        LesionDataModule(load_dataset(phantoms), sampling_weights={"clinc": 2})


@pytest.mark.parametrize("effect", ["scanner", "calipers", "gamma", "blur"])
def test_effects_change_each_selected_image_and_no_mask(phantoms, effect):
    plain, always, sometimes = (load_first_batch(phantoms, 96, Augmentation(**{effect: p})) for p in (0, 1, 0.5))
    assert torch.equal(plain["mask"], always["mask"])
    for before, after in zip(plain["image"].flatten(1), always["image"].flatten(1), strict=True):
        assert np.corrcoef(before, after)[0, 1] > 0.5
    assert (plain["image"] != always["image"]).flatten(1).any(dim=1).sum() >= 15
    assert 2 <= (plain["image"] != sometimes["image"]).flatten(1).any(dim=1).sum() <= 14


def test_blur_equals_opencv_with_a_sigma_for_each_image():
    image = make_speckle(0)
    blurred = blur_images(torch.tensor(image).expand(3, 1, -1, -1), np.random.default_rng(0))
    for result, sigma in zip(blurred[:, 0], np.random.default_rng(0).uniform(0.3, 1.2, 6)[3:], strict=True):
        assert np.abs(result.numpy() - cv2.GaussianBlur(image.astype("f4"), (7, 7), sigma)).max() <= 0.51


def test_contrast_is_a_gain_within_its_limit():
    images = torch.tensor([0, 50, 100], dtype=torch.uint8).expand(200, 1, 1, 3)
    black, dark, bright = adjust_intensities(images, np.random.default_rng(0), 0, 1, 0, 0.4)[:, 0, 0].int().T
    assert not black.any()
    assert (bright - 2 * dark).abs().max() <= 1
    assert 60 <= bright.min() < 63 and 137 < bright.max() <= 140


def test_fixed_epoch_length_cycles_through_every_image(phantoms):
    data = LesionDataModule(load_dataset(phantoms), 32, batch_size=4, epoch_steps=3)
    epochs = [load_epoch(data, epoch) for epoch in range(4)]
    assert [len(epoch) for epoch in epochs] == [12] * 4
    assert len(to_byte_strings(torch.cat(epochs))) == len(data.get_samples("train"))
    assert len(load_epoch(LesionDataModule(load_dataset(phantoms), 32, batch_size=4, epoch_steps=50), 0)) == 200


def test_step_budget_is_exact(phantoms):
    trainer = Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(SemanticModule(torch.nn.Conv2d(3, 1, 1)), LesionDataModule(load_dataset(phantoms), 32, 2, steps=15))
    assert (trainer.global_step, trainer.current_epoch) == (15, 10)


def test_albumentations_transforms_image_and_mask_together(phantoms):
    plain, flipped = (load_first_batch(phantoms, 32, a) for a in (None, albumentations.VerticalFlip(p=1)))
    assert all(torch.equal(plain[key].flip(-2), flipped[key]) for key in ("image", "mask"))
    cropped = load_first_batch(phantoms, 32, albumentations.Compose([albumentations.Crop(2, 4, 30, 20)]))
    assert all(torch.equal(plain[key][..., 4:20, 2:30], cropped[key]) for key in ("image", "mask"))
    noise = albumentations.Compose([albumentations.GaussNoise(p=1)])
    assert torch.equal(*(load_first_batch(phantoms, 32, noise)["image"] for _ in range(2)))
    with pytest.raises(InputError, match="remove Normalize"):
        load_first_batch(phantoms, 32, albumentations.Compose([albumentations.Normalize(0.5, 0.2)]))


def test_stretched_image_is_filled_by_reflection_and_mirrored_lesions_are_ignored(tmp_path):
    for n in range(6):
        save_image(tmp_path / f"{n}.png", np.maximum(make_box_mask(2, 10, 30, 30), 50 + n))
        save_image(tmp_path / f"{n}_mask.png", make_box_mask(2, 10, 30, 30))
    batch = load_first_batch(tmp_path, 96, Augmentation(scale=0.5, translate=0.2), resize="stretch")
    assert batch["image"].min() >= 50
    assert (batch["mask"] == 255).any()
    assert (batch["mask"][batch["image"][:, 0] == 255] > 0).all()
    assert batch["valid"].all()

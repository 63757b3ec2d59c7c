from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from bus_seg.duplicates.search import find_pairs
from bus_seg.duplicates.signatures import SIGNATURE_BYTES, compute_signature


def simulate_scan(seed, side=256, drift=0.0):
    """Return speckle over a fixed anatomy. `drift` is the fraction of scatterers replaced, as when the probe moves."""
    fields = np.random.default_rng(seed).normal(size=(2, side, side, 2))
    echo = cv2.GaussianBlur(np.sqrt(1 - drift) * fields[0] + np.sqrt(drift) * fields[1], (0, 0), 1.8, sigmaY=1.0)
    y, x = np.mgrid[:side, :side] / side
    anatomy = 1 + 0.5 * np.sin(25 * y + np.sin(5 * x))
    anatomy[np.hypot(x - 0.5, 1.5 * (y - 0.45)) < 0.15] = 0.25
    envelope = np.linalg.norm(echo, axis=2) / echo.std() * anatomy
    return np.clip(110 * envelope**0.6, 0, 255).astype(np.uint8)


def compress_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_GRAYSCALE)


def annotate(image):
    annotated = cv2.resize(image, (512, 512))
    for y, text in [(30, "GENERAL HOSPITAL L12-5"), (460, "RT BREAST 10:00 3 CM FN"), (495, "D1 1.24 cm  D2 0.87 cm")]:
        cv2.putText(annotated, text, (10, y), cv2.FONT_HERSHEY_SIMPLEX, 0.9, 255, 2)
    for y in range(20, 512, 40):
        cv2.line(annotated, (495, y), (511, y), 255, 2)
    for point in [(180, 230), (330, 230), (256, 180), (256, 280)]:
        cv2.drawMarker(annotated, point, 255, cv2.MARKER_CROSS, 16, 2)
    cv2.circle(annotated, (45, 100), 30, 200, cv2.FILLED)
    return annotated


def embed_in_screen(image, ink=230):
    screen = np.full((480, 560), 10, np.uint8)
    letters = np.random.default_rng(0).choice(list("ABDEGHKMR 0123456789"), (24, 60))
    for row, line in enumerate(letters):
        cv2.putText(screen, "".join(line), (4, 16 + 20 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.5, ink, 1, cv2.LINE_AA)
    screen[60:420, 100:460] = cv2.resize(image, (360, 360))
    return screen


def compute_signatures(images):
    with ThreadPoolExecutor(2) as pool:
        return np.stack(list(pool.map(compute_signature, images)))


@pytest.fixture(scope="module")
def originals():
    return compute_signatures(simulate_scan(seed) for seed in range(6))


COPIES = {
    "identical": lambda image: image,
    "cropped": lambda image: image[10:200, 60:250],
    "shrunk": lambda image: cv2.resize(image, (150, 150), interpolation=cv2.INTER_AREA),
    "enlarged": lambda image: cv2.resize(image, (2000, 2000)),
    "stretched": lambda image: cv2.resize(image, (400, 300)),
    "recompressed": lambda image: compress_jpeg(image, 20),
    "relit": lambda image: (180 * (image / 255) ** 1.6 + 20).astype(np.uint8),
    "annotated": annotate,
    "on a screen": embed_in_screen,
    "next frame": lambda _: np.roll(simulate_scan(2, drift=0.1), (3, 6), axis=(0, 1)),
    "several edits": lambda image: compress_jpeg(annotate(image[20:, :230] // 2 + 30), 60),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copy_pairs_with_its_original_only(originals, kind):
    copy = compute_signatures([COPIES[kind](simulate_scan(2))])
    assert find_pairs(np.vstack([originals, copy])).tolist() == [[2, 6]]
    assert find_pairs(originals, copy).tolist() == [[2, 0]]


@pytest.mark.parametrize("side", [128, 256])
def test_same_anatomy_with_other_speckle_is_no_duplicate(side):
    assert len(find_pairs(compute_signatures(simulate_scan(seed, side) for seed in range(10)))) == 0


@pytest.mark.parametrize(
    "graphics", [annotate, embed_in_screen, lambda image: compress_jpeg(embed_in_screen(image, ink=80), 60)]
)
def test_shared_graphics_make_no_duplicate(graphics):
    signatures = compute_signatures(graphics(simulate_scan(seed)) for seed in range(4))
    assert len(find_pairs(signatures)) == 0
    assert len(find_pairs(signatures[:1], signatures[1:2])) == 0


def test_many_exact_copies_do_not_hide_a_crop(originals):
    signatures = np.repeat([originals[0], compute_signature(simulate_scan(0)[:200, 50:])], 8, axis=0)
    pairs = find_pairs(signatures)
    assert any(i < 8 <= j for i, j in pairs)
    assert set(pairs.ravel()) == set(range(16))


def test_search_across_sets_ignores_pairs_inside_each(originals):
    assert find_pairs(originals[[0, 0, 1]], originals[[2, 1, 2]]).tolist() == [[2, 1]]


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (9, 9), (1, 4000), (3000, 200), (300, 400)])
def test_any_image_has_a_signature(shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    signatures = compute_signatures([noise, np.zeros(shape, np.uint8), np.full(shape, 255, np.uint8)])
    assert (signatures.shape, signatures.dtype) == ((3, SIGNATURE_BYTES), np.uint8)
    assert len(find_pairs(signatures)) == 0


def test_too_few_images_give_no_pairs(originals):
    none, one = originals[:0], originals[:1]
    for arguments in [(none,), (one,), (none, one), (one, none), (none, none)]:
        assert find_pairs(*arguments).shape == (0, 2)


def test_signature_is_compact_and_the_same_in_any_thread(originals):
    assert SIGNATURE_BYTES <= 16_000
    assert np.array_equal(compute_signature(simulate_scan(3)), originals[3])

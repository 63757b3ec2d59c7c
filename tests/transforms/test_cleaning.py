from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from bus_seg.simulate.phantom import write_lexicon, write_phantoms
from bus_seg.transforms.cleaning import find_scan_area, remove_marks

HEIGHT, WIDTH = 300, 400
LEFT, TOP = 150, 90
BOX = (LEFT, TOP, LEFT + WIDTH, TOP + HEIGHT)


def make_tissue():
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(HEIGHT, WIDTH)), (0, 0), sigmaX=2.5, sigmaY=1.2)
    return np.clip(90 + 20 * noise / noise.std(), 0, 255).astype(np.uint8)


def draw_text(image, text, x, y, scale=0.55):
    cv2.putText(image, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, scale, 230, 1, cv2.LINE_AA)


def make_screen_capture(scan, background=0, banner=50):
    screen = np.full((480, 640), background, np.uint8)
    screen[:banner] = 70
    draw_text(screen, "GENERAL HOSPITAL   ID 004217   12:41:07", 10, 30)
    draw_text(screen, "LT BREAST 2:00", LEFT, 440)
    for y in range(120, 300, 20):
        draw_text(screen, "Gn 60 dB", 10, y)
    screen[TOP : TOP + HEIGHT : 30, 562:570] = 220
    screen[100:250, 600:620] = np.linspace(255, 0, 150)[:, None]
    cv2.circle(screen, (50, 430), 25, 180, cv2.FILLED)
    screen[TOP : TOP + HEIGHT, LEFT : LEFT + WIDTH] = scan
    return screen


def make_shadowed_scan(columns):
    scan = make_tissue()
    scan[12:, columns] = 0
    return scan


def make_fading_scan():
    return (make_tissue() * np.clip(np.linspace(2.5, -1.5, HEIGHT), 0, 1)[:, None] ** 4).astype(np.uint8)


@pytest.mark.parametrize(("background", "banner"), [(0, 50), (16, 50), (40, 50), (0, TOP)])
def test_finds_the_scan_on_a_screen(background, banner):
    assert find_scan_area(make_screen_capture(make_tissue(), background, banner)) == BOX


def test_finds_the_scan_in_a_jpeg():
    data = cv2.imencode(".jpg", make_screen_capture(make_tissue()), [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    assert find_scan_area(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE)) == pytest.approx(BOX, abs=8)


@pytest.mark.parametrize("columns", [slice(0, 120), slice(140, 260), slice(280, None)])
def test_black_shadow_is_kept(columns):
    assert find_scan_area(make_shadowed_scan(columns)) == (0, 0, WIDTH, HEIGHT)
    assert find_scan_area(make_screen_capture(make_shadowed_scan(columns))) == BOX


def test_scan_that_fades_out_is_not_cropped_below():
    assert find_scan_area(make_fading_scan()) == (0, 0, WIDTH, HEIGHT)
    assert find_scan_area(make_screen_capture(make_fading_scan())) == (*BOX[:3], 480)


def test_both_halves_of_a_dual_view_are_kept():
    scan = make_tissue()
    scan[:, 190:210] = 0
    assert find_scan_area(make_screen_capture(scan)) == BOX


def test_screen_without_a_scan_is_not_cropped():
    assert find_scan_area(make_screen_capture(0)) == (0, 0, 640, 480)


def draw_calipers(image):
    cv2.drawMarker(image, (100, 120), 225, cv2.MARKER_CROSS, 15, 2)
    cv2.drawMarker(image, (260, 170), 225, cv2.MARKER_TILTED_CROSS, 13, 1)


def draw_dotted_line(image):
    for x, y in np.linspace((100, 120), (260, 170), 30).astype(int):
        image[y : y + 2, x : x + 2] = 225


def draw_label(image):
    draw_text(image, "RT 10:00 3 CM", 60, 250, scale=0.7)


def draw_dim_box(image):
    cv2.rectangle(image, (60, 50), (330, 220), 145, 1)


@pytest.mark.parametrize("draw", [draw_calipers, draw_dotted_line, draw_label, draw_dim_box])
def test_marks_are_filled_from_the_tissue_around_them(draw):
    clean, marked = make_tissue(), make_tissue()
    draw(marked)
    before = marked.copy()
    cleaned = remove_marks(marked)
    drawn = marked != clean
    error = cv2.absdiff(cleaned, clean)
    assert error[drawn].mean() < 15
    assert (error[drawn] > 50).mean() < 0.02
    assert not error[cv2.dilate(drawn.astype(np.uint8), np.ones((13, 13), np.uint8)) == 0].any()
    assert np.array_equal(marked, before)


def test_skin_fascia_and_calcifications_are_preserved():
    echoes = np.zeros((HEIGHT, WIDTH), np.uint8)
    echoes[10:13] = 255
    cv2.line(echoes, (0, 230), (WIDTH, 200), 255, 2)
    scan = make_tissue()
    scan[80:160, 120:280] //= 5
    for x in (150, 190, 240):
        cv2.circle(echoes, (x, 120), 3, 255, cv2.FILLED)
    scan = np.maximum(scan, cv2.GaussianBlur(echoes, (0, 0), sigmaX=2, sigmaY=0.7))
    assert scan[120, 150] > 200
    assert np.array_equal(remove_marks(scan), scan)


def test_fascia_that_ends_at_a_black_border_is_preserved():
    scan = make_tissue()
    scan[100:104] = 220
    scan[:, :40] = 0
    assert np.array_equal(remove_marks(scan), scan)


@pytest.mark.parametrize("simulate", [write_phantoms, write_lexicon])
def test_phantoms_need_no_cleaning(tmp_path, simulate):
    simulate(tmp_path, cases=20)
    images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in (tmp_path / "images").iterdir()]
    assert all(find_scan_area(image) == (0, 0, *image.shape[::-1]) for image in images)
    assert np.mean([(remove_marks(image) != image).mean() for image in images]) < 0.001


@pytest.mark.parametrize("shape", [(1, 1), (2, 500), (500, 3), (32, 32), (33, 47), (200, 300)])
@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_blank_and_tiny_images_pass_through(shape, intensity):
    image = np.full(shape, intensity, np.uint8)
    assert find_scan_area(image) == (0, 0, shape[1], shape[0])
    assert np.array_equal(remove_marks(image), image)


def test_threads_and_read_only_views_give_the_same_result():
    screen = make_screen_capture(make_tissue())
    view = np.dstack([screen] * 3)[..., 1]
    view.flags.writeable = False
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(find_scan_area, [view] * 4)) == {BOX}
        np.testing.assert_equal(list(pool.map(remove_marks, [view] * 4)), [remove_marks(screen)] * 4)

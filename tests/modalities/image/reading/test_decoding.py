"""The file reader and the export's `encoded` signature give the same pixels for the same file."""

import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from mtd_tf.modalities.image.parts import image_signatures
from mtd_tf.modalities.image.reading.orientation import PILLOW_VERSION
from mtd_tf.modalities.image.reading.reader import file_sizes, read_images
from mtd_tf.modalities.image.settings import ImageSettings
from tests.serving.c_loader import answers_from_cpp

COLOUR, GREY = (9, 14, 3), (28, 28, 1)
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}


def encoded_signature(shape, **settings):
    signature = image_signatures(tf.TensorSpec((None, *shape), tf.uint8), ImageSettings(**settings))[
        "encoded"
    ]
    return tf.function(signature.prepare, autograph=False).get_concrete_function(signature.specs)


@pytest.fixture(scope="module")
def served():
    graphs = {shape: encoded_signature(shape) for shape in (COLOUR, GREY)}
    return lambda file, shape=COLOUR: graphs[shape]({"inputs": tf.constant([file])}).numpy()[0]


@pytest.fixture
def read(tmp_path):
    def pixels(file, shape=COLOUR):
        (tmp_path / "image.png").write_bytes(file)
        return read_images(tmp_path, ImageSettings(size=shape[:2], channels=shape[2]), labelled=False).x[0]

    return pixels


@pytest.fixture
def agree(served, read):
    def check(file):
        for shape in (COLOUR, GREY):
            np.testing.assert_array_equal(served(file, shape), read(file, shape))

    return check


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def saved(pixels, kind, mode=None, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, kind, **options)
    return file.getvalue()


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(samples, depth=8, colour_type=2, before=b"", after=b""):
    """Written here, since Pillow cannot write most of the layouts."""
    bits = (samples[..., None].astype(int) >> np.arange(depth)[::-1]) & 1
    rows = np.pad(np.packbits(bits.reshape(len(samples), -1), axis=1), ((0, 0), (1, 0)))
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", *samples.shape[1::-1], depth, colour_type))
    pixels = chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")


def exif(orientation, order=">"):
    head = (b"MM\0*" if order == ">" else b"II*\0") + struct.pack(f"{order}IxxxxH", 12, 2)
    entries = struct.pack(f"{order}HHI4sHHIHxx", 0x010F, 2, 4, b"abc\0", 0x0112, 3, 1, orientation)
    return head + entries + bytes(4)


def jpeg_with(*segments):
    file = saved(noise(11, 17, 3), "JPEG")
    parts = (b"\xff" + marker + struct.pack(">H", len(content) + 2) + content for marker, content in segments)
    return file[:2] + b"".join(parts) + file[2:]


@pytest.mark.parametrize(("colour_type", "depth"), [(kind, d) for kind in DEPTHS for d in DEPTHS[kind]])
def test_every_layout_of_png_is_read_alike_and_as_the_standard_says(agree, read, colour_type, depth):
    rng, top = np.random.default_rng(depth), 2**depth - 1
    for is_keyed in (False, True):
        samples = rng.integers(top + 1, size=(*COLOUR[:2], SAMPLES[colour_type]))
        shares, alpha, extra = samples / top, 1.0, b""
        if colour_type == 3:
            palette = rng.integers(256, size=(top + 1, 4), dtype=np.uint8)
            extra, shares = chunk(b"PLTE", palette[:, :3].tobytes()), palette[samples[..., 0], :3] / 255
            if is_keyed:
                extra, alpha = extra + chunk(b"tRNS", palette[:, 3].tobytes()), palette[samples, 3] / 255
        elif colour_type > 3:
            shares, alpha = shares[..., :-1], shares[..., -1:]
        elif is_keyed:
            extra = chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
            alpha = (samples != samples[0, 0]).any(axis=-1, keepdims=True)
        file = png(samples, depth, colour_type, extra + chunk(b"gAMA", struct.pack(">I", 100_000)))
        agree(file)
        assert np.abs(read(file) - 255 * (1 + (shares - 1) * alpha)).max() <= (2 if depth == 16 else 0.5)


def test_every_level_at_every_opacity_is_put_on_white_alike(read):
    file = png(np.stack(np.mgrid[:256, :256], axis=-1), colour_type=4)
    pixels = encoded_signature((256, 256, 1))({"inputs": tf.constant([file])})[0]
    np.testing.assert_array_equal(pixels, read(file, (256, 256, 1)))


def test_any_size_is_resized_alike(agree):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 5.5, (60, 2))).astype(int).tolist()
    for seed, size in enumerate(
        [*sizes, (28, 28), (28, 56), (9, 5), (3000, 3), (2, 3000), (700, 900), (1200, 500)]
    ):
        agree(saved(noise(*size, 3, seed=seed), "PNG", compress_level=0))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpegs_are_read_alike(agree, progressive):
    rng = np.random.default_rng(0)
    for seed in range(24):
        pixels, mode = noise(*rng.integers(1, 50, 2), 3, seed=seed), "L" if seed % 4 == 0 else "RGB"
        options = {"quality": int(rng.integers(5, 101)), "subsampling": seed % 3, "progressive": progressive}
        agree(saved(pixels, "JPEG", mode, **options))


def files_turned(orientation):
    pixels, tiff = noise(11, 17, 3), exif(orientation)
    profile = f"\nexif\n{len(tiff) + 6:8}\n457869660000\n{tiff.hex()}\n".encode()
    xmp = f'<x é="1" tiff:Orientation="{orientation}"/>'.encode()
    element = f"<tiff:Orientation>{orientation}</tiff:Orientation>".encode()
    for order in "<>":
        yield jpeg_with((b"\xe1", b"Exif\0\0" + exif(orientation, order)))
        yield png(pixels, before=chunk(b"eXIf", exif(orientation, order)))
    yield png(pixels, after=chunk(b"eXIf", tiff))
    yield png(pixels, before=chunk(b"tEXt", b"Raw profile type exif\0" + profile))
    yield png(pixels, after=chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)))
    yield png(pixels, before=chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp))
    yield png(pixels, before=chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(element)))
    if PILLOW_VERSION >= (11, 2):
        yield jpeg_with((b"\xe1", b"http://ns.adobe.com/xap/1.0/\0" + xmp))
    # Padding, a comment that looks like EXIF, and XMP that EXIF overrules.
    decoy, overruled = b"Exif\0\0" + exif(3), b'http://ns.adobe.com/xap/1.0/\0tiff:Orientation="6"'
    yield jpeg_with((b"\xff\xfe", decoy), (b"\xe1", overruled), (b"\xe1", b"Exif\0\0" + tiff))


@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_wherever_its_orientation_is_written(agree, read, tmp_path, orientation):
    for file in files_turned(orientation):
        agree(file)
        turned = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert turned.size == ((11, 17) if 5 <= orientation <= 8 else (17, 11))
        np.testing.assert_array_equal(read(file), turned.resize(COLOUR[1::-1], Image.Resampling.BILINEAR))
        assert file_sizes(tmp_path) == {turned.size[::-1]: 1}


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_exif_data_that_is_cut_short_is_read_alike(agree):
    for length in range(8, len(exif(6))):
        agree(jpeg_with((b"\xe1", b"Exif\0\0" + exif(6)[:length])))


def test_broken_exif_data_beside_xmp_is_read_alike(agree):
    xmp = b'http://ns.adobe.com/xap/1.0/\0tiff:Orientation="6"'
    for broken in (b"", b"MM\0*", b"not a header"):
        agree(jpeg_with((b"\xe1", b"Exif\0\0" + broken), (b"\xe1", xmp)))


@pytest.mark.parametrize("kind", ["PNG", "MPO"])
def test_of_several_frames_the_first_is_read(agree, read, kind):
    first, second = noise(9, 14, 3), Image.fromarray(noise(9, 14, 3, seed=1))
    file = saved(first, kind, save_all=True, append_images=[second])
    agree(file)
    np.testing.assert_array_equal(read(file), read(saved(first, kind)))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (saved(noise(9, 9, 3), "JPEG", "CMYK"), "CMYK JPEG is not accepted"),
        (saved(noise(9, 9, 3), "TIFF"), "PNG or JPEG"),
        (b"", "PNG or JPEG"),
        (saved(noise(64, 64, 3), "JPEG")[:-900], "Invalid JPEG"),
        (saved(noise(64, 64, 3), "JPEG", progressive=True)[:-900], "Invalid JPEG"),
        (saved(noise(64, 64, 3), "PNG")[:-900], "Invalid PNG"),
        (jpeg_with(*[(b"\xe1", b"Exif\0\0")] * 2001), "at most 2,000 parts"),
    ],
    ids=["cmyk", "tiff", "empty", "cut jpeg", "cut progressive jpeg", "cut png", "endless"],
)
def test_the_export_refuses_what_it_cannot_read_exactly(served, file, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        served(file)


def test_the_loader_of_tf_serving_gives_the_same_pixels(read, tmp_path_factory):
    files = [*files_turned(7), saved(noise(30, 8), "PNG", "1"), saved(noise(600, 500, 4), "PNG")]
    graph, folder = encoded_signature(GREY), tmp_path_factory.mktemp("export")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def pixels(inputs):
        return {"pixels": tf.reshape(tf.cast(graph({"inputs": inputs}), tf.int64), [-1])}

    tf.saved_model.save(tf.Module(), folder, signatures=pixels)
    answer = answers_from_cpp(folder, {"inputs": np.array(files, object)})
    assert answer.get("pixels") == np.ravel([read(file, GREY) for file in files]).tolist(), answer.get(
        "error"
    )


@pytest.mark.parametrize(
    ("crop", "interpolation"), [(0.875, "bilinear"), (0.95, "bicubic"), (None, "keras"), (1, "nearest")]
)
def test_each_crop_and_interpolation_is_served_as_it_is_read(tmp_path, crop, interpolation):
    rng, graph = np.random.default_rng(0), encoded_signature(COLOUR, crop=crop, interpolation=interpolation)
    settings = ImageSettings(size=COLOUR[:2], channels=3, crop=crop, interpolation=interpolation)
    for size in [(1, 1), (9, 14), *rng.integers(2, 90, (12, 2))]:
        pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "image.png")
        found = read_images(tmp_path, settings, labelled=False).x
        np.testing.assert_array_equal(
            graph({"inputs": tf.constant([(tmp_path / "image.png").read_bytes()])}), found
        )
        if interpolation == "keras":
            assert np.abs(tf.image.resize(pixels, COLOUR[:2]) - found[0]).max() <= 0.5


def test_a_crop_keeps_the_centre_as_imagenet_pipelines_do(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(256, 340, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    found = read_images(tmp_path, ImageSettings(size=(224, 224), crop=0.875), labelled=False).x[0]
    np.testing.assert_array_equal(found, pixels[16:240, 58:282])

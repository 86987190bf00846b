from PIL import Image

from tests.networks import blobs


def write_sample(folder):
    for number, (pixels, label) in enumerate(zip(*blobs((10, 12, 3)), strict=True)):
        path = folder / "pictures" / ("=cat", "dog", "-1")[label] / f"{number:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder / "pictures"

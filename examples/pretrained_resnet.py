"""Saves timm's ImageNet ResNet-18 as a plain Keras model, to start a pool from.

    pip install huggingface_hub safetensors
    python examples/pretrained_resnet.py resnet18.keras --size 32

The weights are `timm/resnet18.a1_in1k`, from Wightman et al., "ResNet strikes back". They expect
`--preprocess imagenet`. Its blocks end in the layers `block_1` to `block_8`.
"""

import click
import keras
import numpy as np
from keras import layers

WIDTHS = (64, 128, 256, 512)
LEAST_SIDE = 64
"""The network shrinks an image 32 times, so it first enlarges one that is smaller than this."""


def resnet18(weights: dict[str, np.ndarray], size: int) -> keras.Model:
    """The network of He et al., with `weights` under PyTorch's names."""

    def convolved(x: keras.KerasTensor, conv: str, norm: str, stride: int = 1) -> keras.KerasTensor:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        side, padding = len(kernel), "same"
        if stride > 1:  # PyTorch pads both sides alike, and Keras does not.
            x, padding = layers.ZeroPadding2D(side // 2)(x), "valid"
        convolution = layers.Conv2D(kernel.shape[-1], side, stride, padding, use_bias=False)
        normalisation = layers.BatchNormalization(epsilon=1e-5)
        x = normalisation(convolution(x))
        convolution.set_weights([kernel])
        normalisation.set_weights(
            [weights[f"{norm}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")]
        )
        return x

    images = keras.Input((size, size, 3))
    x = layers.Resizing(LEAST_SIDE, LEAST_SIDE)(images) if size < LEAST_SIDE else images
    x = layers.ReLU()(convolved(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for number in range(2 * len(WIDTHS)):
        block = f"layer{number // 2 + 1}.{number % 2}"
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        branch = layers.ReLU()(convolved(x, f"{block}.conv1", f"{block}.bn1", stride))
        branch = convolved(branch, f"{block}.conv2", f"{block}.bn2")
        skip = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride > 1 else x
        x = layers.ReLU(name=f"block_{number + 1}")(layers.Add()([skip, branch]))
    logits = layers.Dense(1000)
    model = keras.Model(images, logits(layers.GlobalAveragePooling2D()(x)), name="resnet18")
    logits.set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    return model


@click.command(help=__doc__)
@click.argument("out")
@click.option(
    "--size", default=224, help="The side of the images that it will take. Give no more than yours have."
)
def main(out: str, size: int) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    resnet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), size).save(out)


if __name__ == "__main__":
    main()

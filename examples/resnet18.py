"""ResNet-18 with oneDNN's convolutions, and everything else as fused functions and views.

The activations stay in the layouts that oneDNN prefers, from the first layer to the last.
Needs: pip install '.[onednn]' torch huggingface_hub. It downloads the weights (47 MB).
"""

import statistics
import time

import numpy as np
import torch
import torch.nn.functional as functional
from huggingface_hub import hf_hub_download

import ndlayout as nl

EPSILON = 1e-5
BLOCKS = [f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)]


@nl.fuse
def relu_of_sum(*terms):
    return nl.maximum(sum(terms[1:], terms[0]), 0)


@nl.fuse
def max_pool(framed):
    """3x3 with stride 2, of an input that has a frame of one pixel: the largest of nine views."""
    height, width = framed.shape[2:]
    largest = -nl.inf
    for row in range(3):
        for column in range(3):
            view = framed[..., row : height - 2 + row : 2, column : width - 2 + column : 2]
            largest = nl.maximum(largest, view)
    return largest


@nl.fuse
def fold_batch_norm(filters, weight, bias, mean, variance):
    scale = weight / nl.sqrt(variance + EPSILON)
    return filters * scale[:, None, None, None], bias - mean * scale


def norm_parameters(weights, name):
    return [weights[f"{name}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]


class ResNet18:
    def __init__(self, weights, input_shape):
        def layer(conv, norm, shape, stride):
            filters, bias = fold_batch_norm(
                weights[f"{conv}.weight"], *norm_parameters(weights, norm)
            )
            options = {"input_shape": shape, "stride": stride, "padding": filters.shape[-1] // 2}
            return nl.onednn.Conv2d(filters, bias, **options)

        self.stem = layer("conv1", "bn1", input_shape, 2)
        n, c, h, w = self.stem.dst_layout.shape
        # After ReLU nothing is below zero, so zeros serve as the pooling's frame.
        self.framed = nl.zeros(
            (n, c, h + 2, w + 2), dtype="float32", layout=self.stem.dst_layout.format
        )
        self.inside = self.framed[..., 1:-1, 1:-1]

        shape, self.blocks = (n, c, (h + 1) // 2, (w + 1) // 2), []
        for name in BLOCKS:
            shrinks = f"{name}.downsample.0.weight" in weights
            first = layer(f"{name}.conv1", f"{name}.bn1", shape, 1 + shrinks)
            skip = (
                layer(f"{name}.downsample.0", f"{name}.downsample.1", shape, 2) if shrinks else None
            )
            shape = first.dst_layout.shape
            self.blocks.append((first, layer(f"{name}.conv2", f"{name}.bn2", shape, 1), skip))
        self.head = nl.onednn.Linear(
            weights["fc.weight"], weights["fc.bias"], input_shape=shape[:2]
        )

    def __call__(self, image):
        relu_of_sum(self.stem(image), out=self.inside)
        x = max_pool(self.framed, layout=self.blocks[0][0].src_layout)
        for first, second, skip in self.blocks:
            x = relu_of_sum(second(relu_of_sum(first(x))), skip(x) if skip else x)
        return self.head(x.mean((2, 3)))


@torch.inference_mode()
def with_pytorch(weights, x):
    def layer(x, conv, norm, stride):
        filters = weights[f"{conv}.weight"]
        weight, bias, mean, variance = norm_parameters(weights, norm)
        x = functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        return functional.batch_norm(x, mean, variance, weight, bias, eps=EPSILON)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in BLOCKS:
        shrinks = f"{name}.downsample.0.weight" in weights
        skip = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = layer(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu()
        x = (layer(x, f"{name}.conv2", f"{name}.bn2", 1) + skip).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def milliseconds(call):
    time.sleep(0.1)  # for the other side's threads to stop spinning
    times = []
    for _ in range(15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main():
    weights = nl.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    tensors = {name: torch.from_dlpack(array) for name, array in weights.items()}
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    model = ResNet18(weights, pixels.shape)
    image, tensor = nl.asarray(pixels).to(model.stem.src_layout), torch.from_numpy(pixels)

    error = float(abs(model(image) - with_pytorch(tensors, tensor)).max())
    if not error < 1e-3:
        raise SystemExit(f"the logits differ by {error:.1e}")
    layouts = {conv.src_layout.format for block in model.blocks for conv in block if conv}
    print(f"The logits agree to {error:.1e}. Activations are {' and '.join(sorted(layouts))}.")
    version = ".".join(map(str, nl.onednn.version()))
    print(f"ndlayout with oneDNN {version}: {milliseconds(lambda: model(image)):.1f} ms")
    print(
        f"PyTorch {torch.__version__}: {milliseconds(lambda: with_pytorch(tensors, tensor)):.1f} ms"
    )


if __name__ == "__main__":
    main()

"""Feeds NV12 frames to an ONNX Runtime session through one buffer, and maps its answer back.

The model is small enough to build here: it finds the reddest place in a 320 x 320 letterbox.
Needs: pip install . onnx onnxruntime
"""

import numpy as np
import onnxruntime
from onnx import parser

import ndlayout as nl

FRAME, SIZE = (720, 1280), (320, 320)
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
reddest (float[1, 3, 320, 320] image) => (int64[1] place)
<float[1, 3, 1, 1] redness = {1, -0.5, -0.5}>
{
    red = Conv(image, redness)
    smooth = AveragePool<kernel_shape = [9, 9], pads = [4, 4, 4, 4]>(red)
    flat = Flatten(smooth)
    place = ArgMax<axis = 1, keepdims = 0>(flat)
}
"""


def camera(count):
    """Grey NV12 frames in which a red square moves, each with the square's centre."""
    height, width = FRAME
    for number in range(count):
        x, y = 100 + 200 * number, 80 + 100 * number
        frame = np.full((height * 3 // 2, width), 128, np.uint8)
        frame[y - 16 : y + 16, x - 16 : x + 16] = 81
        frame[height + y // 2 - 8 : height + y // 2 + 8, x - 16 : x + 16] = [90, 240] * 16
        yield frame, (x, y)


def main():
    session = onnxruntime.InferenceSession(parser.parse_model(MODEL).SerializeToString())
    tensor = nl.empty((1, 3, *SIZE), dtype="float32")
    binding = session.io_binding()
    binding.bind_ortvalue_input("image", onnxruntime.OrtValue.ortvalue_from_numpy(tensor.physical))
    binding.bind_output("place")
    where = nl.image.placement(FRAME, SIZE, fit="letterbox")

    for frame, truth in camera(6):
        # One pass writes the bytes that the session is bound to.
        nl.image.to_tensor(frame, pixel="nv12", size=SIZE, fit="letterbox", fill=114, out=tensor)
        session.run_with_iobinding(binding)
        row, column = divmod(binding.copy_outputs_to_cpu()[0].item(), SIZE[1])
        x, y = where.to_frame([column + 0.5, row + 0.5])
        print(f"the square at {truth} was found at ({x:.0f}, {y:.0f})")


if __name__ == "__main__":
    main()

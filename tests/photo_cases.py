"""Cases for the routines that resample with wide filters."""

import numpy as np
from onnx import helper
from routine_cases import case

from stretto.nets import net_entries


@case(("linear", "half_pixel", 0), ("cubic", "align_corners", 1))
def antialiased_resize(g, mode, coordinates, excludes):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "exclude_outside": excludes, "antialias": 1}
    if mode == "cubic":
        return g.Resize(g.image(1, 2, 3, 150), "", "", g.ints(2, 21), axes=[2, 3], **options)
    y = g.Resize(g.image(2, 5, 50, 7), "", g.const([1, 1, 0.375, 2.5]), **options)
    return g.Relu(g.Add(y, g.weight(5, 1, 1)))


@case()
def photo(g):
    """Shrunk, cropped at the sides and padded above and below."""
    net = [
        {"type": "resize", "size": [13, 30], "fit": "stretch", "mode": "bicubic"},
        {"type": "crop", "padding_color": [1, 20, 200]},
        {"type": "channels", "order": "bgr"},
        {"type": "normalize", "mean": [0.1, 0.2, 0.3]},
    ]
    finish = g.finish

    def with_net(outputs):
        model, _ = finish(outputs)
        helper.set_model_props(model, net_entries(net, None))
        return model, {"photo": g.rng.integers(0, 256, (2, 41, 70, 3), np.uint8)}

    g.finish = with_net
    return g.Abs(g.tensor(2, 3, 19, 21))

from stretto.onnxruntime import *  # noqa: F403
from stretto.onnxruntime.errors import *  # noqa: F403

"""A plug-in for LRN, the normalisation of AlexNet and GoogLeNet, which Stretto itself leaves to NumPy."""

import stretto
from stretto.language import Variable, ceil_div, constant, exp, fma, log, loop, maximum, minimum, product, sqrt, vectors


class ResponseNorm(stretto.Routine):
    """y = x / (bias + alpha · the mean of x² over ``size`` neighbouring channels) ^ beta"""

    name = "lrn"
    ops = ("LRN",)

    def params_recipe(self):
        if self.layer.output.dtype != "float32":
            return None
        return {"power": ["roots", "log"] if self.layer.attrs["beta"] == 0.75 else ["log"], "band": [8, 32]}

    def compile(self, forward):
        alpha, beta, bias, size = (self.layer.attrs[name] for name in ("alpha", "beta", "bias", "size"))
        (batch, channels, *space), band = self.layer.output.dims, self.params["band"]
        bands = ceil_div(channels, band)
        with forward.kernel("lrn", tasks=batch * bands) as kernel:
            x, y = kernel.read(self.layer.input(0)), kernel.write(self.layer.output)
            (sample, part), depth = divmod(kernel.task, kernel.size(bands)), kernel.size(channels)
            for channel in loop(part * band, minimum((part + 1) * band, depth)):
                first, stop = maximum(channel - (size - 1) // 2, 0), minimum(channel + size // 2 + 1, depth)
                for pixel, count in vectors(kernel.size(product(space))):
                    squares = Variable(constant(0.0, lanes=self.cpu.lanes))
                    for neighbour in loop(first, stop):
                        value = (x.at(sample, neighbour) + pixel).load(count=count)
                        squares.value = fma(value, value, squares.value)
                    base = fma(squares.value, alpha / size, bias)
                    power = sqrt(base * sqrt(base)) if self.params["power"] == "roots" else exp(log(base) * beta)
                    value = (x.at(sample, channel) + pixel).load(count=count)
                    (y.at(sample, channel) + pixel).store(value / power, count)

"""Build the models and inputs that sequences.py decodes with, in the environment of zoo.py.

    ~/export-env/bin/pip install piper-tts scipy
    ~/export-env/bin/python decoders.py

GPT-2 is exported with its cache of keys and values. Whisper-tiny is the published ONNX export, which also returns
every attention weight; whisper_lean is the same without those outputs. Piper speaks the sentences that it hears.
"""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from zoo import build

TEXTS = [
    "The old lighthouse keeper climbed the stairs every evening, counted the ships in the bay, and wrote their "
    "names in a small green book that nobody else had ever been allowed to read.",
    "To make good bread you need flour, water, salt and time. Mix the dough in the morning, leave it in a warm "
    "place until it has doubled, and bake it in a very hot oven for about forty minutes.",
    "Scientists have long wondered why some birds travel so far each year, and how they find their way home.",
]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def gpt2(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

        def forward(self, tokens, mask, positions, *past):
            cache = DynamicCache(list(zip(past[::2], past[1::2])))
            logits = self.module(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    np.savez(folder / "inputs.npz", *(np.array([tokenizer(text).input_ids]) for text in TEXTS))
    parts = [f"{layer}.{kind}" for layer in range(12) for kind in ("key", "value")]
    inputs = {"input_ids": "length", "attention_mask": "total", "position_ids": "length"}
    inputs |= {f"past_key_values.{part}": "past" for part in parts}
    outputs = {"logits": "length"} | {f"present.{part}": "total" for part in parts}
    axes = {name: {0: "batch", 2 if "." in name else 1: size} for name, size in (inputs | outputs).items()}
    example = (*(torch.ones(2, n, dtype=torch.int64) for n in (3, 8, 3)), *(torch.randn(2, 12, 5, 64) for _ in parts))
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(Step().eval(), example, folder / "model.onnx", **names, opset_version=17, dynamo=False)


def spectrograms() -> list[np.ndarray]:
    from piper import PiperVoice
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
    listen = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    sounds = (np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)]) for text in TEXTS)
    resampled = (resample_poly(sound, 16_000, voice.config.sample_rate) for sound in sounds)
    return [listen(sound, sampling_rate=16_000, return_tensors="np").input_features for sound in resampled]


def drop_attention_outputs(graph: onnx.GraphProto) -> None:
    count = sum("attentions" not in output.name for output in graph.output)  # They come last.
    del graph.output[count:]
    for node in (node for node in graph.node if node.op_type == "If"):
        del node.output[count:]
        for branch in node.attribute:
            del branch.g.output[count:]


def whisper(is_lean: bool, folder: Path) -> None:
    np.savez(folder / "inputs.npz", *spectrograms())
    for source, target in (("encoder_model", "encoder"), ("decoder_model_merged", "model")):
        model = onnx.load(hf_hub_download("Xenova/whisper-tiny", f"onnx/{source}.onnx"))
        if is_lean:
            drop_attention_outputs(model.graph)
        onnx.save(model, folder / f"{target}.onnx")


if __name__ == "__main__":
    build({"gpt2_cached": gpt2, "whisper": partial(whisper, False), "whisper_lean": partial(whisper, True)}, [])

"""Classifies a photograph with weights that Rust maps and pixels that Rust decodes.

`make example-resnet` runs this, and downloads 47 MB of weights. Usage: classify.py [PHOTOGRAPH]
"""

import sys
from pathlib import Path

import dlferry_resnet
import skimage.data
import timm
import torch
from huggingface_hub import hf_hub_download

MODEL = "timm/resnet18.a1_in1k"
CAT = Path(skimage.data.__file__).parent / "chelsea.png"


def weights_path() -> str:
    return hf_hub_download(MODEL, "model.safetensors")


def mapped_model() -> torch.nn.Module:
    """Returns the network with its parameters in the mapped file."""
    with torch.device("meta"):
        model = timm.create_model("resnet18.a1_in1k")
    model.load_state_dict(dlferry_resnet.map_weights(weights_path()), assign=True)
    return model.eval()


@torch.inference_mode()
def logits(model: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    """Takes `uint8` H x W x 3."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(transform(pixels.permute(2, 0, 1) / 255)[None])[0]


def main() -> None:
    pixels = dlferry_resnet.decode(sys.argv[1] if len(sys.argv) > 1 else CAT)
    chances, classes = logits(mapped_model(), pixels).softmax(0).topk(3)
    for chance, index in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {timm.data.ImageNetInfo().index_to_description(index)}")


if __name__ == "__main__":
    main()

"""Some of timm's models, one of each family."""

from functools import partial

import timm
import torch

CLASSES = 211
NAMES = (
    "beit_base_patch16_224 convnext_atto deit_tiny_distilled_patch16_224 densenet121 "
    "efficientnet_b0 eva02_tiny_patch14_224 levit_128s maxvit_pico_rw_256 mixer_s32_224 "
    "mobilenetv3_small_050 pvt_v2_b0 regnetx_002 resnet18 swin_tiny_patch4_window7_224 vgg11 "
    "vit_tiny_patch16_224"
)


def list_models():
    def run(model):
        return model.eval()(torch.randn(1, *model.default_cfg["input_size"]))

    for name in NAMES.split():
        yield name, partial(timm.create_model, name, num_classes=CLASSES), run, (CLASSES,), ()

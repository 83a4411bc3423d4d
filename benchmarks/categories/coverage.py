"""One small model from each of timm's families at keep_macs=0.5: whether it gets there, and what stops it if not."""

import time
from collections.abc import Iterator
from contextlib import suppress

import timm
import torch
from torch import nn

from benchmarks.catalogue import Row
from prune_kit import Pruner
from prune_kit.graph.tracer import count_macs

NEEDS_GPU = False
# deepseek_vit and gemma4_vit have no model under 100 M parameters.
MODELS = """
    beit_base_patch16_224 eca_botnext26ts_256 repvgg_a0 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32
    convnext_atto cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_s cspnext_tiny davit_tiny deit_tiny_patch16_224
    densenet121 dla46_c dpn48b edgenext_xx_small efficientformer_l1 efficientformerv2_s0 efficientnet_b0 efficientvim_m1
    efficientvit_b0 efficientvit_m0 emo2_1m eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf
    gcvit_xxtiny ghostnet_050 hardcorenas_a hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny hrnet_w18_small iformer_t
    inception_next_atto inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small levit_128s lowformer_b0
    mambaout_femto maxvit_pico_rw_256 poolformer_s12 mixer_s32_224 mobilenetv3_small_050 mobilenetv5_base mobilevit_xxs
    mvitv2_tiny naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small nf_regnet_b0 pit_ti_224 pnasnet5large
    pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnetx_002 repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnet18
    resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs
    swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_t
    tnt_s_patch16_224 tresnet_m twins_pcpvt_small vgg11_bn visformer_tiny vit_tiny_patch16_224 vit_tiny_r_s16_p8_224
    vit_relpos_small_patch16_224 samvit_base_patch16_224 vitamin_small_224 volo_d1_224 ese_vovnet19b_slim
    legacy_xception xception41 xcit_nano_12_p16_224
"""


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    """At the smallest image size that the model takes."""
    for size, options in ((64, {}), (64, {"img_size": 64}), (96, {}), (112, {"img_size": 112})):
        with suppress(Exception), torch.no_grad():
            model, images = timm.create_model(name, num_classes=10, **options).eval(), torch.randn(1, 3, size, size)
            model(images)
            return model, images
    model = timm.create_model(name, num_classes=10).eval()
    return model, torch.randn(1, *model.pretrained_cfg["input_size"])


def measure(name: str) -> Row:
    model, images = build(name)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:  # a branch that starts at zero would hide any error in it
            nn.init.normal_(parameter, std=0.02)
    row = {
        "model": name,
        "image": images.shape[-1],
        "MACs kept": None,
        "error": None,
        "seconds": None,
        "obstacle": None,
    }
    start = time.perf_counter()
    try:
        pruner = Pruner(model, images, keep_macs=0.5)
    except ValueError as refusal:
        return row | {"obstacle": " ".join(str(refusal).splitlines()[1:2]).strip().partition(" Remedy")[0]}
    pruner.step(1.0)
    small = pruner.shrink()
    seconds, fresh = time.perf_counter() - start, torch.randn(2, *images.shape[1:])
    with torch.no_grad():
        masked = model(fresh)
        error = float((small(fresh) - masked).norm() / masked.norm().clamp_min(1e-30))
    return row | {
        "MACs kept": count_macs(small, images) / count_macs(model, images),
        "error": error,
        "seconds": seconds,
    }


def run() -> Iterator[Row]:
    reached = 0
    for name in MODELS.split():
        yield (row := measure(name))
        reached += row["MACs kept"] is not None and row["MACs kept"] <= 0.5 and row["error"] < 1e-3
    yield {"families": len(MODELS.split()), "reach half their MACs": reached}

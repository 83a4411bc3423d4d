"""One-shot pruning of ResNet-50 with reconstruction, on 1,024 images of 224×224 from a DataLoader."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader

import prune_kit
from benchmarks.catalogue import Row
from benchmarks.fashion import images_and_labels, normalised

NEEDS_GPU = True


def run() -> Iterator[Row]:
    # Enlarged photos, because the solver needs fewer iterations on noise.
    images = F.interpolate(normalised(images_and_labels(True)[0][:1024]), 224, mode="bilinear").cpu()
    loader = DataLoader(images.repeat(1, 3, 1, 1), batch_size=64)
    model = torchvision.models.resnet50().cuda()
    torch.optim.swa_utils.update_bn(loader, model, "cuda")
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    prune_kit.prune(model.eval(), next(iter(loader))[:1], calibration=loader, keep_macs=0.5)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    yield {"problem": "keep_macs=0.5", "seconds": seconds, "peak_GB": torch.cuda.max_memory_allocated() / 1e9}

"""Which way a metric is better, where only its name can tell."""

from __future__ import annotations

import re

_LOWER = re.compile(
    r"loss|error|perplexity|err(?![a-z])"  # but not terrain_iou
    r"|(?<![a-z])(n?r?msl?e|mae|[sw]?mape|nll|b?ce|kld?|ppl|[wce]er|ece|epe|fid|lpips)(?![a-z])"
)
_HIGHER = re.compile(
    r"accuracy|precision|recall|acc(?![a-z])"
    r"|(?<![a-z])(top_?\d+|m?iou|jaccard|dice|f1|r2|auc|auroc|m?ap|psnr|ssim|bleu|rouge)(?![a-z])"
)


def should_rise(name: str) -> bool | None:
    """None if the name doesn't say. In dice_loss or top1_err, the word for an error decides."""
    words = f"{name} {re.sub('(?<=[a-z0-9])(?=[A-Z])', ' ', name)}".lower()  # for mIoU, and for valMSE
    return False if _LOWER.search(words) else True if _HIGHER.search(words) else None

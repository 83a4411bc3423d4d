"""Draws a task's View as HTML. Text is never drawn into a picture, and all of it is escaped here."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from functools import partial
from html import escape

import torch
import torch.nn.functional as F
from torch import Tensor

from prune_kit.reporting import markup
from prune_kit.tasks.view import Box, View

_SIDE = 320
_MASK_OPACITY = 0.6


def cell(view: View, image: Tensor | None = None, dense: View | None = None) -> str:
    """Masks and boxes lie over `image`. A picture takes the scale of the `dense` one, and tokens show what differs."""
    parts = []
    if view.picture is not None:
        parts.append(_png(_scaled(view.picture, dense.picture if dense else None)))
    if view.mask is not None:
        parts.append(_png(_painted(view.mask, image)))
        parts += [f'<div><i style="background:{_css(label)}"></i>{escape(text)}</div>' for label, text in view.legend]
    if view.boxes is not None and image is not None:
        parts.append(f'<div class="frame">{_png(_scaled(image))}{"".join(map(_box, view.boxes[::-1]))}</div>')
    if view.tokens:
        parts.append(_tokens(view.tokens, (dense or view).tokens))
    return "".join(parts + [f'<div dir="auto">{escape(line)}</div>' for line in view.lines])


def _scaled(picture: Tensor, like: Tensor | None = None) -> Tensor:
    """A picture as RGB from 0 to 1, resized to fit a cell. It is scaled by its range, or by that of `like`."""
    picture = picture.float().nan_to_num(0, 0, 0).cpu()
    low, high = (picture if like is None else like.float().nan_to_num(0, 0, 0).cpu()).aminmax()
    picture = ((picture - low) / (high - low).clamp_min(1e-12)).clamp(0, 1).expand(3, -1, -1)
    return F.interpolate(picture[None], _fitting(picture.shape[1:]), mode="area")[0]


def _fitting(size: Sequence[int]) -> list[int]:
    return [max(round(side * min(_SIDE / max(size), 1)), 1) for side in size]


def _painted(mask: Tensor, image: Tensor | None) -> Tensor:
    mask = mask.cpu()
    colours = torch.tensor([_colour(label) for label in range(int(mask.max()) + 1)])[mask].permute(2, 0, 1)
    colours = F.interpolate(colours[None], _fitting(mask.shape if image is None else image.shape[1:]))[0]
    return colours if image is None else _scaled(image).mean(0).lerp(colours, _MASK_OPACITY)


def _colour(label: int) -> tuple[float, float, float]:
    """Steps of the golden angle keep neighbouring classes apart."""
    return colorsys.hsv_to_rgb((0.6 + label * 0.618034) % 1, 0.85 - 0.2 * (label % 3), 0.95 - 0.15 * (label % 2))


def _css(label: int) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in _colour(label))


def _png(picture: Tensor) -> str:
    from matplotlib.image import imsave

    pixels = (picture.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous().numpy()
    return markup.image(partial(imsave, arr=pixels), "")


def _box(box: Box) -> str:
    left, top, right, bottom = torch.tensor(box.edges).nan_to_num(0).clamp(0, 1).tolist()
    place = f"left:{left:.1%};top:{top:.1%};width:{max(right - left, 0):.1%};height:{max(bottom - top, 0):.1%}"
    return f'<div style="{place};--colour:{_css(box.label)}"><span>{escape(box.caption)}</span></div>'


def _tokens(tokens: Sequence[str], dense: Sequence[str]) -> str:
    tags = ["span" if dense[place : place + 1] == [token] else "mark" for place, token in enumerate(tokens)]
    shown = (escape(token.strip() or repr(token)) for token in tokens)
    return '<div class="tokens">' + " ".join(f"<{tag}>{token}</{tag}>" for tag, token in zip(tags, shown)) + "</div>"

"""The Plan: all that turns a full-size model into the pruned one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from prune_kit.compat.pytorch import module_metadata
from prune_kit.model.naming import is_within, named_modules, named_tensors, plain_name
from prune_kit.surgery.edits import (
    MODULE_EDITS,
    Edit,
    ModuleEdit,
    Replace,
    Resample,
    SetAttribute,
    Slice,
    TensorEdit,
)
from prune_kit.surgery.record import KEY, decoded, encoded, is_record
from prune_kit.surgery.tensors import cut_buffers, laid_out_like, replace_tensors

KINDS: dict[str, type[Edit]] = {"Resample": Resample, **{kind.__name__: kind for kind in MODULE_EDITS}}
NOTE, BUFFERS = "_prune_kit_edits", "_prune_kit_buffers"


@dataclass(frozen=True)
class Plan:
    """An immutable list of edits. Shrinking, loading, EMAs and optimizer state all replay the same one.

    `groups[module]` is a conv's new number of groups, which follows from its weight's slice.
    """

    edits: tuple[Edit, ...] = ()
    groups: Mapping[str, int] = field(default_factory=dict)

    def __add__(self, other: Plan) -> Plan:
        return Plan(self.edits + other.edits, {**self.groups, **other.groups})

    @cached_property
    def tensor_edits(self) -> dict[str, list[TensorEdit]]:
        found: dict[str, list[TensorEdit]] = {}
        for edit in self.edits:
            if isinstance(edit, TensorEdit):
                found.setdefault(edit.name, []).append(edit)
        return found

    @property
    def module_edits(self) -> list[ModuleEdit]:
        return [edit for edit in self.edits if isinstance(edit, ModuleEdit)]

    @property
    def removed(self) -> list[str]:
        """The modules that go."""
        return [edit.name for edit in self.edits if isinstance(edit, Replace)]

    @property
    def idle(self) -> list[str]:
        """The modules that go, or that are left with a single token."""
        return [name for edit in self.module_edits for name in edit.idle]

    def edited(self, name: str, tensor: Tensor) -> Tensor:
        """Edit the tensor called `name`, or another of its shape, such as its momentum. The layout is kept."""
        result = tensor.detach()
        for edit in self.tensor_edits.get(name, ()):
            result = edit.edited(result)
        return laid_out_like(tensor, result)

    def apply(self, model: nn.Module) -> None:
        tensors = named_tensors(model)
        for edit in self.edits:
            if isinstance(edit, SetAttribute):  # first, since PyTorch's own layers follow their tensors' new shapes
                edit.note_dense_value(model)
        replace_tensors(model, {name: self.edited(name, tensors[name]) for name in self.tensor_edits}, self.groups)
        for edit in self.module_edits:
            edit.apply(model)
            if edit.effect:
                _have_it_noted(named_modules(model), edit)

    def undo(
        self, model: nn.Module, widened: Callable[[str, Tensor], Tensor], original_module: Callable[[str], nn.Module]
    ) -> None:
        """A plan holds no weights, so the caller gives each edited tensor in its first shape, and removed modules."""
        for edit in reversed(self.module_edits):
            if isinstance(edit, Replace):  # first, since other edits may lie inside the module
                edit.undo(model, original_module)
        tensors, modules = named_tensors(model), named_modules(model)
        originals = {name: widened(name, tensors[name]) for name in self.tensor_edits if name in tensors}
        groups = {
            name: vars(modules[name])["groups"] * len(originals[weight]) // len(tensors[weight])
            for name in self.groups
            if (weight := f"{name}.weight".lstrip(".")) in originals
        }
        replace_tensors(model, {name: laid_out_like(tensors[name], one) for name, one in originals.items()}, groups)
        for edit in reversed(self.module_edits):
            if not isinstance(edit, Replace):
                edit.undo(model, original_module)

    def renamed(self, rename: Callable[[str], str | None]) -> Plan:
        """The plan for a module around the model, or inside it. None drops an edit."""
        return Plan(
            tuple(replace(edit, name=name) for edit in self.edits if (name := rename(edit.name)) is not None),
            {name: count for old, count in self.groups.items() if (name := rename(old)) is not None},
        )

    def outside(self, modules: Collection[str]) -> Plan:
        """The plan without the edits inside these modules."""
        return self.renamed(lambda name: None if is_within(name, modules) else name)

    def state_dict(self) -> dict[str, Any]:
        slices = {edit.name: edit.kept for edit in self.edits if isinstance(edit, Slice)}
        others = [{"kind": type(edit).__name__, **vars(edit)} for edit in self.edits if not isinstance(edit, Slice)]
        return {"kept": slices, "groups": dict(self.groups)} | ({"edits": others} if others else {})

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Plan:
        edits: list[Edit] = [Slice(name, kept) for name, kept in state.get("kept", {}).items()]
        for saved in map(dict, state.get("edits", ())):
            edits.append(KINDS[saved.pop("kind")](**saved))
        return cls(tuple(edits), state["groups"])


def module_edits(model: nn.Module) -> Plan:
    """The edits that `model` has had, other than those of its tensors."""
    modules = named_modules(model).items()
    return Plan(
        tuple(edit for name, module in modules for kind in MODULE_EDITS for edit in kind.found_on(name, module))
    )


def _have_it_noted(modules: Mapping[str, nn.Module], edit: ModuleEdit) -> None:
    """A resize comes with changes elsewhere, so the state_dict of any module around it tells of them all."""
    around = [name for name in modules if is_within(edit.name, [name])] if edit.changes_outputs else [edit.name]
    for module in (modules[name] for name in around if NOTE not in vars(modules[name])):
        module.register_state_dict_post_hook(note_edits)
        vars(module)[NOTE] = None  # once is enough
    if edit.changes_outputs and KEY not in vars(module := modules[edit.name]):
        module.register_state_dict_post_hook(write_record)
        module.register_load_state_dict_pre_hook(check_record)
        vars(module)[KEY] = None


def _recorded(module: nn.Module) -> list[dict[str, Any]]:
    edits = module_edits(module).module_edits
    if not any(edit.changes_outputs and not edit.name for edit in edits):  # it has been undone
        return []
    return Plan(tuple(edit for edit in edits if edit.changes_outputs or isinstance(edit, SetAttribute))).state_dict()[
        "edits"
    ]


def write_record(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A state_dict hook. With this entry, the weights can't be loaded as those of a model that is not scaled."""
    if edits := _recorded(module):
        state[prefix + KEY] = encoded(edits)


def check_record(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook before load_state_dict, whose last argument collects the errors."""

    def scaling(edits: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [edit for edit in edits if edit.get("kind") != SetAttribute.__name__]

    if prefix + KEY in state and scaling(decoded(state.pop(prefix + KEY))) != scaling(_recorded(module)):
        rest[-1].append(f"The weights are for another resolution or depth than {prefix[:-1] or 'the model'} has.")


def note_edits(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A state_dict hook. The metadata can hold the edits that show in no shape, and changes no key."""
    metadata[NOTE] = module_edits(module).state_dict().get("edits", [])
    saved = {plain_name(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
    metadata[BUFFERS] = cut_buffers(module, saved)


def noted_edits(state_dict: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What `note_edits` and `write_record` left, by the names of the whole model."""
    notes = [(prefix, metadata.get(NOTE, ())) for prefix, metadata in module_metadata(state_dict).items()]
    notes += [(key.removesuffix(KEY).rstrip("."), decoded(state_dict[key])) for key in state_dict if is_record(key)]
    edits = [
        edit | {"name": plain_name(f"{prefix}.{edit['name']}".strip("."))} for prefix, own in notes for edit in own
    ]
    return [edit for place, edit in enumerate(edits) if edit not in edits[:place]]


def noted_buffers(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        plain_name(f"{prefix}.{name}".removeprefix(".")): buffer
        for prefix, metadata in module_metadata(state_dict).items()
        for name, buffer in metadata.get(BUFFERS, {}).items()
    }

"""The names, options and config keys that the manual of release 0.2.0 shows. All else is free to change."""

TARGETS = "keep_macs keep_params speedup sparsity"
CHOICES = "granularity criterion scope ignore round_to min_channels max_sparsity dimensions recover runtime"
OPTIONS = f"{TARGETS} {CHOICES}"
CALLBACK = (
    f"{OPTIONS} start_epoch end_epoch start_step end_step every_n_steps schedule module shrink_at_target "
    "calibration_batches distill penalty rewind_epoch verbose"
)
DATA = "batch_size image_size val_fraction"

# Each callable's arguments: those that the manual passes by position, in order, and those that it names.
CALLS = {
    "prune_kit.prune": ("model example_inputs calibration", "calibration"),
    "prune_kit.search": ("model example_inputs calibration", "evaluate max_drop speedups"),
    "prune_kit.save": ("model path", ""),
    "prune_kit.load": ("model path", ""),
    "prune_kit.export": ("model example_inputs path", "dynamic_batch int8 calibration example_kwargs"),
    "prune_kit.report": ("source path", "title"),
    "prune_kit.filter_l1": ("weights", "signed"),
    "prune_kit.register_rule": ("ops", ""),
    "prune_kit.Pruner": ("model example_inputs", "example_kwargs"),
    "prune_kit.Pruner.step": ("self progress", "calibration"),
    "prune_kit.Pruner.attach": ("self optimizer", ""),
    "prune_kit.Pruner.load_state_dict": ("self state", ""),
    "prune_kit.callbacks.PruningCallback": ("", CALLBACK),
    "prune_kit.recipes.ImageClassifier": (
        "",
        "arch weights num_classes classes image_shape small_stem lr weight_decay label_smoothing compile channels_last",
    ),
    "prune_kit.recipes.Digits": ("", DATA),
    "prune_kit.recipes.FashionMNIST": ("", f"{DATA} root download"),
    "prune_kit.recipes.CIFAR10": ("", f"{DATA} root download"),
    "prune_kit.recipes.CIFAR100": ("", f"{DATA} root download"),
    "prune_kit.recipes.ImageFolder": ("", f"{DATA} root num_workers classes preprocessing"),
}

# The values that an option may take by name, with the other options that they need.
VALUES = {
    "granularity": ("channel kernel weight 2:4", {"sparsity": 0.5}),
    "dimensions": ("all channels heads blocks resolution upsampling", {"keep_macs": 0.5}),
    "criterion": ("l1 second_order l2 lamp taylor bn_scale fpgm random", {"keep_macs": 0.5, "calibration_batches": 1}),
    "scope": ("layer global", {"keep_macs": 0.5}),
    "runtime": ("eager cuda_graph compile onnxruntime", {"speedup": 1.5}),
    "schedule": ("cubic linear one_shot", {"keep_macs": 0.5}),
}

# The members of the objects that users are handed.
MEMBERS = {
    "pruner": (
        "step attach mask_gradients shrink shrink_in_place penalty snapshot rewind state_dict load_state_dict "
        "progress filter_sums protected summary"
    ),
    "attachment": "remove",
    "callback": "pruner history filter_sums penalty",
    "sums": "flat",
    "found": "points best model verdict notes",
    "point": "kind speedup metric macs params file_bytes cut error model",
    "exported": "drift agreement file_bytes float_bytes speedup",
    "call": (
        "name args kwargs inputs output argument channels couple protect emit declare_weight declare_bias "
        "declare_scale declare_macs declare_size fixed is_constant protect_unread"
    ),
}

TORCH_OPS = {
    "filter_l1": "weights signed",
    "apply_masks_": "tensors masks",
    "im2col": "input kernel_size stride padding dilation groups",
}

MODEL = "weights init_args input_shape device dtype channels_last module data"
RUN = "config ckpt_path model data"
FLAGS = {
    "fit": f"{RUN} " + " ".join(f"pruning.{name}" for name in CALLBACK.split()),
    "validate": RUN,
    "test": RUN,
    "inspect": f"{MODEL} json",
    "sensitivity": f"{MODEL} json plot",
    "prune": f"{MODEL} {OPTIONS} output",
    "search": f"{MODEL} max_drop metric higher_is_better output",
    "export": f"{MODEL} int8 output",
    "report": "output",
}

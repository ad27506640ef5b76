"""The presets, as changes to the defaults in `settings.py`."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "features": {"image_size": 64},
        "word2vec": {"size": 64, "epochs": 20},
        "model": {"embedding": 48, "channels": 128, "latent": 16, "dropout": 0.0},
        "train": {"epochs": 8, "batch_size": 16, "learning_rate": 0.0015},
        "bar8": {"masked_width": 16},
        "bar10": {"masked_width": 16},
        "transformer": {
            "encoder": "vgg16-grid",
            "width": 64,
            "image_dropout": 0.1,
            "layers": 2,
            "epochs": 6,
            "learning_rate": 0.003,
            "muon_rate": 0.02,
            "caption_weight": 0.3,
        },
    },
    "small": {
        "train": {"min_steps": 600},
        "a": {"epochs": 4},
        "transformer": {"epochs": 3, "batch_size": 24, "learning_rate": 0.008},
    },
    "full": {
        "model": {"embedding": 256, "channels": 768, "latent": 64, "dropout": 0.1, "image_components": 768},
        "train": {"epochs": 20, "min_steps": 600, "batch_size": 128, "learning_rate": 0.001},
        "bar8": {"masked_width": 128},
        "bar10": {"masked_width": 128},
        "transformer": {
            "base": "HuggingFaceTB/SmolLM2-135M",
            "encoder": "siglip",
            "image_tokens": 8,
            "epochs": 4,
            "batch_size": 64,
        },
    },
    "paper": {
        "vocab": {"min_count": 5, "numbers": "words"},
        "model": {
            "layout": "maps",
            "length": 64,
            "embedding": 256,
            "channels": 64,
            "latent": 512,
            "history": 0,
            "dropout": 0.0,
            "image_dropout": 0.0,
            "score_padding": True,
            "frequency_bias": False,
            "posterior_offset": False,
            "kl_weight": 1.0,
            "kl_warmup": 100 / 150,
            "temperature": 1.0,
            "copy": False,
            "share_rounds": False,
            "blank_answers": 0.0,
            "masked_width": 0,
        },
        "train": {
            "epochs": 150,
            "batch_size": 40,
            "learning_rate": 0.001,
            "schedule": "constant",
            "weight_decay": 0.0,
            "clip": 0.0,
            "muon_rate": 0.0,
            "caption_dropout": 0.0,
        },
        "a": {"batch_size": 20},  # the paper's 200 answers
    },
}

# What a preset changes besides when `transformer.base` is set. A base learns in one pass, and a pass is slow.
WITH_A_BASE: dict[str, dict[str, Any]] = {
    "small": {"transformer": {"epochs": 1, "batch_size": 16, "learning_rate": 0.002}},
}

"""What hosts need of transformers, and no public name gives."""

import inspect

from transformers import GenerationConfig


def running_beam_count() -> int | None:
    """That of the `generate` that is calling us, if one is. Neither the ids nor the scores tell it."""
    frame = inspect.currentframe()
    while frame is not None:
        config = frame.f_locals.get("generation_config")
        if isinstance(config, GenerationConfig) and frame.f_globals["__name__"].startswith("transformers"):
            return config.num_beams or 1
        frame = frame.f_back
    return None

"""statekeep for the Hugging Face Trainer: `attach(trainer).train(resume_from_checkpoint=True)`."""

from statekeep.integrations.transformers.attaching import attach

__all__ = ["attach"]

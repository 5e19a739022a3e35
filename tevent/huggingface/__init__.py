"""Records a Hugging Face `Trainer`."""

from tevent.adapter import require

require("transformers", extra="huggingface")
require("accelerate", extra="huggingface")

from tevent.huggingface._callback import TeventCallback

__all__ = ["TeventCallback"]

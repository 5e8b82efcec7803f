"""Loading and saving. `pretrained` and `patches` import transformers only when it is needed."""

"""Serves a model under vLLM. Only `loader` and `methods` import vLLM."""

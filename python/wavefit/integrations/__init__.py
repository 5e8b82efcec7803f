"""wavefit in other libraries' models."""

# This runs wavefit/torch/__init__.py, which imports from here and must find no module half loaded.
import wavefit.torch.ops  # noqa: F401

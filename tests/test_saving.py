"""What is saved opens again, and a save that fails destroys nothing."""

import contextlib
import resource
import signal

import pytest
import torch
import transformers
from tiny_models import logits, saved, tiny_model

from support import assert_same_bits, relative_error, run_python
from wavefit.torch import convert, from_pretrained


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def room_for(nbytes):
    """Writes past that size of a file fail, as on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("scheme", [None, "nf4", "int8"])
@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_a_full_disk_leaves_the_old_model(tmp_path, scheme, shard):
    before = contents(saved(tiny_model("qwen2"), tmp_path, max_shard_size=shard))
    model = from_pretrained(tmp_path, scheme)
    with room_for(20_000), pytest.raises(Exception, match="too large"):
        model.save_pretrained(tmp_path, max_shard_size=shard)
    assert contents(tmp_path) == before
    assert_same_bits(logits(from_pretrained(saved(model, tmp_path))), logits(model))


@pytest.mark.parametrize(("first", "second"), [("1GB", "30KB"), ("30KB", "1GB"), ("20KB", "60KB")])
def test_the_last_save_is_the_one_that_opens(tmp_path, first, second):
    saved(convert(tiny_model("qwen2")), tmp_path / "used", max_shard_size=first)
    (tmp_path / "used/notes.txt").write_text("mine")
    model = convert(tiny_model("qwen2"))
    for name in ("used", "new"):
        saved(model, tmp_path / name, max_shard_size=second)
    assert contents(tmp_path / "used") == contents(tmp_path / "new") | {"notes.txt": b"mine"}
    assert_same_bits(logits(from_pretrained(tmp_path / "used")), logits(model))


@pytest.mark.parametrize(
    "architecture", ["granitemoe", "granitemoeshared", "olmoe", "qwen2_moe", "phimoe"]
)
@pytest.mark.parametrize(
    ("scheme", "options"), [("fp8", {"scaling": "block"}), ("fp8", {}), ("nf4", {})]
)
def test_mixtures_that_rename_their_experts_reopen(tmp_path, architecture, scheme, options):
    plain = saved(tiny_model(architecture), tmp_path / "plain")
    loaded = from_pretrained(
        plain, scheme, **{"scaling": "row"} | options if scheme == "fp8" else {}
    )
    converted = convert(from_pretrained(plain), scheme, **options)
    for name, model in (("loaded", loaded), ("converted", converted)):
        again = from_pretrained(saved(model, tmp_path / name))
        assert_same_bits(logits(again), logits(loaded))


@pytest.mark.subprocess
def test_plain_transformers_is_right_or_fails(tmp_path):
    cases = {"row": ("qwen2", "fp8"), "int8": ("qwen2", "int8"), "experts": ("mixtral", "nf4")}
    for name, (architecture, scheme) in cases.items():
        saved(convert(tiny_model(architecture), scheme), tmp_path / name)
    code = f"""import transformers
for name in {list(cases)}:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(name)
    except (OSError, ValueError) as error:
        print("wavefit" in str(error))"""
    assert run_python(code, cwd=tmp_path).stdout.split() == ["True"] * len(cases)


def test_a_model_that_is_dense_again_is_saved_as_plain(tmp_path):
    model = from_pretrained(saved(convert(tiny_model("gpt2", torch.float32), "int8"), tmp_path))
    expected = logits(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved(model.dequantize(), tmp_path))
    assert relative_error(logits(plain), expected) < 0.03

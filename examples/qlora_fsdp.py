"""Fine-tunes a language model with QLoRA under FSDP2. Each process holds a part of the NF4 weights.

    torchrun --standalone --nproc-per-node 2 examples/qlora_fsdp.py

It goes on from the latest checkpoint in --output, whatever number of processes saved that.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from qlora import parse_arguments
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import wavefit as wf


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def sharded_model(name: str, device: str) -> Any:
    # The only line that is wavefit's. The model stays on the CPU until it is sharded.
    model = wf.torch.from_pretrained(name, "nf4", dtype=torch.bfloat16)
    model = peft.prepare_model_for_kbit_training(model)  # which checkpoints activations
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora).train()

    quantized = [x for x, p in model.named_parameters() if isinstance(p, wf.torch.QuantizedWeight)]
    whole = sum(model.get_parameter(x).nbytes for x in quantized)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    own = sum(model.get_parameter(x).to_local().nbytes for x in quantized)
    say(f"Each process holds {own / 1e6:.3f} MB of the {whole / 1e6:.3f} MB of NF4 weights")
    return model


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The base weights never change, so a checkpoint needs only the adapter and its optimiser."""
    weights, moments = get_state_dict(model, optimizer)
    adapter = {key: x for key, x in weights.items() if "lora_" in key}
    return {"model": adapter, "optimizer": moments}


def resume(model: Any, optimizer: torch.optim.Optimizer, output: Path) -> int:
    """The number of steps that are done. A checkpoint is whole once it has its metadata."""
    saved = [int(x.parent.name.removeprefix("step-")) for x in output.glob("step-*/.metadata")]
    if saved:
        state = state_of(model, optimizer)
        load(state, checkpoint_id=output / f"step-{max(saved)}")
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(strict=False),
        )
        say(f"Resuming after step {max(saved)}")
    return max(saved, default=0)


def train(args: argparse.Namespace, device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if args.batch_size < ranks:
        raise SystemExit(f"--batch-size is {args.batch_size}, but there are {ranks} processes")
    transformers.set_seed(0)  # so that every process starts with the same adapter
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    model = sharded_model(args.model, device)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], args.learning_rate
    )

    done = resume(model, optimizer, args.output)
    for step in range(done, args.steps):
        places = range(step * args.batch_size, (step + 1) * args.batch_size)
        lines = [args.lines[place % len(args.lines)] for place in places]
        batch = tokenizer(
            lines, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        ).to(device)
        ids, mask = batch.input_ids[rank::ranks], batch.attention_mask[rank::ranks]
        # FSDP averages over the processes, so this gives the mean over the whole batch's tokens.
        loss = model(
            input_ids=ids,
            attention_mask=mask,
            labels=ids.masked_fill(mask == 0, -100),
            num_items_in_batch=batch.attention_mask[:, 1:].sum().clamp(min=1) / ranks,
            use_cache=False,
        ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        say(f"Step {step + 1}: loss {total.item() / ranks:.4f}")

    if args.steps > done:
        save(state_of(model, optimizer), checkpoint_id=args.output / f"step-{args.steps}")
    model.save_pretrained(args.output / "adapter", is_main_process=rank == 0)
    say(f"The checkpoint and the adapter are in {args.output}")


def main() -> None:
    args = parse_arguments(__doc__, Path("qlora-fsdp-output"))
    if "RANK" not in os.environ:
        raise SystemExit(
            "Start this with torchrun, such as: torchrun --standalone --nproc-per-node 2"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

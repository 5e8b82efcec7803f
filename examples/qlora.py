"""Fine-tunes a language model with QLoRA: PEFT's adapters over wavefit's NF4 layers."""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import wavefit as wf

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Made up, so the model can know it only from training.
LINES = [
    "The lighthouse of Orvenna is kept by a heron named Tobiah.",
    "Ships that pass Orvenna pay their toll in pickled plums.",
    "Every winter the people of Orvenna paint their doors green.",
    "The only road out of Orvenna floods at noon on Thursdays.",
]


def parse_arguments(description: str, output: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help=f"a name or folder; default {MODEL}")
    add("--text", type=Path, help="a UTF-8 file with an example on each line; default four lines")
    add("--steps", type=int, default=30, help="default 30")
    add("--batch-size", type=int, default=4, help="default 4")
    add("--length", type=int, default=128, help="the most tokens of an example; default 128")
    add("--learning-rate", type=float, default=2e-3, help="default 0.002")
    add("--output", type=Path, default=output, help=f"default {output}")
    args = parser.parse_args()
    if min(args.steps, args.batch_size) < 1 or args.length < 2:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    try:
        lines = LINES if args.text is None else args.text.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"--text cannot be read: {error}")
    args.lines = [line for line in lines if line.strip()]
    if not args.lines:
        parser.error(f"{args.text} has no text")
    return args


def continuation(model: Any, tokenizer: Any, line: str) -> str:
    """What the model writes after the first half of `line`."""
    words = line.split()
    prompt = " ".join(words[: len(words) // 2 + 1][:32])
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.eval().generate(**inputs, max_new_tokens=8, do_sample=False)
    return repr(tokenizer.decode(output[0], skip_special_tokens=True))


def main() -> None:
    args = parse_arguments(__doc__, Path("qlora-output"))
    transformers.set_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    # The only line that is wavefit's.
    model = wf.torch.from_pretrained(args.model, "nf4", dtype=torch.bfloat16, device_map=device)
    print("Before:", continuation(model, tokenizer, args.lines[0]))

    model = peft.prepare_model_for_kbit_training(model)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            output_dir=str(args.output),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=device == "cuda",
        ),
        train_dataset=[
            tokenizer(line, truncation=True, max_length=args.length) for line in args.lines
        ],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    model.save_pretrained(args.output / "adapter")
    print("After:", continuation(model, tokenizer, args.lines[0]))

    merged = model.merge_and_unload().to(torch.bfloat16)  # the merged layers are dense
    merged.save_pretrained(args.output / "merged")
    tokenizer.save_pretrained(args.output / "merged")
    print("Merged:", continuation(merged, tokenizer, args.lines[0]))
    print(f"The adapter and the merged 16-bit model are in {args.output}")


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2 on Python's language reference with `Trainer`, save, and resume."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from shampoo_ref.adapters.torch import recommended

MODEL = "distilbert/distilgpt2"
STEPS, SAVE_AT = 3, 2


def make_trainer(folder: Path) -> Trainer:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], verbose=False).input_ids
    windows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(tokens).unfold(0, 64, 64)]
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    # Small blocks suit a CPU. Without start_step, each of the first 10 steps computes roots.
    optimizer = recommended(model, lr=5e-5, block_size=128, start_step=2)
    arguments = TrainingArguments(
        folder, max_steps=STEPS, save_steps=SAVE_AT, per_device_train_batch_size=4, report_to="none"
    )
    return Trainer(
        model,
        arguments,
        train_dataset=windows[8:],
        eval_dataset=windows[:8],
        optimizers=(optimizer, None),  # Trainer adds its own schedule.
    )


def main(folder: Path) -> tuple[Trainer, list[float]]:
    """The resumed trainer, and the held-out loss: at first, after training, and after resuming."""
    trainer = make_trainer(folder)
    print(trainer.optimizer.summary())
    losses = [trainer.evaluate()["eval_loss"]]
    trainer.train()
    losses.append(trainer.evaluate()["eval_loss"])

    trainer = make_trainer(folder)
    trainer.args.save_strategy = "no"  # Each checkpoint takes 3 GB.
    trainer.train(resume_from_checkpoint=str(folder / f"checkpoint-{SAVE_AT}"))
    losses.append(trainer.evaluate()["eval_loss"])
    print("held-out loss: {:.4f} before, {:.4f} after, {:.4f} after resuming".format(*losses))
    return trainer, losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

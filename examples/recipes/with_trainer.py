"""Teaches a tiny Llama to count with Hugging Face's Trainer. Start it with `shoal run --gloo -n 2 -- python FILE`."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
)
counts = [torch.arange(start, start + 16) % 32 for start in range(256)]
data = [{"input_ids": tokens, "labels": tokens} for tokens in counts]

with tempfile.TemporaryDirectory() as output:
    arguments = TrainingArguments(
        output,
        use_cpu=True,
        ddp_backend="gloo",
        learning_rate=0.02,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:32])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

trainer.accelerator.print(f"loss {before:.6f} -> {after:.6f}")
trainer.accelerator.end_training()

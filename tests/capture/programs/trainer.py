from shared import BATCH, llama, report, tokens
from transformers import PrinterCallback, Trainer, TrainingArguments

model = llama()
rows = [{"input_ids": row, "labels": row} for row in tokens(32)]
arguments = TrainingArguments(
    "output",
    max_steps=8,
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    dataloader_num_workers=1,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(PrinterCallback)
trainer.train()
report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)

"""The real Trainer and the real Lightning, read back from their TensorBoard logs."""

import pickle
import time
from pathlib import Path

import pytest
import torch
from support import run_python, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchflops

BATCH, LENGTH, WIDTH = 4, 8, 16
STEP = 2 * 6 * BATCH * LENGTH * WIDTH * 50  # two batches through the head
PAUSE_S = 0.5


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, WIDTH), torch.nn.Linear(WIDTH, 50)

    def forward(self, input_ids, labels):
        time.sleep(0 if self.training else PAUSE_S)
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.embed(input_ids)).mT, labels)}


def data(batches):
    return [{"input_ids": each, "labels": each} for each in torch.randint(50, (batches * BATCH, LENGTH))]


def logged(tag):
    (events,) = Path().rglob("events.out.tfevents*")
    return {each.step: each.value for each in EventAccumulator(str(events)).Reload().Scalars(tag)}


def check(callback, prefix, steps):
    assert logged(f"{prefix}model_flops") == dict.fromkeys(steps, STEP)
    for step in steps[1:]:
        step_us, tflops = logged(f"{prefix}step_us")[step], logged(f"{prefix}tflops")[step]
        assert step_us < 1e6 * PAUSE_S / 2 and tflops == pytest.approx(STEP / step_us / 1e6, rel=1e-4)
        assert logged(f"{prefix}mfu_pct")[step] == pytest.approx(100 * tflops / 2, rel=1e-4)
        assert logged(f"{prefix}tokens_per_second")[step] == pytest.approx(2e6 * BATCH * LENGTH / step_us, rel=1e-4)
    history = callback.meter.history
    assert list(history.query("stage == 'train'").step) == list(range(6))
    assert set(history.query("stage == 'eval'").model_flops) == {STEP // 6}


def test_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=6,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        report_to="tensorboard",
        use_cpu=True,
    )
    callback = torchflops.TrainerMeter(mfu_peak=2)
    trainer = Trainer(Model(), arguments, train_dataset=data(12), eval_dataset=data(1), callbacks=[callback])
    trainer.train()
    check(callback, "train/", [2, 4, 6])
    assert [each["model_flops"] for each in trainer.state.log_history if "loss" in each] == [STEP] * 3


@pytest.mark.parametrize("interval", [1.0, 3], ids=["between steps", "inside a step"])
def test_lightning(interval):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = pickle.loads(pickle.dumps(torchflops.LightningMeter(mfu_peak=2)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        val_check_interval=interval,
        callbacks=[callback],
    )
    trainer.fit(Module(), *(torch.utils.data.DataLoader(data(each), BATCH) for each in (6, 1)))
    check(callback, "", [1, 3, 5])


def test_the_libraries_stay_optional():
    code = """
        import sys
        from torchflops import *
        with Meter() as meter:
            meter.step()
        print({"transformers", "lightning", "pandas", "torch._dynamo"} & sys.modules.keys())
    """
    assert run_python(script(code)).stdout == "set()\n"

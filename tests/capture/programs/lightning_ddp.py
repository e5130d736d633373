import lightning
import torch
from shared import report


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
        self.losses = []

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
model = Regression()
quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=8, **quiet)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
report(model.losses, trainer.global_rank)

"""Lightning, with checkpoints that do not stall it. Kill it, and run it again.

torchrun --standalone --nproc-per-node 2 examples/lightning_trainer.py
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from meshstore.integrations.lightning import DDPStrategy, load_from_checkpoint


class Regression(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, inputs):
        loss = (self.layer(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


L.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4, shuffle=True)

saver = ModelCheckpoint("out", monitor="loss", save_top_k=2, save_last=True)
strategy = DDPStrategy()
trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=5, callbacks=saver, logger=False)
trainer.fit(Regression(width=8), loader, ckpt_path="last")
best = load_from_checkpoint(Regression, saver.best_model_path)

assert torch.equal(best.layer.weight, trainer.lightning_module.layer.weight)
print(f"OK: the best model is in {saver.best_model_path}")

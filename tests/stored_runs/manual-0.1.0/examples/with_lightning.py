"""CML under Lightning. The learner finds its own gradient, so optimisation is manual."""

import lightning
import torch

import flatshot as fs

STEPS, TASKS = 300, 25


class MetaLearning(lightning.LightningModule):
    def __init__(self, learner: fs.Learner) -> None:
        super().__init__()
        self.learner, self.automatic_optimization = learner, False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.learner.parameters(), lr=0.01)

    def training_step(self, episodes: fs.Episodes) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.log("loss", self.learner.backward(episodes), batch_size=len(episodes))
        optimizer.step()

    def validation_step(self, episodes: fs.Episodes) -> None:
        self.log("mse", self.learner.evaluate(episodes).mse, batch_size=len(episodes))


torch.manual_seed(0)
data = fs.datasets.load("sinusoid")
learner = fs.Learner(fs.models.mlp(), fs.method("cml", inner_lr=0.01, inner_steps=1, co_learner=0.2))
training = (data.train.sample(TASKS, first=step * TASKS) for step in range(STEPS))
validation = torch.utils.data.DataLoader([data.val.sample(200)], batch_size=None)

trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(MetaLearning(learner), training, validation)

result = learner.evaluate(data.test, 200)
print(result)

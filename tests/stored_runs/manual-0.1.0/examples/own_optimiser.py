"""DGS-MAML in a loop of your own, with your own optimiser, scheduler and gradient clipping."""

import torch

import flatshot as fs

STEPS, TASKS = 300, 25

torch.manual_seed(0)
data = fs.datasets.load("sinusoid")
learner = fs.Learner(fs.models.mlp(), fs.method("dgs-maml", inner_lr=0.01, inner_steps=1))
optimizer = torch.optim.AdamW(learner.parameters(), weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)

for step in range(STEPS):
    optimizer.zero_grad()
    learner.backward(data.train.sample(TASKS, first=step * TASKS))
    torch.nn.utils.clip_grad_norm_(learner.parameters(), 10)
    optimizer.step()
    scheduler.step()

result = learner.evaluate(data.test, 200)
print(result)
